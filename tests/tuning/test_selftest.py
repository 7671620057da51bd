"""The self-test, with real child processes, on a stand-in backend that takes the place of `rocblas`."""

import os
import re
import sys
import threading
import time
import types
import unittest.mock
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune import _private
from amdtune.backends import registry
from amdtune.cli import main, selftest
from amdtune.tuning import timing, worker
from amdtune.tuning.entrants import TOO_ROUGH
from amdtune.tuning.selftest import examine, gate
from amdtune.tuning.selftest.findings import Finding, Findings
from amdtune.tuning.timing import Timing
from tests.fakes import only_row, run_python, start_python, trial_of
from tests.platforms import ABORTED, OWN_TERMINAL, on_windows_or_in_full, press_ctrl_c
from tests.pretend import CPU, forget_backends, pass_self_test
from tests.tuning import brittle


@pytest.fixture
def misbehave(pretend_gpu, monkeypatch, tmp_path):
    """Call it with the stand-in's faults. What it returns counts the children so far."""
    pretend_gpu(brittle)
    monkeypatch.setattr(brittle, "version", lambda: "1")
    monkeypatch.setitem(sys.modules, "amdtune.backends.rocblas", brittle)
    plugging_in = f"import {brittle.__name__} as brittle; brittle.plug_into_worker(); serve(replies)"
    monkeypatch.setattr(worker, "STARTUP", worker.STARTUP.replace("serve(replies)", plugging_in))
    monkeypatch.setattr(gate, "PATIENCE_SECONDS", 300)  # a child is slow to start on a busy machine
    (starts := tmp_path / "starts").touch()
    monkeypatch.setenv("BRITTLE_STARTS", str(starts))
    brittle.calls.clear()

    def timer(run):
        before = len(brittle.calls)
        run()
        return Timing(0, 1e-3 if len(brittle.calls) == before else 5e-4)

    def set_faults(faults):
        monkeypatch.setenv("BRITTLE", faults)
        return lambda: len(starts.read_text().splitlines())

    monkeypatch.setattr(timing, "timer_for", lambda *_: timer)
    return set_faults


@pytest.fixture
def held_test(misbehave, monkeypatch):
    """In place of the child: a test that passes once the event is set."""
    misbehave("")
    release = threading.Event()
    release.starts = 0

    def held(path, backend, device, cases, **_):
        release.starts += 1
        assert release.wait(60)
        pass_self_test(path, backend, cases, "sound")

    monkeypatch.setattr(examine, "examine", held)
    yield release
    release.set()


def tuned_gelu(width=8, **policy):
    x = torch.randn(4, width)
    with amdtune.tuned(backends=["rocblas"], **policy) as scope:
        out = F.gelu(x)
    torch.testing.assert_close(out, F.gelu(x))
    return only_row(scope)


def test_a_crash_costs_those_candidates_and_one_warning_and_is_remembered(misbehave, monkeypatch):
    children = misbehave("aborts wrong")
    with pytest.warns(UserWarning, match=f"aborts crashed .*{ABORTED}.*dislikes this input") as warned:
        rows = [tuned_gelu(), tuned_gelu(16)]
    assert len(warned) == 1
    assert [row.backend for row in rows] == ["rocblas", "rocblas"]
    assert "crashed in its self-test" in trial_of(rows[0], "aborts").reason
    assert "failed in its self-test" in trial_of(rows[0], "wrong").reason
    assert "wrong" not in brittle.calls
    assert children() == 2

    forget_backends()  # as a new process would be
    assert tuned_gelu(24).backend == "rocblas"
    assert children() == 2
    monkeypatch.setattr(brittle, "version", lambda: "2")
    forget_backends()
    assert gate.untested("rocblas", CPU)


def test_a_broken_package_is_a_reason_until_the_command_tests_it_anew(misbehave, capsys):
    misbehave("unloadable")
    with pytest.warns(UserWarning, match="without the rocblas backend"):
        row = tuned_gelu()
    assert row.backend == "stock"
    assert trial_of(row, "").reason == "its self-test failed: SystemExit: its build failed"
    main(["doctor", "--device=cpu"])
    assert "its build failed" in capsys.readouterr().out

    misbehave("")
    assert main(["selftest", "--device=cpu", "--backend=rocblas"]) == 0
    forget_backends()
    main(["doctor", "--device=cpu"])
    assert "Its self-test passed" in capsys.readouterr().out
    assert tuned_gelu(16).backend == "rocblas"


def test_a_test_holds_only_while_its_builds_are_there(misbehave, monkeypatch, tmp_path):
    children = misbehave("builds")
    monkeypatch.setattr(brittle, "BUILDS", True)
    for tests in (1, 2):
        (test := gate.untested("rocblas", CPU)).start()
        assert test._done.wait(120)
        forget_backends()
        assert (gate.untested("rocblas", CPU), children()) == (None, tests)
        (tmp_path / "kernels.so").unlink()
        forget_backends()


def test_the_child_tells_miopen_not_to_search(misbehave, monkeypatch):
    """It runs stock on many small convolutions, which are no part of the user's program."""
    misbehave("searches")
    monkeypatch.setenv("MIOPEN_FIND_ENFORCE", "3")
    assert main(["selftest", "--device=cpu", "--backend=rocblas", "--dtype=float32"]) == 0


@pytest.mark.parametrize("fault", ["full", "starves"], ids=["raises", "exits"])
def test_a_lack_of_memory_is_not_remembered(misbehave, fault):
    misbehave(fault)
    with pytest.warns(UserWarning, match="out of memory"):
        assert tuned_gelu().backend == "stock"
    forget_backends()
    assert gate.untested("rocblas", CPU)


@pytest.mark.parametrize("fault", [pytest.param("headless", marks=on_windows_or_in_full), "needy"])
@pytest.mark.filterwarnings("ignore:amdtune. tuning goes on without the rocblas")
def test_a_fault_of_the_environment_holds_for_one_process(misbehave, fault, capsys):
    children = misbehave(fault)
    assert [tuned_gelu(width).backend for width in (8, 16)] == ["stock", "stock"]
    assert children() == 1
    forget_backends()
    main(["doctor", "--device=cpu"])
    assert "Its last self-test ran into" in capsys.readouterr().out
    misbehave("")
    for _ in range(2):
        forget_backends()
        assert tuned_gelu().backend == "rocblas"
    assert children() == 2


def test_a_library_that_builds_is_tested_again_once_there_is_a_compiler(misbehave, monkeypatch):
    monkeypatch.setattr(brittle, "BUILDS", True)
    monkeypatch.setattr(gate.shutil, "which", lambda _: None)
    pass_self_test((test := gate.untested("rocblas", CPU)).path, "rocblas", test.cases, "sound")
    assert not gate.untested("rocblas", CPU)
    monkeypatch.setattr(gate.shutil, "which", {"hipcc": "/opt/rocm/bin/hipcc"}.get)
    forget_backends()
    assert gate.untested("rocblas", CPU)


@on_windows_or_in_full
def test_the_automatic_test_outlasts_a_ctrl_c_that_the_program_survives(misbehave):
    children = misbehave("waits")
    code = """
        import signal
        from amdtune.tuning import worker
        from amdtune.tuning.selftest import gate
        from amdtune.kernels.chip import amd_chip
        from tests.tuning import brittle
        signal.signal(signal.SIGINT, lambda *_: print("caught", flush=True))
        sys.modules["amdtune.backends.rocblas"], worker.STARTUP = brittle, sys.argv[1]
        gate.chip_of = lambda device: amd_chip(device, "gfx950", 104)
        (test := gate.untested("rocblas", x.device)).start()
        while not test._done.wait(0.05):
            pass
        print(test.findings().failure)
    """
    process = start_python(code, worker.STARTUP, **OWN_TERMINAL)
    while process.poll() is None and not children():
        time.sleep(0.05)
    press_ctrl_c(process)
    assert process.stdout.readline() == "caught\n"
    Path(os.environ["BRITTLE_STARTS"]).with_name("go on").touch()
    assert process.communicate(timeout=120)[0] == "None\n"


@pytest.mark.parametrize(
    ("status", "ending", "is_its_fault"),
    [(0xC0000005, "access violation", True), (0xC0000094, "exit status 0xc0000094", True), (0xC000013A, None, False)],
)
def test_windows_exit_statuses_are_told_apart(status, ending, is_its_fault):
    ended = object.__new__(worker.Worker)
    ended._process = types.SimpleNamespace(returncode=status)
    assert ended.was_interrupted != is_its_fault
    assert not ending or ended.ending == ending


def test_a_slow_test_keeps_to_the_budget_and_its_candidates_join_later(held_test):
    began = time.monotonic()
    rows = [tuned_gelu(width, budget=1) for width in (8, 16, 24, 32)]
    assert time.monotonic() - began < 10  # the test is held for 60 s, and would get 30 with a large budget
    assert all(trial_of(row, "").reason == gate.UNTESTED for row in rows)
    assert not brittle.calls
    changed = threading.Event()
    registry.on_change.append(changed.set)
    held_test.set()
    assert changed.wait(60)
    registry.on_change.remove(changed.set)
    assert tuned_gelu().backend == "rocblas"
    assert held_test.starts == 1


def test_only_a_decorator_that_awaits_the_test_looks_again_when_it_ends(held_test, monkeypatch):
    monkeypatch.setattr(gate, "PATIENCE_SECONDS", 0)
    x, looks = torch.randn(4, 8), []

    def function(op):
        return lambda: (looks.append(bool(_private.function_modes())), op(x))

    awaits, other = (amdtune.tuned(function(op), backends=["rocblas"]) for op in (F.gelu, F.silu))
    for _ in range(4):
        awaits(), other()
    held_test.set()
    assert gate.gate_of("rocblas", CPU)._done.wait(60)
    awaits(), other()
    assert looks[-4:] == [False, False, True, False]


def test_a_terminal_gets_a_progress_line(held_test, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tuned_gelu(budget=0.5)
    assert "amdtune: testing the rocblas backend, once for this machine" in capsys.readouterr().err


@pytest.mark.parametrize("policy", [{"on_miss": "stock"}, {"on_miss": "record"}, {"budget": 0}], ids=str)
@pytest.mark.filterwarnings("ignore:amdtune. the tuning budget")
def test_a_scope_that_may_not_tune_starts_no_test(held_test, policy):
    tuned_gelu(**policy)
    assert held_test.starts == 0


@pytest.mark.parametrize("builds", [False, True])
def test_a_stored_winner_needs_no_test_unless_it_has_to_be_built(held_test, builds, monkeypatch):
    held_test.set()
    tuned_gelu()
    gate.gate_of("rocblas", CPU).path.unlink()  # the results file has moved to another machine of this kind
    forget_backends()
    held_test.clear()
    monkeypatch.setattr(brittle, "BUILDS", builds)
    assert tuned_gelu(budget=50).backend == ("stock" if builds else "rocblas")
    held_test.set()
    assert gate.gate_of("rocblas", CPU).wait(60) == builds
    assert held_test.starts == 1 + builds


def test_a_damaged_file_is_no_finding(misbehave):
    test = gate.gate_of("rocblas", CPU)
    test.path.parent.mkdir(parents=True)
    test.path.write_bytes(b'\xff\xfe\n[1]\n{"format":1,"ke')
    assert gate.untested("rocblas", CPU)
    pass_self_test(test.path, "rocblas", test.cases, "sound")
    assert Findings.read(test.path).done == set(map(str, test.cases))
    assert not gate.untested("rocblas", CPU)


def test_the_command_names_what_failed_and_ends_a_hang(misbehave, capsys):
    misbehave("hangs wrong")
    options = ["--backend=rocblas", "--backend=aiter", "--dtype=float32", "--timeout=0.2"]
    assert main(["selftest", "--device=cpu", *options]) == 1
    out = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    assert ["rocblas", "gelu", "2", "2", "2", "1", "FAILED"] in rows
    assert ["aiter", "", "", "", "", "", "not run: it needs a GPU"] in rows
    assert "- rocblas gelu hangs tanh float32: it made no progress in 0.2 s" in out
    assert gate.untested("rocblas", CPU)  # a part of the cases is no verdict


def test_the_command_tests_the_torch_backend_and_writes_a_report(pretend_gpu, capsys, monkeypatch, results, tmp_path):
    private = tmp_path / "Acme Secret"
    monkeypatch.setattr(registry.native("rocblas"), "why_unusable", lambda _: f"{private / 'librocblas.so'} is too old")
    fault = Finding("linear", "mine", "ragged", "float32", 0, 1, False, f"no {private / 'x.h'}")
    test = selftest._test
    monkeypatch.setattr(selftest, "_test", lambda *args: [*test(*args), fault])
    options = ["--backend=torch", "--backend=rocblas", "--op=linear", "--dtype=float32"]
    assert main(["selftest", "--device=cpu", *options, f"--report={tmp_path / 'report.md'}"]) == 1
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| torch"))
    assert (int(row.split("|")[4]) >= 6, int(row.split("|")[5])) == (True, 1)

    text = (tmp_path / "report.md").read_text("utf-8")
    sections = dict(section.split("\n", 1) for section in text.split("## ")[1:])
    assert torch.__version__ in sections["Machine"]
    assert all(backend in sections["Backends"] for backend in registry.BUILT_IN)
    assert "<path>/librocblas.so is too old" in sections["Backends"]
    assert sections["Failures"].split("\n")[2:-2] == ["- torch linear mine ragged float32: no <path>/x.h"]
    assert re.search(
        r"linear +1x4096 4096x4096 +float32 +1 +\S+ +[\d.]+ +\d\.\d\d", sections["Benchmark against stock"]
    )
    assert not re.search(f"Secret|{tmp_path.name}", text)
    assert not results.exists()


def test_a_run_that_is_interrupted_leaves_a_report_of_what_it_had(monkeypatch, tmp_path):
    monkeypatch.setattr(selftest, "_test", lambda *_: [Finding("linear", "mine", "", "", 0, 1, False, "it is off")])
    monkeypatch.setattr(selftest, "_benchmark", unittest.mock.Mock(side_effect=KeyboardInterrupt))
    assert main(["selftest", "--device=cpu", "--backend=torch", f"--report={tmp_path / 'report.md'}"]) == 130
    text = (tmp_path / "report.md").read_text("utf-8")
    assert ("torch linear mine: it is off" in text, text.count("It did not finish.")) == (True, 1)


def test_on_a_cpu_no_native_backend_imports_a_library_or_starts_a_process():
    code = """
        import subprocess
        def forbidden(*args, **kwargs): os._exit(3)
        subprocess.Popen = forbidden
        with amdtune.tuned(backends=["hipblaslt", "rocblas", "aiter", "ck", "te"]) as scope:
            F.linear(x, w)
        print({trial.reason for trial in scope.report().rows[0].trials if trial.backend != "stock"})
        through_dynamo = {"triton"} if torch.__version__ < "2.9" else set()
        print({"aiter", "triton", "transformer_engine"} & set(sys.modules) - through_dynamo)
    """
    assert run_python(code).splitlines() == ["{'it needs a GPU'}", "set()"]


def test_a_rough_candidate_passes_by_its_own_bound_and_races_only_under_a_tolerance(misbehave):
    misbehave("rough")
    rows = []
    for policy in ({}, {"tolerance": amdtune.Tolerance(0.1)}):
        with amdtune.tuned(backends=["rocblas"], **policy) as scope:
            F.gelu(torch.randn(8, 64))
        rows.append(only_row(scope))
    assert (rows[0].candidate, trial_of(rows[0], "rough").reason) == ("sound", TOO_ROUGH)
    assert 0.01 < trial_of(rows[1], "rough").error < 0.1
    assert trial_of(rows[1], "rough").time
