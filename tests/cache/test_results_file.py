"""Nothing lost: the results file under crashes, rivals and damage."""

import codecs
import errno
import json
import os
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import amdtune
from amdtune.cache import Results, file, machine_of
from amdtune.intercept import routes, stay, tally
from tests.cache import released_program
from tests.fakes import ROOT, only_row, run_python, start_python
from tests.platforms import ABORT_STATUS, needs_posix

x, w = torch.randn(4, 8), torch.randn(6, 8)


def tune(path, rows=4, **policy):
    with amdtune.tuned(persist=path, **policy) as scope:
        F.linear(x[:rows], w)
    return only_row(scope)


def read(path):
    table = Results(path)
    table.refresh()
    return table


@pytest.fixture
def tuned_text(fakes, results):
    """A file with two results."""
    fakes.add()
    tune(results), tune(results, rows=2)
    return results.read_bytes()


def test_a_decision_is_on_disk_when_made_and_a_second_process_times_nothing(results):
    code = """
        fake = fakes.add()
        with amdtune.tuned():
            F.linear(x, w)
            print(fakes.timings > 0, fake.calls > 1, flush=True)
            os._exit(0)
    """
    assert run_python(code) == "True True"
    saved = results.read_text()
    assert run_python(code) == "False False"
    assert results.read_text() == saved
    assert saved.startswith('{"format":1,')
    assert json.loads(saved)["call"]["args"][0] == {"shape": [4, 8], "strides": [8, 1], "dtype": "float32"}


def test_each_path_has_its_own_table(fakes, tmp_path, results):
    fakes.add()
    tune(tmp_path / "new folder" / "a.jsonl")
    assert tune(tmp_path / "b.jsonl", on_miss="stock").backend is None
    assert tune(False, rows=1).backend == "fake"
    assert not results.exists()
    assert not (tmp_path / "b.jsonl").exists()


def test_results_that_arrive_later_are_used_and_deleted_ones_are_not(tuned_text, tmp_path):
    path = tmp_path / "shipped.jsonl"
    assert tune(path, on_miss="stock").backend is None
    path.write_bytes(tuned_text)
    assert tune(path, on_miss="stock").backend == "fake"
    path.unlink()
    assert tune(path, on_miss="stock").backend is None


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\n \n" + text.replace(b"\n", b" \n\n"),
        lambda text: text.rstrip(),
        lambda text: "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines()).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_and_grows_like_a_clean_one(tuned_text, tmp_path, saved_as):
    path = tmp_path / "edited.jsonl"
    path.write_bytes(saved_as(tuned_text))
    assert tune(path, rows=2, on_miss="error").backend == "fake"
    tune(path, rows=3)
    assert len(read(path).entries) == 3


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (b'{"format":1,"key":"lin', "truncated"),
        (b'{"format":1,"key":"\xff\xfe"}\n', "(utf|UTF)-8"),
        (b'{"format":2,"anything":[]}\n', "format 2 is not known"),
        (b'{"format":1,"key":3}\n', r"Expected `str`, got `int` - at `\$.key`"),
        (b"<<<<<<< HEAD\n", "malformed"),
        (b'{"format":1,"key":"' + b"x" * 2**21 + b'"}\n', "longer than 1048576 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_line_costs_one_warning_and_no_result(tuned_text, tmp_path, damage, cause):
    path = tmp_path / "damaged.jsonl"
    path.write_bytes(tuned_text + damage)
    with pytest.warns(UserWarning, match=f"damaged.jsonl:3: .*{cause}") as caught:
        rows = tune(path, on_miss="error"), tune(path, rows=3)
    assert ([row.backend for row in rows], len(caught)) == (["fake", "fake"], 1)
    assert path.read_bytes().startswith(tuned_text + damage)
    with pytest.warns(UserWarning, match="skipped 1 "):
        assert len(read(path).entries) == 3


def test_another_machines_lines_are_kept_and_not_used(tuned_text, tmp_path):
    path = tmp_path / "other.jsonl"
    theirs = tuned_text.replace(torch.__version__.encode(), b"2.0.0")
    path.write_bytes(theirs)
    with pytest.warns(UserWarning, match=r"torch 2\.0\.0") as caught:
        assert tune(path, on_miss="stock").backend is tune(path, rows=2, on_miss="stock").backend is None
    assert len(caught) == 1
    tune(path)
    assert path.read_bytes().startswith(theirs)
    assert len(read(path).entries) == 3


def test_a_file_that_is_not_ours_is_never_written(fakes, tmp_path):
    fakes.add()
    path = tmp_path / "own" / "notes.txt"
    path.parent.mkdir()
    path.write_text("my notes\n")
    with pytest.warns(UserWarning, match="notes.txt is not a results file") as caught:
        rows = tune(path), tune(path, rows=2), tune(path, on_miss="error")
    assert ({row.backend for row in rows}, len(caught)) == ({"fake"}, 1)
    assert (path.read_text(), list(path.parent.iterdir())) == ("my notes\n", [path])


def test_a_full_disk_fails_no_call_and_loses_no_result(tuned_text, results, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.warns(UserWarning, match="cannot write .*No space"):
            assert tune(results, rows=3).backend == "fake"
    assert results.read_bytes() == tuned_text
    tune(results, rows=1)
    assert len(read(results).entries) == 4


@needs_posix("seteuid")
def test_a_read_only_folder(tuned_text):
    """Root may write anywhere, so the child gives root up."""
    code = """
        import shutil, tempfile, warnings
        fakes.add()
        with amdtune.tuned(persist=False):
            F.linear(x, w)  # imports all that is needed while that can be read
        folder = tempfile.mkdtemp()
        path = shutil.copy(os.environ["AMDTUNE_PERSIST"], folder)
        os.chmod(path, 0o444), os.chmod(folder, 0o555)
        if os.getuid() == 0:
            os.seteuid(65534)
        with warnings.catch_warnings(record=True) as caught, amdtune.tuned(persist=path) as scope:
            with amdtune.tuned(on_miss="error"):
                F.linear(x, w)
            quiet = not caught
            F.linear(x[:1], w), F.linear(x[:3], w)
        print(quiet, len(caught), {row.backend for row in scope.report().rows}, os.listdir(folder))
        os.seteuid(os.getuid()), os.chmod(folder, 0o755), shutil.rmtree(folder)
    """
    assert run_python(code) == "True 1 {'fake'} ['results.jsonl']"


@needs_posix("fork")
def test_eight_processes_lose_nothing_though_some_are_killed(results):
    """Each child reports a key when its call has returned. Half are killed, wherever they are."""
    code = """
        torch.set_num_threads(1)
        fakes.add()
        for child in range(8):
            if os.fork() == 0:
                with amdtune.tuned():
                    for n in range(12 if child % 2 else 900):
                        F.linear(x, torch.ones(1000 * child + n + 1, 8))
                        os.write(1, b"%d %d %d\\n" % (child, os.getpid(), 1000 * child + n + 1))
                os._exit(0)
        for _ in range(8):
            os.wait()
    """
    process, promised = start_python(code), set()
    for line in process.stdout:
        child, pid, size = map(int, line.split())
        promised.add(size)
        if child % 2 == 0 and size % 1000 == 5 + child:
            os.kill(pid, signal.SIGKILL)
    process.communicate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a line may be torn
        stored = {entry.call.args[1].shape[0] for entry in read(results).entries.values() if entry.stock}
    assert len(promised) >= 4 * 12 + 4 * 5
    assert promised <= stored


def test_a_candidate_that_kills_the_process_is_not_tried_again(results):
    code = """
        fakes.add(name="deadly", fn=lambda *args: os.abort())
        fakes.add(name="sound")
        with amdtune.tuned() as scope:
            F.linear(x, w)
        (row,) = scope.report().rows
        print(row.candidate, [trial.reason for trial in row.trials if trial.name == "deadly"])
    """
    run_python(code, status=ABORT_STATUS)
    assert run_python(code) == "sound ['the process died while it ran']"
    assert not list(results.parent.glob("*attempt*"))


def test_a_hundred_thousand_shapes_stay_within_the_budget_and_in_bounded_memory(fakes, monkeypatch, results):
    clock = SimpleNamespace(monotonic=lambda: fakes.timings)  # each timing takes a second
    monkeypatch.setattr("amdtune.tuning.budget.time", clock)
    memory = torch.ones(100_000)
    with pytest.warns(UserWarning, match="budget"), amdtune.tuned(budget=10) as scope:  # noqa: PT031
        for width in range(1, 100_001):
            F.silu(memory[:width])
        entry = stay.CURRENT.get()
        assert len(entry.counts) <= tally.MAX_DISTINCT_CALLS + 1
        kept = sum(len(alike) for pattern in entry.routes._patterns.values() for alike in pattern.routes.values())
        assert max(kept, len(entry.routes._by_key)) <= routes.MAX_ROUTES
    assert fakes.timings == pytest.approx(10, abs=2)
    assert len(results.read_text().splitlines()) <= fakes.timings
    report = scope.report()
    assert len(report.rows) == tally.MAX_DISTINCT_CALLS
    assert sum(row.calls for row in report.rows) + report.unlisted_calls == 100_000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


def mutated(value, data):
    """With one part replaced."""
    if not isinstance(value, (dict, list)) or not value or data.draw(st.integers(0, 5)) == 0:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = mutated(value[key], data)
    return value


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(data=st.data())
def test_no_line_can_fail_the_models_call(tuned_text, tmp_path, data):
    line = json.dumps(mutated(json.loads(tuned_text.splitlines()[0]), data)).encode()
    path = tmp_path / "fuzzed.jsonl"
    path.unlink(missing_ok=True)
    amdtune.tuned(persist=path).__enter__().__exit__()
    path.write_bytes(data.draw(st.binary(max_size=20)) + b"\n" + line + b"\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with amdtune.tuned(persist=path, on_miss="stock") as scope:
            results = [F.linear(x, w) for _ in range(2)]
    assert all(torch.equal(result, x @ w.t()) and result.is_contiguous() for result in results)
    assert "linear" in str(scope.report())


def test_a_file_from_the_first_release_opens_whole(tmp_path):
    path = Path(shutil.copy(ROOT / "tests" / "fixtures" / "format-1.jsonl", tmp_path))
    lines = list(file.ResultsFile(path).read())
    assert [file.encode(line) for line in lines] == path.read_bytes().splitlines(keepends=True)
    table = read(path)
    assert all(amdtune.ops.key_of(entry.call) == key for (_, key), entry in table.entries.items())
    assert len(table.entries) > 10
    assert table.verdicts


def test_its_winners_and_verdicts_still_serve(fakes, results):
    lines = file.ResultsFile(ROOT / "tests" / "fixtures" / "format-1-verdicts.jsonl").read()
    here = machine_of(torch.device("cpu"))
    results.write_bytes(b"".join(file.encode(replace(line, machine=here)) for line in lines))
    fakes.add(name="a"), fakes.add("conv2d", name="b")
    served = []
    for decorated, argument in released_program.decorated():
        decorated(argument)
        report = amdtune.report(decorated)
        served.append((report.rows[0].candidate, report.whole_calls[0].form))
    assert served == [("a", "stock"), ("b", "intercept+channels_last")]
    assert fakes.timings == 0


@pytest.mark.parametrize("layout", ['[4,0],"strides":[6,1]', '[4,6],"strides":[0,1]', '[4,6],"strides":[9,1]'])
def test_a_damaged_result_does_not_give_a_winner_wrong_strides(tuned_text, tmp_path, layout):
    (path := tmp_path / "damaged.jsonl").write_bytes(tuned_text.replace(b'[4,6],"strides":[6,1]', layout.encode()))
    with amdtune.tuned(persist=path, on_miss="error") as scope:
        result = F.linear(x, w)
    assert (result.stride(), scope.report().rows[0].backend) == ((6, 1), "fake")
