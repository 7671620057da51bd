"""The race: what is admitted, what is chosen, and what it costs."""

import gc
import io
import itertools
import logging
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import amdtune
from amdtune import _private
from amdtune.backends import Candidate, registry
from amdtune.backends.failures import explain
from amdtune.cache import line_at, results_at
from amdtune.ops import OPS
from amdtune.ops.switches import DETERMINISTIC
from amdtune.tuning.timing import Timing
from tests.fakes import only_row, run_python, trial_of

x, w, b = torch.randn(40, 64), torch.randn(48, 64), torch.randn(48)


def tune(*args, op=F.linear, **policy):
    args = args or (x, w, b)
    with amdtune.tuned(**policy) as scope:
        result = op(*args)
    torch.testing.assert_close(result, op(*args), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert result.stride() == op(*args).stride()
    return only_row(scope)


def raising(error):
    def fn(*args):
        raise error

    return fn


def right_in_the_first_columns(x, w, b):
    out = F.linear(x, w, b)
    out[..., 32:] = 0
    return out


def right_on_whole_tiles(x, w, b):
    out = F.linear(x, w, b)
    out[len(x) // 8 * 8 :] = 0
    return out


def changes_its_input(x, w, b):
    out = F.linear(x, w, b)
    x[-1, -1] += 1
    return out


def one_nan(x, w, b):
    out = F.linear(x, w, b)
    out[-1, -1] = torch.nan
    return out


def leaves_its_result_unwritten(x, w, b):
    F.linear(x, w, b)  # so that the next allocation holds the right answer
    return x.new_empty(len(x), len(w))


WRONG = {
    "raises": (raising(RuntimeError("no solution")), "RuntimeError: no solution"),
    "exits": (raising(SystemExit(1)), "SystemExit"),
    "zeros": (lambda x, w, b: torch.zeros(len(x), len(w)), "out of tolerance"),
    "drops the bias": (lambda x, w, b: F.linear(x, w), "out of tolerance"),
    "first columns": (right_in_the_first_columns, "out of tolerance"),
    "whole tiles": (right_on_whole_tiles, "out of tolerance"),
    "changes its input": (changes_its_input, "changed an input"),
    "one nan": (one_nan, "NaN"),
    "unwritten": (leaves_its_result_unwritten, "NaN"),
    "shape": (lambda *args: F.linear(*args)[None], "shape"),
    "dtype": (lambda *args: F.linear(*args).double(), "dtype"),
    "no tensor": (lambda *args: (F.linear(*args),), "returned a tuple"),
    "random": (lambda *args: F.linear(*args) + 0 * torch.rand(1), "random numbers"),
}


@pytest.mark.parametrize("data", ["random", "zeros", "nan", "tiny"])
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_candidate_is_set_aside_whatever_the_first_calls_data(fakes, fault, data):
    fn, reason = WRONG[fault]
    fakes.add(fn=fn, cost=0.1, name="wrong")
    fakes.add(name="right")
    factor = {"random": 1, "zeros": 0, "nan": torch.nan, "tiny": 1e-6}[data]
    args, state = (x * factor, w, b * factor), torch.get_rng_state()
    row = tune(*args)
    assert row.candidate == "right"
    assert reason in trial_of(row, "wrong").reason or data == "nan"
    torch.testing.assert_close(args[0], x * factor, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("fault", ["changes its input", "one nan", "shape", "dtype"])
def test_some_faults_are_wrong_at_any_tolerance(fakes, fault):
    fakes.add(fn=WRONG[fault][0])
    assert tune(tolerance=1e9).backend == "stock"


def test_a_loser_is_not_held_against_stocks_slow_first_run(fakes, monkeypatch):
    first_runs, timer = [Timing(0, 1.0)], fakes.timer
    monkeypatch.setattr(fakes, "timer", lambda run: first_runs.pop() if first_runs else timer(run))
    fakes.add(cost=2, name="slow")
    row = tune(backends=["fake"])
    assert (row.backend, trial_of(row, "slow").speedup) == ("stock", 0.5)


SWITCHES = {
    switch.name: switch
    for op in OPS.values()
    for device_type in ("cpu", "cuda")
    for dtype in (torch.float16, torch.bfloat16, torch.float32)
    for switch in (DETERMINISTIC, *op.switches(device_type, dtype))
    if isinstance(switch.default, bool) and switch.peek and (switch.name != "tunableop" or torch.cuda.is_available())
}


@pytest.mark.parametrize("name", SWITCHES)
def test_a_hits_reader_notices_a_flipped_switch(name):
    if name == "mkldnn.conv.reduced_fp32" and torch.__version__ < "2.9":
        pytest.skip("this torch has no such switch")
    switch = SWITCHES[name]
    value, before = switch.value(), switch.peek()
    switch.write(not value)
    after = switch.peek()
    switch.write(value)
    assert after != before


@pytest.mark.parametrize(("flag", "value"), [("allow_tf32", True), ("allow_fp16_reduced_precision_reduction", False)])
def test_torchs_guard_watches_the_switches_that_a_graph_has_built_in(flag, value):
    unchanged = _private.global_state_guard()
    setattr(torch.backends.cuda.matmul, flag, value)
    noticed = not unchanged()
    setattr(torch.backends.cuda.matmul, flag, not value)
    assert noticed


def test_the_callers_own_data_is_checked_too(fakes):
    def mean_of_squares(x, shape, *_):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) / ((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5).sqrt()

    fakes.add("layer_norm", mean_of_squares)
    assert tune(x + 300, (64,), op=F.layer_norm).backend == "stock"
    assert tune(x[:4], (64,), op=F.layer_norm).backend == "fake"


def test_near_misses_of_meaning_are_caught(fakes):
    fakes.add("gelu", lambda x, _: F.gelu(x, approximate="tanh"))
    assert tune(x, op=F.gelu).backend == "stock"
    fakes.add("rms_norm", lambda x, shape, weight, _: F.rms_norm(x, shape, weight, torch.finfo(x.dtype).eps))
    assert tune(x.bfloat16(), (64,), op=F.rms_norm).backend == "stock"
    fakes.add(
        "scaled_dot_product_attention",
        lambda q, k, v, mask, *_: (q @ k.mT / 8).masked_fill(~mask, -1e9).softmax(-1) @ v,
    )
    q, mask = torch.randn(1, 2, 8, 64), torch.ones(8, 8, dtype=torch.bool)
    assert tune(q, q, q, mask, op=F.scaled_dot_product_attention).backend == "stock"  # wrong for a fully masked row


def test_a_sum_in_another_order_is_admitted_in_bf16(fakes):
    fakes.add(fn=lambda x, w, _: F.linear(x[:, :32], w[:, :32]) + F.linear(x[:, 32:], w[:, 32:]))
    with amdtune.tuned() as scope:
        F.linear(x.bfloat16(), w.bfloat16())
    assert only_row(scope).backend == "fake"


def test_no_worse_than_stock_is_admitted_at_any_tolerance(fakes):
    fakes.add()
    assert tune(tolerance=1e-30).backend == "fake"


def test_a_wrong_stock_is_named_and_excuses_nobody(fakes, monkeypatch):
    attention = OPS["scaled_dot_product_attention"]
    fakes.add(attention.name, name="right")
    fakes.add(attention.name, lambda q, *_: q * 0, cost=0.1)
    monkeypatch.setattr(attention, "stock", lambda q, *_: q * 9)
    q = torch.randn(1, 2, 8, 16)
    with pytest.warns(UserWarning, match="scaled_dot_product_attention, as stock is set aside: it is off by"):
        assert tune(q, q, q, op=F.scaled_dot_product_attention, backends=["fake"]).candidate == "right"


@pytest.mark.parametrize(
    ("cost", "host", "winner"), [(0.9, 0, "fake"), (0.97, 0, "stock"), (1.5, 0, "stock"), (0.1, 1.2, "stock")]
)
def test_a_winner_needs_a_margin_with_host_time_counted(fakes, cost, host, winner):
    fakes.add(cost=cost, host=host)
    assert tune().backend == winner


def test_equal_candidates_go_by_name_despite_jitter(fakes):
    for name, jitter in [("b", [0.495, 0.5, 0.49]), ("a", [0.5, 0.51, 0.5])]:
        fakes.add(name=name, cost=itertools.cycle(jitter).__next__)
    assert tune().candidate == "a"


def test_clear_losers_are_dropped_early_and_finalists_alternate(fakes):
    order = []
    loser = fakes.add(cost=100)
    for name in "ab":
        noisy = itertools.cycle([0.45, 0.5, 0.5]).__next__
        fakes.add(fn=lambda *args, name=name: order.append(name) or F.linear(*args), cost=noisy)
    tune()
    assert loser.calls == 2  # one for the check, and one timed
    assert max(len(list(run)) for _, run in itertools.groupby(order[-25:-1])) <= 2


def test_the_winner_depends_on_dtype_and_layout(fakes):
    fakes.add(name="half", supports=lambda x, *_: x.dtype == torch.float16 or "half only", cost=0.1)
    fakes.add(name="dense", supports=lambda x, *_: x.is_contiguous())
    assert tune(x.half(), w.half()).candidate == "half"
    assert tune(x, w).candidate == "dense"
    row = tune(x.t().contiguous().t(), w)
    assert (row.backend, trial_of(row, "half").reason) == ("stock", "half only")


def test_a_result_gets_stocks_strides_and_its_own_memory(fakes):
    buffers = {}

    def reusing(x, w, b):
        return buffers.setdefault(len(x), torch.empty(len(x), len(w))).copy_(F.linear(x, w, b))

    fakes.add(fn=lambda *args: F.linear(*args).t().contiguous().t(), supports=lambda x, w, b: b is None)
    fakes.add(fn=reusing, supports=lambda x, w, b: b is not None)
    assert tune(x, w).backend == tune(x, w, b).backend == "fake"
    with amdtune.tuned():
        first, _ = F.linear(x, w, b), F.linear(-x, w, b)
    assert torch.equal(first, F.linear(x, w, b))


def test_token_counts_share_buckets_and_are_asked_again(fakes, results):
    fake = fakes.add(supports=lambda x, *_: len(x) != 100)
    with amdtune.tuned(backends=["fake"]) as scope:
        for rows in range(1, 501):
            F.linear(torch.ones(rows, 8), w[:4, :8])
    assert len(results_at(results).entries) == 16 + 3
    assert [row.shapes[0][0] for row in scope.report().rows if row.backend != "fake"] == [100]
    assert fake.calls < 500 + 21 * 25


def test_a_candidate_must_be_right_at_another_size_in_the_bucket(fakes):
    def whole_tiles_only(x, w, b):
        out = F.linear(x, w, b)
        out[len(x) // 8 * 8 :] = 0
        return out

    fakes.add(fn=whole_tiles_only, name="tiles")
    row = tune()
    assert row.backend != "fake"
    assert trial_of(row, "tiles").error > 0.1


def test_rivals_compile_side_by_side_for_both_sizes(fakes, results, monkeypatch):
    together, rows_built = threading.Barrier(2, timeout=20), []

    def build(_, x, *__):
        if len(rows_built) < 4:
            together.wait()
        rows_built.append(len(x))
        return fake

    fake, rivals = fakes.add(), [Candidate("fake", name, "", build, compiles=True) for name in "ab"]
    monkeypatch.setattr(registry, "offers", lambda backend, *_: (rivals if backend == "fake" else [], None))
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    row = tune(backends=["fake"])
    assert rows_built == [40, 40, 39, 39, 40]  # the last is the winner's, for dispatch
    assert all(trial_of(row, rival.name).time for rival in rivals)


def test_attention_lengths_share_buckets(fakes, results):
    with amdtune.tuned():
        for length in range(17, 81):
            cache = torch.ones(1, 2, length, 8)
            F.scaled_dot_product_attention(cache[:, :, :1].clone(), cache, cache)
    assert len(results_at(results).entries) == 2


def test_a_size_that_stock_rejects_is_not_served_by_its_bucket(fakes):
    fakes.add(
        "scaled_dot_product_attention",
        lambda q, k, v, mask, *_: F.scaled_dot_product_attention(q, k, v, mask[:, : k.shape[2]]),
    )
    q = torch.randn(1, 2, 20, 8)
    with amdtune.tuned():
        F.scaled_dot_product_attention(q, q, q, torch.zeros(20, 20))
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(q, q, q, torch.zeros(20, 21))


def test_a_winner_that_fails_later_gives_way_to_stock(fakes, caplog):
    fake, expected = fakes.add(), F.linear(x, w)
    with amdtune.tuned() as scope:
        F.linear(x, w)
        fake.fn = raising(torch.OutOfMemoryError())
        assert torch.equal(F.linear(x, w), expected)
        assert only_row(scope).backend == "fake"
        fake.fn = raising(SystemExit("gone"))
        F.linear(x, w)
        calls = fake.calls
        F.linear(x, w)
    assert (fake.calls, only_row(scope).backend) == (calls, "stock")
    assert "SystemExit: gone" in caplog.text


def test_new_backends_and_versions_measure_only_their_own(fakes):
    old, upgraded = fakes.add(), fakes.add(backend="other", name="kernel", version="1", cost=0.2)
    assert tune().backend == "other"
    upgraded.handle.remove()
    assert tune().backend == "fake"
    calls = old.calls
    fakes.add(backend="other", name="kernel", version="2", fn=WRONG["zeros"][0])
    fakes.add(backend="third", cost=0.3)
    assert tune().backend == "third"
    assert old.calls == calls


def test_the_budget_covers_checks_and_is_not_refilled(fakes):
    slow = [fakes.add(fn=lambda *args: time.sleep(0.3) or F.linear(*args)) for _ in range(20)]
    scope = amdtune.tuned(budget=0.25, backends=["fake"])
    with pytest.warns(UserWarning, match="budget of 0.25 s ran out") as caught:  # noqa: PT031
        for rows in (1, 2):
            with scope, amdtune.tuned():
                F.linear(x[:rows], w)
    assert len(caught) == 1
    assert sum(fake.calls for fake in slow) <= 1
    assert None in [row.backend for row in scope.report().rows]
    for fake in slow:
        fake.fn = F.linear
    assert tune(x[:2], w, backends=["fake"]).backend == "fake"


def test_running_out_of_memory_stores_no_verdict_and_leaks_nothing(fakes, results):
    seen = []

    def greedy(x, w, b):
        seen.append(weakref.ref(x))
        raise torch.OutOfMemoryError("HIP out of memory")

    fake, mine = fakes.add(fn=greedy, name="greedy"), x.clone()
    seen.append(weakref.ref(mine))
    gc.disable()
    try:
        row = tune(mine, w, b)
        del mine
        assert not any(ref() is not None for ref in seen)
    finally:
        gc.enable()
    assert "out of memory" in trial_of(row, "greedy").reason
    assert "greedy" not in results.read_text()
    fake.fn = F.linear
    assert tune().candidate == "greedy"


def test_ctrl_c_in_a_trial_leaves_all_in_order(fakes, results):
    fake = fakes.add(fn=raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt), amdtune.tuned():
        F.linear(x, w)
    assert torch.is_grad_enabled()
    assert not list(results.parent.glob("*attempt*"))
    fake.fn = F.linear
    assert tune().backend == "fake"


def test_other_modes_see_no_trial(fakes, intercept):
    fakes.add()
    with FlopCounterMode(display=False) as counter, amdtune.tuned(intercept=intercept):
        F.linear(x, w)
        F.linear(x, w)
    assert counter.get_total_flops() == 2 * 2 * 40 * 64 * 48


def test_the_users_switches_are_respected_and_never_flipped(fakes):
    q = torch.randn(1, 2, 32, 16)
    with sdpa_kernel(SDPBackend.MATH):
        row = tune(q, q, q, op=F.scaled_dot_product_attention)
        assert not torch.backends.cuda.flash_sdp_enabled()
    assert "switched off" in trial_of(row, "flash").reason
    assert trial_of(tune(q, q, q, op=F.scaled_dot_product_attention), "flash").time


@pytest.mark.parametrize(("costs", "timings"), [([0.9], 5), ([0.8, 0.9, 0.9], 17)])
def test_a_final_goes_on_only_while_its_times_vary(fakes, costs, timings):
    fakes.add(cost=itertools.cycle(costs).__next__)
    tune(backends=["fake"])
    assert fakes.timings == 2 * timings


def test_deterministic_mode_sets_varying_results_aside(fakes):
    noise = itertools.cycle([0, 1e-6])
    fakes.add(fn=lambda *args: F.linear(*args) + next(noise))
    assert tune().backend == "fake"
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic" in trial_of(tune(), "fake0").reason
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_goes_to_a_terminal_and_to_the_log(fakes, monkeypatch, caplog, terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr("amdtune.tuning.progress._QUIET_SECONDS", 0)
    fakes.add()
    with caplog.at_level(logging.DEBUG, "amdtune"):
        tune()
    assert ("amdtune: tuning" in stderr.getvalue()) == terminal
    assert "fake/fake0 500.0 us" in caplog.text


def test_register_checks_its_arguments(fakes):
    fakes.add(name="kernel")
    for arguments, message in [
        ({"op": "conv"}, "unknown op"),
        ({"backend": "stock"}, "cannot be called"),
        ({"name": "kernel"}, "already"),
    ]:
        with pytest.raises(ValueError, match=message):
            amdtune.register(**{"op": "linear", "fn": F.linear, "backend": "fake", **arguments})


def test_plug_ins_load_through_their_entry_points(tmp_path):
    (tmp_path / "plugin.py").write_text("import __main__\ndef setup(): __main__.fakes.add(backend='acme')")
    metadata = tmp_path / "plugin-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[amdtune.backends]\nacme = plugin:setup\nbroken = missing_module")
    code = """
        sys.path.append(sys.argv[1])
        with amdtune.tuned(backends=["acme", "broken"]) as scope:
            F.linear(x, w)
        (row,) = scope.report().rows
        print(row.backend, [trial.reason for trial in row.trials if trial.backend == "broken"])
    """
    assert run_python(code, tmp_path).startswith('acme ["its plug-in failed to load: ModuleNotFoundError')


@pytest.mark.parametrize(
    "error",
    [RuntimeError("Failed to find C compiler."), OSError(28, "No space left on device"), ImportError("libx.so")],
)
def test_a_fault_of_the_environment_is_no_verdict_even_in_an_old_file(fakes, results, error):
    fake = fakes.add(fn=raising(error), name="needy")
    assert tune().backend != "fake"
    assert "needy" not in results.read_text()
    ((place, entry),) = results_at(results).entries.items()
    results_at(results).add([line_at(place, entry.call, amdtune.Trial("fake", "needy", reason=explain(error)))])
    fake.fn = F.linear
    assert tune().candidate == "needy"


@pytest.mark.parametrize("clock", ["device_time", "stock_device_time"])
def test_a_bad_clock_in_an_old_file_is_no_verdict(fakes, results, clock):
    fake = fakes.add(name="mistimed")
    trial = replace(trial_of(tune(), "mistimed"), **{clock: 1e-9})
    ((place, entry),) = results_at(results).entries.items()
    results_at(results).add([line_at(place, entry.call, trial)])
    fake.cost = 3
    assert tune().backend == "stock"


def test_what_won_for_a_neighbour_is_tried_first(fakes):
    order = []
    for name, cost in [("loser", 3), ("second", 0.8), ("winner", 0.2)]:
        fakes.add(fn=lambda *args, name=name: order.append(name) or F.linear(*args), name=name, cost=cost)
    tune()
    order.clear()
    tune(x, w[:20], b[:20])
    assert list(dict.fromkeys(order)) == ["winner", "second", "loser"]


@pytest.mark.parametrize("change", [torch.Tensor.neg_, lambda x: x.copy_(x.flip(0)), lambda x: x.copy_(x.flip(1))])
def test_a_change_to_an_input_that_keeps_its_sum_of_bits_is_noticed(fakes, change):
    fakes.add(fn=lambda x, *rest: (F.linear(x, *rest), change(x))[0], name="meddler")
    assert "changed an input" in trial_of(tune(x.double(), w.double()), "meddler").reason


def test_a_candidate_may_be_the_first_to_import_dynamo():
    code = """
        def compiles(*args):
            import torch._dynamo
            return F.linear(*args)

        assert "torch._dynamo" not in sys.modules
        fakes.add(fn=compiles)
        with amdtune.tuned(backends=["fake"]) as scope:
            F.linear(x, w)
        print(scope.report().rows[0].backend)
    """
    assert run_python(code) == "fake"


def test_a_triton_that_cannot_be_imported_stops_no_call(tmp_path):
    (tmp_path / "triton.py").write_text("raise OSError('a library is missing')")
    code = """
        sys.path.insert(0, sys.argv[1])
        fakes.add()
        with amdtune.tuned() as scope:
            F.linear(x, w)
        print(scope.report().rows[0].backend)
    """
    assert run_python(code, tmp_path) == "fake"
