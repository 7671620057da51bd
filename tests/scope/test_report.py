"""What reports say."""

import math
import re
import time

import pytest
import torch
import torch.nn.functional as F

import amdtune
from amdtune.cache import Trial
from amdtune.choice import FASTEST, Choice
from amdtune.forms import overhead
from amdtune.intercept.tally import Tally
from amdtune.ops import OPS, Call, describe
from amdtune.scope.report import WholeCall, report_of
from tests.fakes import only_row

x, w = torch.randn(4, 8), torch.randn(6, 8)


def test_reports_cover_entries_nested_scopes_and_the_process(fakes):
    fakes.add()
    scope, odd = amdtune.tuned(), torch.randn(3, 1, 7)
    for _ in range(2):
        with scope, amdtune.tuned(ops=["linear", "gelu"]) as inner:
            F.linear(x, w)
            F.gelu(odd)
            F.silu(odd)
    snapshot = scope.report()
    with scope:
        F.linear(x, w)
    assert [(row.op, row.calls, row.backend) for row in snapshot.rows] == [("linear", 2, "fake"), ("gelu", 2, "stock")]
    assert [row.calls for row in inner.report().rows] == [1, 1]
    assert snapshot.time_saved == pytest.approx(1e-3)
    assert re.search(r"linear +4x8 6x8 +float32 +2 +fake/fake0 +500.0 +2.00 +1.00", str(snapshot))
    assert sum(row.calls for row in amdtune.report().rows) + amdtune.report().unlisted_calls >= 5


def test_the_report_names_a_net_loss_and_its_remedy():
    with amdtune.tuned() as scope:
        for _ in range(50):
            F.silu(x + 1)
    report = scope.report()
    assert report.net_time_saved == -report.time_intercepting < 0
    assert re.search("net loss.*@amdtune.tuned", str(report))


@pytest.mark.parametrize(
    ("kernel_ms", "stock_ms", "says"),
    [(2, 3, "is host-bound"), (5, 6, "may be a net loss"), (5, 50, "hidden behind"), (9, 10, "hidden behind")],
)
def test_the_report_tells_how_sure_it_is_of_the_slower_side(monkeypatch, kernel_ms, stock_ms, says):
    """A stay of 10 ms, of which 1 went to intercepting."""
    monkeypatch.setattr(overhead, "time_intercepting", lambda *_: 1e-3)
    call, seconds = Call("linear", "cuda", describe(OPS["linear"], (x, w, None)).args), kernel_ms / 1e3
    tally = Tally()
    winner = Trial("fake", "a", time=seconds, device_time=seconds, stock_time=stock_ms / 1e3)
    tally.add_choices([(Choice(call, FASTEST, winner), 1)])
    tally.add_time(function_calls=1, dispatch_calls=0, seconds=10e-3, warm=False)
    assert re.findall("is host-bound|may be a net loss|hidden behind", str(report_of(tally))) == [says]


def test_the_report_says_why_a_call_is_untuned():
    with amdtune.tuned() as scope:
        F.linear(x, w.clone().requires_grad_())
    assert only_row(scope).backend is None
    assert "needs a gradient" in str(scope.report())
    assert "saw no call" in str(amdtune.tuned().report())


def test_the_report_gives_the_wait_and_the_runs_that_repay_it(fakes):
    delays = [1.2]
    fakes.add(fn=lambda *args: time.sleep(delays.pop() if delays else 0) or F.linear(*args))
    scope = amdtune.tuned(backends=["fake"])
    for _ in range(4):
        with scope:
            F.linear(x, w)
    report = scope.report()
    assert amdtune.report().time_tuning >= report.time_tuning >= 1.2
    runs = math.ceil(report.time_tuning / (report.net_time_saved / 4))
    assert f"Calls waited {report.time_tuning:.2f} s for tuning. About {runs} runs repay that." in str(report)
    with amdtune.tuned(backends=["fake"]) as scope:
        F.linear(x, w)
    assert scope.report().time_tuning == 0


def test_the_report_names_the_costly_calls_that_it_passed_on(fakes):
    """However many cheap ones fill the table."""
    large, heads = torch.randn(256, 256), torch.randn(1, 2, 64, 16)
    with amdtune.tuned() as scope:
        for rows in range(1, 50):
            F.gelu(x.new_ones(rows))
        for _ in range(2):
            torch.mm(large, large, out=torch.empty(256, 256))
        F.linear(large, large.clone().requires_grad_())
        F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        x.long() @ w.long().t()
    report = scope.report()
    assert [(each.op, each.calls) for each in report.passed_on][:2] == [("matmul", 2), ("linear", 1)]
    lines = str(report).partition("not raced")[2].splitlines()[1:4]
    assert lines[0].endswith("in 2 of matmul, such as float32 256x256 256x256: it writes into `out`")
    assert ("needs a gradient" in lines[1], "dropout" in lines[2], "int64" in "".join(lines)) == (True, True, False)


def test_a_call_that_every_candidate_declined_counts_as_passed_on(fakes):
    fakes.add(supports=lambda *_: "it wants more rows")
    fakes.add("gelu", cost=2)
    with amdtune.tuned(backends=["fake"]) as scope:
        F.gelu(F.linear(x, w))
    reasons = [(each.op, each.reason) for each in scope.report().passed_on]
    assert reasons == [("linear", "no candidate has run it (fake: it wants more rows)")]


def test_a_slow_cards_whole_calls_are_in_seconds():
    call = WholeCall("f", "1", "graph", {"stock": 2.5, "intercept": 0.9997, "graph": 0.4321}, ())
    assert str(call) == "f(1): runs as graph; stock 2.50 s, intercept 1.00 s, graph 432 ms"
