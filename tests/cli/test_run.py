"""`amdtune run`."""

import os
import py_compile
import signal
import subprocess
import sys
import textwrap
import zipapp
from typing import get_args

import pytest

from amdtune.cli import flags
from amdtune.policy import Kind, OnMiss
from tests.cli.helpers import command, inventory_of, python_path
from tests.fakes import ROOT, run_python
from tests.platforms import needs_posix

RUN = "-m", "amdtune", "run"


@pytest.fixture
def python(tmp_path):
    """Runs in a folder that has these files."""

    def run(*arguments, **files):
        for name, code in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(code))
        environment = {**os.environ, "PYTHONPATH": python_path(ROOT)}
        line = [sys.executable, *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)

    return run


def counts_in(path):
    return {call.op: count for call, count in inventory_of(path).counts.items()}


def test_run_covers_threads_and_passes_arguments_and_the_exit_status(tmp_path, results):
    script = tmp_path / "program.py"
    script.write_text(
        textwrap.dedent("""
            import sys, threading, torch
            class Worker(threading.Thread):
                def run(self):
                    for _ in range(3):
                        torch.nn.functional.gelu(torch.ones(5))
            Worker().start()
            print(__name__, sys.argv[1:])
            sys.exit(7)
        """)
    )
    environment = {**os.environ, "PYTHONPATH": python_path(tmp_path)}
    runs = [
        command("run", "--on-miss", "record", *p, "--budget", "-m", "a b", env=environment)
        for p in ([script], ["-m", "program"])
    ]
    assert [(run.communicate()[0], run.returncode) for run in runs] == [("__main__ ['--budget', '-m', 'a b']\n", 7)] * 2
    assert [(call.op, count) for call, count in inventory_of(results).counts.items()] == [("gelu", 6)]


SELF_PORTRAIT = """
import atexit, os, pickle, sys

class State:
    pass

print(sys.argv, sys.path[0], __file__, __package__, __spec__ and __spec__.name, type(__loader__), sorted(globals()))
print("torch" in sys.modules)
os.chdir(os.sep)
atexit.register(lambda: print(pickle.loads(pickle.dumps(State())).__class__))
raise KeyError("its own")
"""


@pytest.mark.parametrize("program", ["app/__main__.py", "app", "app.pyz", "compiled.pyc", "-m app", "-m app.__main__"])
def test_a_program_sees_what_it_sees_under_python(python, tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SELF_PORTRAIT)
    zipapp.create_archive(tmp_path / "app")
    py_compile.compile(tmp_path / "app/__main__.py", tmp_path / "compiled.pyc")
    plain, ours = python(*program.split(), "an argument"), python(*RUN, *program.split(), "an argument")
    assert "__main__.State" in plain.stdout
    assert (ours.stdout, ours.returncode) == (plain.stdout, plain.returncode)
    header, *frames = ours.stderr.splitlines()  # python shows runpy's too
    assert plain.stderr.startswith(header)
    assert plain.stderr.splitlines()[-len(frames) :] == frames


def test_variables_that_the_script_sets_reach_torch_and_earlier_threads_are_covered(python, tmp_path):
    script = """
        import importlib.util, os, sys
        from concurrent.futures import ThreadPoolExecutor
        import amdtune

        assert importlib.util.find_spec("torch")
        waiting, importing = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        waiting.submit(os.chdir, os.sep).result()
        os.environ["TORCH_LOGS"] = "+dynamo"
        importing.submit(exec, "import plugin, torch; torch.nn.functional.gelu(torch.ones(5))", {}).result()
        import logging, torch

        waiting.submit(torch.nn.functional.silu, torch.ones(5)).result()
        torch.nn.functional.linear(torch.ones(4, 8), torch.ones(6, 8))
        print(logging.getLogger("torch._dynamo").level, sys.getprofile(), waiting.submit(sys.getprofile).result())
    """
    plugin = "import torch, amdtune; amdtune.register('silu', torch.nn.functional.silu, backend='mine')"
    options = "--on-miss", "record", "--persist", "calls.jsonl", "--import", "plugin", "--backends", "mine"
    process = python(*RUN, *options, "script.py", script=script, plugin=plugin)
    assert process.stdout == "10 None None\n", process.stderr
    assert counts_in(tmp_path / "calls.jsonl") == {"gelu": 1, "silu": 1, "linear": 1}


@needs_posix("fork")
def test_the_report_is_printed_once_when_the_program_is_terminated(python):
    script = """
        from amdtune.functional import silu_and_mul
        import os, signal, sys, time, torch

        silu_and_mul(torch.ones(4, 24))
        for end in sys.exit, lambda: os.kill(os.getpid(), signal.SIGTERM):
            os.wait() if os.fork() else end()
        end()
        time.sleep(200)
    """
    process = python(*RUN, "--report", "--on-miss", "stock", "script.py", script=script)
    assert (process.returncode, process.stderr.count("Winners saved")) == (-signal.SIGTERM, 1), process.stderr


def test_a_wrong_name_ends_the_program_where_it_imports_torch(python):
    script = """
        try:
            import torch
        except Exception:
            pass
        print("went on")
    """
    process = python(*RUN, "--backends", "tritn", "script.py", script=script)
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout, "Did you mean 'triton'" in line) == (2, "", True)


def test_the_flags_offer_what_a_policy_takes():
    assert (get_args(OnMiss), get_args(Kind)) == (flags.ON_MISS, flags.INTERCEPT)


def test_amdtune_can_be_imported_before_torch_and_first_used_in_compiled_code():
    code = """
        import sys, amdtune
        assert not hasattr(amdtune, "__wrapped__") and "torch" not in sys.modules
        import torch

        @torch.compile(backend="eager", fullgraph=True)
        def double(x):
            with amdtune.tuned():
                return x * 2

        print(double(torch.ones(())).item(), hasattr(amdtune, "tunde"), set(amdtune.__all__) <= set(dir(amdtune)))
    """
    assert run_python(code, prelude="") == "2.0 False True"
