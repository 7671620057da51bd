"""Record, tune offline and deploy."""

import contextlib
import os
import subprocess

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import line_at, results_at
from amdtune.cache.records import place_of
from amdtune.offline.recorded import run_recorded
from amdtune.ops import Call
from amdtune.ops.cases import cases
from amdtune.tuning.pool import Pool
from amdtune.tuning.queue import Batch
from tests.cli.helpers import PLUGIN, batches_of, command, inventory_of, record, rows_of, w, x
from tests.offline import environment
from tests.platforms import ABORTED, OWN_TERMINAL, WINDOWS, press_ctrl_c


def test_record_tune_deploy(cli, results, tmp_path, fakes):
    padded, image = torch.randn(4, 32)[:, 1:9], torch.randn(1, 4, 5, 5).to(memory_format=torch.channels_last)

    def program():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(image, image, image, torch.ones(5, 5, dtype=torch.bool))
        return F.linear(padded, w), F.linear(padded, w), F.group_norm(image, 2, eps=1e-3)

    with torch.no_grad(), amdtune.tuned(on_miss="record"):
        program()
    assert sorted((row["calls"], row["backend"]) for row in rows_of(cli, results)) == [(1, None), (1, None), (2, None)]
    recorded, out = results.read_bytes(), tmp_path / "tuned.jsonl"
    assert "3 tuned" in cli("tune", results, "--persist", out, *PLUGIN, "--backends", "quick")[0]
    assert results.read_bytes() == recorded
    assert {entry.call for entry in inventory_of(out).entries.values()} == set(inventory_of(results).counts)
    assert rows_of(cli, out)[0].items() >= {"op": "linear", "calls": 2, "backend": "quick"}.items()

    fake, shipped = fakes.add(backend="quick", name="kernel"), out.read_bytes()
    for grad_mode in (torch.no_grad, torch.inference_mode):
        with grad_mode(), amdtune.tuned(persist=out, on_miss="error"):
            program()
    assert (fake.calls, fakes.timings, out.read_bytes()) == (4, 0, shipped)

    fake.handle.remove()
    fakes.add(backend="quick", name="kernel", version="2")
    with pytest.warns(UserWarning, match="quick version '', not '2'"), amdtune.tuned(persist=out, on_miss="stock"):
        program()


def test_crashes_and_hangs_are_written_down_and_the_work_goes_on(cli, results):
    """A program died in `quick`, too, but it was killed from outside."""
    record(results, 6)
    (call,) = inventory_of(results).counts
    epitaph = amdtune.Trial("quick", "kernel", reason="the process died while it ran")
    results_at(results).add([line_at(place_of(call, torch.device("cpu")), call, epitaph)])
    errors = cli("tune", results, *PLUGIN, "--backends", "quick,crashes,hangs", "--timeout", 0.5)[1]
    (row,) = rows_of(cli, results)
    reasons = {trial["backend"]: trial["reason"] for trial in row["trials"]}
    assert row["backend"] == "quick"
    assert ABORTED in reasons["crashes"]
    assert "hung" in reasons["hangs"]
    assert "crashes/kernel is set aside" in errors


def test_other_hardware_is_tuned_again_and_what_cannot_be_is_skipped(cli, results, fakes):
    with amdtune.tuned():
        F.linear(x, w)
    theirs = results.read_text().replace(torch.__version__, "2.0.0")
    huge = theirs.replace('"shape":[6,8]', f'"shape":[{2**36},8]').replace("[6,8]", "[huge]")
    rejected = theirs.replace('"shape":[6,8]', '"shape":[7,5]').replace("[6,8]", "[7,5]")
    results.write_text(theirs + "{oops\n" + huge + rejected)
    out, errors = cli("tune", results, "--device", "cpu")
    assert "1 tuned, 0 already known, 2 skipped" in out
    assert f"{results}:2: " in errors
    assert "too large" in errors
    assert "cannot be multiplied" in errors
    with pytest.warns(UserWarning, match="skipped 1"), amdtune.tuned(on_miss="error"):
        F.linear(x, w)


def test_each_set_of_miopens_variables_gets_a_worker_that_starts_with_it(monkeypatch):
    """MIOpen reads them once. The job never touches the GPU that it is given."""
    monkeypatch.setenv("MIOPEN_FIND_MODE", "NORMAL")
    conv, linear = (next(case for case in cases("float16") if case.op == op) for op in ("conv2d", "linear"))
    fast, usual = (Call("conv2d", "cuda", conv.specs, switches) for switches in [(("miopen.find_mode", "FAST"),), ()])
    calls, gpu = [Call("linear", "cuda", linear.specs), fast, usual, fast, usual], torch.device("cuda:0")
    with contextlib.closing(Pool(environment.tell, pytest.fail, [gpu], 60)) as pool:
        told = [(each.call, *each.message.split()) for each in run_recorded(pool, [Batch([c], gpu) for c in calls])]
    assert [(call, mode) for call, _, mode in told[1:]] == [(fast, "FAST")] * 2 + [(usual, "None")] * 2
    assert len({process for _, process, _ in told}) == 2


def test_the_costliest_calls_come_first(results):
    record(results, 2, times=1000)
    record(results, 3, 400)
    tasks = batches_of(inventory_of(results).calls())
    assert [task.calls[0].args[1].shape[0] for task in tasks] == [2, 400, 3]


def test_tuning_resumes_after_ctrl_c_and_after_its_budget(cli, results):
    record(results, *range(1, 7))
    assert "6 left" in cli("tune", results, "--budget", 0)[0]
    process = command("tune", results, *PLUGIN, "--backends", "slow", **OWN_TERMINAL)
    while process.poll() is None and not inventory_of(results).entries:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
    press_ctrl_c(process)
    out, errors = process.communicate()
    assert (process.returncode, errors) == (130, "")
    assert "run the command again" in out
    done = len(inventory_of(results).entries)
    assert f"{6 - done} tuned, {done} already known" in cli("tune", results, *PLUGIN, "--backends", "slow")[0]
    assert all(row["backend"] == "slow" for row in rows_of(cli, results))


def test_however_short_the_budget_a_run_gets_past_what_is_known_and_tunes_a_call(cli, results, fakes):
    record(results, 64, 24, 16)
    with amdtune.tuned(backends=["torch"]):
        F.linear(x, torch.ones(64, 8))
    out, _ = cli("tune", results, "--budget", 0.001, "--backends", "torch", "--device", "cpu")
    assert "1 tuned, 1 already known, 0 skipped, 1 left" in out


def test_a_size_that_could_borrow_gets_its_own_race(cli, results):
    with amdtune.tuned(on_miss="record"):
        for height in (24, 26):
            F.conv2d(torch.ones(1, 4, height, 24), torch.ones(4, 4, 3, 3))
    assert "2 tuned" in cli("tune", results, "--backends", "stock", "--device", "cpu")[0]
    assert {entry.call for entry in inventory_of(results).entries.values()} == set(inventory_of(results).counts)


def test_tuning_fails_if_every_call_is_skipped(cli, tmp_path):
    (path := tmp_path / "huge.csv").write_text(f"GemmAndBiasTunableOp_Half_TN,tn_{2**40}_8_8\n")
    assert "none of the calls" in cli("tune", path, "--device", "cpu", status=1)[1]


@pytest.mark.skipif(WINDOWS, reason="torchrun crashes Wine")
def test_tuning_under_torchrun(results):
    record(results, *range(1, 12))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
        "-m",
        "amdtune",
    ]
    process = command(
        "tune", results, "--device", "cpu", launcher=launcher, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    out, errors = process.communicate(timeout=200)
    assert (process.returncode, out.count("11 tuned")) == (0, 1), errors
    assert len(inventory_of(results).entries) == 11
    assert len(results.read_text().splitlines()) == 22
