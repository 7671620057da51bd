"""Results in a process that forks, has no home, or cannot write for a while."""

import contextlib
import errno
import os
import threading
from pathlib import Path

import filelock
import pytest

from amdtune.cache import results as results_module
from amdtune.cache import results_at
from amdtune.cache.file import ResultsFile
from tests.cache.test_results_file import read, tune
from tests.cli.helpers import inventory_of
from tests.fakes import run_python
from tests.platforms import needs_posix


@needs_posix("fork")
def test_a_forked_child_tunes_while_a_thread_of_its_parent_saves_and_counts_nothing_twice(results):
    code = """
        import signal, threading
        from amdtune.cache import default_path, results_at
        torch.set_num_threads(1)
        with amdtune.tuned(on_miss="record"):
            for _ in range(5):
                F.gelu(x)
            saving, forked = threading.Event(), threading.Event()

            def save():
                with results_at(default_path()).lock:
                    saving.set(), forked.wait()

            threading.Thread(target=save).start()
            saving.wait()
            if os.fork() == 0:
                signal.alarm(60)
                with amdtune.tuned(on_miss="tune"):
                    F.linear(x, w)
                sys.exit()
            forked.set()
            print(os.wait()[1])
    """
    assert run_python(code) == "0"
    inventory = inventory_of(results)
    assert [entry.call.op for entry in inventory.entries.values()] == ["linear"]
    assert list(inventory.counts.values()) == [5]


@needs_posix("pwd")
def test_calls_run_with_no_home_and_with_an_unreadable_one(tmp_path):
    """Root may read anything, so the child gives root up."""
    code = """
        import pwd, warnings
        from amdtune.cache import results
        fakes.add()

        def run():
            results._resolved.cache_clear()
            with warnings.catch_warnings(record=True) as caught, amdtune.tuned() as scope:
                F.linear(x, w), F.linear(x[:1], w)
            print({row.backend for row in scope.report().rows}, ["cannot write" in str(w.message) for w in caught])

        with amdtune.tuned():
            F.linear(x, w)  # imports all that is needed while that can be read
        for name in "AMDTUNE_PERSIST", "XDG_CACHE_HOME", "HOME":
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        run()
        os.mkdir(sys.argv[1], mode=0)
        os.environ["HOME"] = sys.argv[1]
        if os.getuid() == 0:
            os.seteuid(65534)
        run()
    """
    assert run_python(code, tmp_path / "home").splitlines() == ["{'fake'} [True]"] * 2


@needs_posix("setrlimit")
def test_results_are_saved_at_exit_after_the_disk_was_briefly_full(results):
    code = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with amdtune.tuned():
            F.linear(x, w)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            F.linear(x[:1], w)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """
    run_python(code)
    assert len(read(results).entries) == 2


def test_only_one_call_waits_for_a_stuck_lock_and_all_is_saved_once_it_is_free(fakes, results, monkeypatch):
    waits, lock = [], ResultsFile.lock
    monkeypatch.setattr(ResultsFile, "lock", lambda file, timeout: waits.append(timeout) or lock(file, 0))
    monkeypatch.setattr(results_module, "_RETRY_PAUSE", 0.01)
    others = set(threading.enumerate())
    with filelock.FileLock(f"{results}.lock"), pytest.warns(UserWarning, match="cannot write .*lock"):
        tune(results, 1), tune(results, 2), tune(results, 3)
    assert len(list(filter(None, waits))) == 1
    for thread in set(threading.enumerate()) - others:
        if thread.name == "amdtune-save":
            thread.join(60)
    assert len(read(results).entries) == 3


def test_a_file_that_could_not_be_read_is_read_and_written_once_it_can_be(fakes, results, tmp_path, monkeypatch):
    def denied(*_, **__):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    tune(results)
    path = tmp_path / "guarded.jsonl"
    path.write_bytes(results.read_bytes())
    with contextlib.ExitStack() as stack:
        stack.enter_context(monkeypatch.context()).setattr(Path, "open", denied)
        stack.enter_context(pytest.warns(UserWarning, match="cannot read"))
        tune(path, rows=2)
    assert results_at(path).save()
    assert len(read(path).entries) == len(results_at(path).entries) == 2
