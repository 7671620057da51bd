"""What only Windows does: `tox -e windows` runs these under Wine."""

import os
import subprocess

import pytest

from tests.cache.test_results_file import read
from tests.cli.helpers import PLUGIN, command, inventory_of, record
from tests.fakes import ROOT, run_python, start_python
from tests.platforms import OWN_TERMINAL, WINDOWS, press_ctrl_c

pytestmark = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


def test_rival_processes_lose_nothing_though_one_is_killed(results):
    code = """
        fakes.add()
        print("ready", flush=True), input()
        with amdtune.tuned():
            for width in range(*map(int, sys.argv[1:])):
                F.linear(x, torch.ones(width, 8))
                print(width, flush=True)
    """
    victim, *rivals = (
        start_python(code, first, first + count, stdin=subprocess.PIPE)
        for first, count in [(300, 900), (100, 30), (200, 30)]
    )
    assert [each.stdout.readline() for each in (victim, *rivals)] == ["ready\n"] * 3
    for each in (victim, *rivals):
        print(file=each.stdin, flush=True)
    promised = [victim.stdout.readline() for _ in range(10)]
    victim.kill()
    for out, errors in (rival.communicate(timeout=240) for rival in rivals):
        assert (len(out.split()), "cannot" in errors) == (30, False), errors
        promised += out.split()
    victim.communicate()
    assert set(map(int, promised)) <= {entry.call.args[1].shape[0] for entry in read(results).entries.values()}


def test_a_candidate_is_not_blamed_when_the_console_ends_the_program():
    """With no handler of Python's, Ctrl-C ends it as closing the window does, which Wine cannot play."""
    code = """
        import signal, time
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fakes.add(name="innocent", fn=(lambda *_: print(flush=True) or time.sleep(200)) if sys.argv[1:] else None)
        with amdtune.tuned() as scope:
            F.linear(x, w)
        print(scope.report().rows[0].candidate)
    """
    process = start_python(code, "stall", **OWN_TERMINAL)
    process.stdout.readline()
    press_ctrl_c(process)
    assert "KeyboardInterrupt" not in process.communicate(timeout=120)[1]
    assert run_python(code) == "innocent"


def test_an_access_violation_in_a_worker_is_named(cli, results):
    record(results, 6)
    assert "(access violation)" in cli("tune", results, *PLUGIN, "--backends", "strays")[1]


@pytest.mark.skipif("AMDTUNE_TEST_EMBEDDED_PYTHON" not in os.environ, reason="needs a Python with a ._pth file")
def test_an_embedded_pythons_workers_find_what_their_parent_found(results):
    """It ignores PYTHONPATH and the current folder, as that of ComfyUI's portable build does."""
    python, environment = os.environ["AMDTUNE_TEST_EMBEDDED_PYTHON"], {**os.environ, "PYTHONPATH": str(ROOT)}

    def run(code, *arguments):
        line = [python, "-c", code, *map(str, arguments)]
        return subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)

    assert "No module named 'amdtune'" in run("import amdtune").stderr
    record(results, 6)
    launcher = "import sys; sys.path.append(sys.argv.pop(1)); import amdtune.__main__"
    process = run(launcher, ROOT, "tune", results, *PLUGIN, "--backends", "quick")
    assert "1 tuned" in process.stdout, process.stderr
    assert inventory_of(results).entries


@pytest.mark.parametrize("code_page", ["cp437", "cp932"])
def test_commands_print_a_path_that_the_code_page_lacks(code_page, tmp_path):
    record(source := tmp_path / "résultats ก.jsonl", 6)
    environment = {**os.environ, "PYTHONIOENCODING": code_page}
    merged = command("merge", source, "-o", tmp_path / "all ก.jsonl", env=environment, encoding=code_page)
    missing = command("show", tmp_path / "no ก.jsonl", env=environment, encoding=code_page)
    assert ("all \\u0e01.jsonl" in merged.communicate()[0], merged.returncode) == (True, 0)
    assert ("no \\u0e01.jsonl" in missing.communicate()[1], missing.returncode) == (True, 2)
