"""The `hipblaslt` and `rocblas` backends against stand-ins for their libraries. No real library runs here."""

import contextlib
import gc
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

import amdtune
from amdtune import _private
from amdtune.backends import hipblaslt, rocblas
from amdtune.backends.blas import lt, roc
from amdtune.backends.blas.lt_api import LINUX_NAMES, WINDOWS_NAMES, HipApi
from amdtune.backends.blas.problem import problem_of
from amdtune.backends.failures import blames_the_environment
from amdtune.cache import line_at, results_at
from amdtune.ops.cases import Case, cases, spec
from amdtune.tuning import qualify, timing
from amdtune.tuning.selftest import gate
from amdtune.tuning.selftest.examine import cases_for
from amdtune.tuning.timing import Timing
from tests.backends.blas.blas_stand_ins import HipBlasLt, RocBlas
from tests.contract import sample_of, verify
from tests.fakes import only_row
from tests.pretend import CPU, pass_self_test

T = "float16"
CASES = [
    *cases_for("rocblas", CPU),
    Case("linear", "vector", (spec(T, 24), spec(T, 8, 24), spec(T, 8))),
    Case("linear", "one_column", (spec(T, 5, 24), spec(T, 1, 24), spec(T, 1))),
    Case("linear", "shifted_bias", (spec(T, 5, 24), spec(T, 8, 24), spec(T, 8, skip=1))),
    Case("matmul", "outer", (spec(T, 6, 1), spec(T, 1, 9), spec(T, 6, 1))),
    Case("matmul", "shared_left", (spec(T, 6, 8), spec(T, 2, 3, 8, 9), None)),
    Case("matmul", "column_major", (spec(T, 2, 6, 8, order=(0, 2, 1), gap=2), spec(T, 8, 9, order=(1, 0)), None)),
]


def install(module, pretend_gpu, monkeypatch):
    pretend_gpu(module)
    stand_in = HipBlasLt() if module is hipblaslt else RocBlas()
    library = lt.Library(HipApi(stand_in), CPU) if module is hipblaslt else roc.Library(stand_in, CPU)
    monkeypatch.setattr(module, "load", lambda _: library)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: RocBlas.HANDLE)
    stand_in.module, stand_in.name = module, module.__name__.rpartition(".")[2]
    return stand_in


@pytest.fixture(params=[hipblaslt, rocblas], ids=["hipblaslt", "rocblas"])
def library(request, pretend_gpu, monkeypatch):
    stand_in = install(request.param, pretend_gpu, monkeypatch)
    yield stand_in
    assert not stand_in.violations


only_hipblaslt = pytest.mark.parametrize("library", [hipblaslt], indirect=True, ids=["hipblaslt"])
only_rocblas = pytest.mark.parametrize("library", [rocblas], indirect=True, ids=["rocblas"])


@pytest.fixture
def racing(library, monkeypatch):
    """Past its self-test, with a timer by which solution 7 is the fastest, and its neighbours next."""
    test = gate.gate_of(library.name, CPU)
    pass_self_test(test.path, library.name, test.cases, "solution")

    def timer(run):
        before = len(library.launches)
        run()
        library.timings += 1
        return Timing(0, 1e-3 * (1 if len(library.launches) == before else 0.3 + abs(library.launches[-1] - 7) / 20))

    library.timings = 0
    monkeypatch.setattr(timing, "timer_for", lambda *_: timer)
    return library


def tuned_linear(library, rows):
    x, weight = torch.randn(rows, 16), torch.randn(8, 16)
    with amdtune.tuned(backends=[library.name]) as scope:
        out = F.linear(x, weight)
    torch.testing.assert_close(out, F.linear(x, weight))
    return only_row(scope)


def verify_all(library, case):
    sample = sample_of(case, CPU)
    accepting = [c for c in library.module.candidates(case.op, sample.args) if not c.refusal(sample.args)]
    return [verify(candidate, case.op, sample) for candidate in accepting[:2] + accepting[-1:]]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_solutions_match_the_reference(library, case):
    assert bool(verify_all(library, case)) == (case.name != "broadcast")


@only_hipblaslt
@pytest.mark.parametrize("case", [c for c in cases("float8_e4m3fn", "float8_e5m2") if c.op == "scaled_mm"], ids=str)
def test_fp8_scales_follow_the_swapped_operands(library, case, monkeypatch):
    op = amdtune.ops.OPS["scaled_mm"]  # a CPU's stock lacks some of these forms
    monkeypatch.setattr(op, "stock", lambda *args: op.reference(*args).to(args[6]))
    assert verify_all(library, case)


@pytest.mark.parametrize(
    ("specs", "reason"),
    [
        ((spec(T, 2**20, 2**11), spec(T, 8, 2**11), None), "too large"),
        ((spec(T, 4, 8), spec("float32", 8, 8), None), "do not fit"),
        ((spec(T, 4, 8), amdtune.ops.TensorSpec((8, 8), (0, 1), T), None), "layout"),
        ((spec(T, 4, 8), amdtune.ops.TensorSpec((8, 8), (16, 2), T), None), "layout"),
    ],
)
def test_what_blas_cannot_read_is_declined_before_any_call(specs, reason):
    assert reason in problem_of("linear", specs)


def test_the_fastest_of_many_wins_and_only_a_few_are_stored(racing):
    row = tuned_linear(racing, 24)
    assert row.backend == racing.name
    assert racing.launches[-1] == 7
    assert len(set(racing.launches)) >= 9
    assert sum(trial.backend == racing.name for trial in row.trials) == qualify.PLACES


def test_a_solution_that_an_old_file_has_with_a_bad_clock_races_again(racing, results):
    tuned_linear(racing, 24)
    ((place, entry),) = results_at(results).entries.items()
    loser = max((trial for trial in entry.trials.values() if trial.backend == racing.name), key=lambda each: each.time)
    results_at(results).add([line_at(place, entry.call, replace(loser, time=1e-9, device_time=1e-9, host_time=0))])
    tuned_linear(racing, 24)
    assert racing.launches[-1] == 7


def test_a_winner_serves_its_bucket_with_no_more_timing(racing):
    tuned_linear(racing, 24)
    timings = racing.timings
    for rows in (25, 17, 32):  # at 25, the stand-in's own ranking leaves the winner out
        racing.launches.clear()
        assert tuned_linear(racing, rows).backend == racing.name
        assert racing.launches == [7]
    assert racing.timings == timings


@only_rocblas
def test_a_stored_solution_that_the_library_no_longer_lists_is_not_run(racing):
    tuned_linear(racing, 24)
    racing.indices.remove(7)
    racing.launches.clear()
    tuned_linear(racing, 26)
    assert racing.launches in ([6], [8])


def test_a_solution_is_asked_about_each_exact_size(library):
    even, odd = ((torch.randn(rows, 16), torch.randn(8, 16), None) for rows in (24, 25))
    *_, picky = library.module.candidates("linear", even)
    assert picky.refusal(even) is None
    assert "this exact size" in picky.refusal(odd)
    with pytest.raises(ValueError, match="cannot solve"):
        picky.build(None, *odd)


@only_hipblaslt
def test_each_stream_has_a_handle_and_a_capture_creates_none(library, monkeypatch):
    sample, streams = sample_of(CASES[0], CPU), [11, 22, 11, 33]
    monkeypatch.setattr(_private, "stream_getter", lambda _: lambda: streams.pop(0))
    kernel = next(iter(hipblaslt.candidates("linear", sample.args))).build(sample.result, *sample.args)
    for _ in range(3):
        kernel(*sample.args)
    gc.collect()
    objects = len(library.objects)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    kernel(*sample.args)
    assert list(library.streams.values()) == [{11}, {22}, {33}]
    assert len(library.objects) == objects
    del kernel
    gc.collect()
    assert len(library.objects) == 3  # the handles: every descriptor is destroyed


@pytest.mark.parametrize("cached", [0, 2**30])
def test_no_handle_is_created_on_a_full_device(cached, pretend_gpu, monkeypatch):
    """The real library would exit."""
    free, stand_in = [2**30], HipBlasLt()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (sum(free), 2**33))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.append(cached))
    library = lt.Library(HipApi(stand_in), torch.device("cuda:0"))
    for create in (lambda: library.handle_on(11), lambda: lt.Library(library.api, library.device)):
        free[:] = [2**20]
        with contextlib.nullcontext() if cached else pytest.raises(torch.OutOfMemoryError):
            create()
    assert len(stand_in.objects) == (3 if cached else 1)


def test_the_library_does_not_start_during_a_capture(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="during graph capture"):
        lt.Library(HipApi(HipBlasLt()), CPU)


def test_no_handle_is_created_while_another_thread_captures(pretend_gpu, monkeypatch):
    """HIP would refuse the library's hipMemset, and the library would exit."""

    class Stream:
        is_captured = False

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    current, side, stand_in, finished = [Stream()], Stream(), HipBlasLt(), threading.Event()
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1].is_captured)
    threading.Thread(target=finished.wait, args=(60,), daemon=True).start()
    library, side.is_captured = lt.Library(HipApi(stand_in), CPU), True
    for create in (lambda: library.handle_on(11), lambda: lt.Library(library.api, CPU)):
        with pytest.raises(RuntimeError, match="during graph capture") as refusal:
            create()
    assert blames_the_environment(str(refusal.value))
    side.is_captured = False
    library.handle_on(11)
    finished.set()
    assert len(stand_in.objects) == 2


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
@pytest.mark.parametrize(("target", "names"), [("linux-gnu", LINUX_NAMES), ("pc-windows-msvc", WINDOWS_NAMES)])
def test_the_cxx_functions_have_the_names_that_a_compiler_gives_them(target, names):
    source = Path(__file__).with_name("hipblaslt_ext.cpp")
    assembly = subprocess.check_output(["clang++", f"--target=x86_64-{target}", "-S", "-o-", source], text=True)
    assert set(names) <= set(assembly.replace('"', "").split())


def test_qualifying_stops_in_time_and_has_seen_a_spread(monkeypatch):
    field = [amdtune.backends.Candidate("many", str(n), "", print, one_of_many=True) for n in range(100)]
    seen = []
    monkeypatch.setattr(qualify.time, "monotonic", lambda: len(seen) * qualify.SECONDS / 11)
    chosen = qualify.qualified(field, lambda c: seen.append(int(c.name)) or 100 - int(c.name))
    assert len(seen) == 12
    assert [int(candidate.name) for candidate in chosen] == sorted(seen, reverse=True)[: qualify.PLACES]
    assert max(seen) > 90
