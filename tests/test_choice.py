"""Choosing, with no tensor, no clock and no file."""

import itertools

import pytest

from amdtune import Tolerance, Trial
from amdtune.cache import Check, Entry
from amdtune.choice import FASTEST, NO_RESULT, UNBEATEN, choose, is_measured
from amdtune.ops import Call
from amdtune.ops.cases import spec
from amdtune.policy import Policy

CALL = Call("linear", "cuda", (spec("float16", 64, 32), spec("float16", 16, 32), None))
STOCK = Trial("stock", "stock", time=1e-3, stock_time=1e-3)


def trial(name, cost, error=0.0, backend="mine", **fields):
    return Trial(backend, name, time=cost * 1e-3, stock_time=1e-3, checks=(Check(error, 1, 0),), **fields)


def stored(*trials):
    return Entry(CALL, spec("float16", 64, 16), {each.identity: each for each in (STOCK, *trials)})


def test_the_fastest_wins():
    choice = choose(CALL, Policy(), stored(trial("slow", 0.8), trial("quick", 0.5)))
    assert (choice.winner.name, choice.reason, choice.replaces_stock) == ("quick", FASTEST, True)
    assert choice.time_saved == pytest.approx(5e-4)


def test_stock_stays_without_a_margin():
    choice = choose(CALL, Policy(), stored(trial("close", 0.97)))
    assert (choice.winner, choice.reason, choice.replaces_stock, choice.wants_tuning) == (STOCK, UNBEATEN, False, False)


@pytest.mark.parametrize("known", [None, Entry(CALL, None, {("mine", "a", ""): Trial("mine", "a", reason="it died")})])
def test_a_call_that_was_never_raced_wants_tuning(known):
    choice = choose(CALL, Policy(), known)
    assert (choice.winner, choice.reason, choice.wants_tuning) == (None, NO_RESULT, True)


@pytest.mark.parametrize(
    ("call", "policy", "reason"),
    [
        (CALL, Policy(ops=frozenset(["gelu"])), "leaves this op out"),
        (Call("gelu", "cuda", (spec("float16", 0, 4), "none")), Policy(), "empty"),
    ],
)
def test_a_call_that_is_left_to_stock_wants_no_tuning(call, policy, reason):
    choice = choose(call, policy, None)
    assert (choice.winner, choice.wants_tuning) == (None, False)
    assert reason in choice.reason


@pytest.mark.parametrize(
    ("policy", "winner"),
    [
        (Policy(), "exact"),
        (Policy(tolerance=(Tolerance(0.1),)), "rough"),
        (Policy(tolerance=(Tolerance(0.1), Tolerance(1e-3))), "exact"),
        (Policy(backends=frozenset(["other"])), "other"),
        (Policy(backends=frozenset()), "stock"),
    ],
)
def test_each_policy_picks_from_the_same_trials(policy, winner):
    trials = stored(trial("rough", 0.1, error=0.05), trial("exact", 0.3), trial("other", 0.5, backend="other"))
    assert choose(CALL, policy, trials).winner.name == winner


def test_those_that_are_set_aside_come_with_their_reasons():
    trials = stored(trial("rough", 0.1, error=0.05), trial("gone", 0.2), trial("last", 0.5))
    choice = choose(CALL, Policy(), trials, absent=[Trial("mine", "gone", reason="it is not installed")])
    assert choice.winner.name == "last"
    assert [each.reason for each in choice.trials[1:3]] == [
        "its error of 0.05 is out of tolerance",
        "it is not installed",
    ]


def test_near_ties_go_by_name_in_any_order():
    for order in itertools.permutations([trial("b", 0.5), trial("a", 0.505), trial("c", 0.499)]):
        assert choose(CALL, Policy(), stored(*order)).winner.name == "a"


@pytest.mark.parametrize(("device_time", "wins"), [(5.4e-6, True), (5.9e-6, False)])
def test_in_a_graph_a_winner_needs_only_the_margin_in_device_time(device_time, wins):
    times = {"time": 20e-6, "host_time": 20e-6, "stock_time": 12e-6, "stock_device_time": 6e-6}
    trials = stored(Trial("fake", "a", device_time=device_time, checks=(Check(0, 1, 0),), **times))
    assert not choose(CALL, Policy(), trials).replaces_stock
    assert choose(CALL, Policy(graph=True), trials).replaces_stock == wins


def test_a_candidate_that_was_too_wrong_to_time_is_timed_for_a_policy_that_admits_it():
    untimed = Trial("mine", "wild", checks=(Check(0.5, 1, 0),))
    assert is_measured(CALL, Policy(), stored(untimed), untimed.identity)
    assert not is_measured(CALL, Policy(tolerance=(Tolerance(1),)), stored(untimed), untimed.identity)
    assert not is_measured(CALL, Policy(), stored(untimed), ("mine", "wild", "2"))
