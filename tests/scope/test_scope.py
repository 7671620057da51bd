"""Policies, nesting and the off switch."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import amdtune
from amdtune import _private
from amdtune.intercept.stay import CURRENT
from tests.fakes import only_row, run_python

x, w = torch.randn(4, 8), torch.randn(6, 8)


def served_by(fake):
    """Whether the fake serves a call made now."""
    F.linear(x, w)
    before = fake.calls
    F.linear(x, w)
    return fake.calls == before + 1


def modes():
    return [type(mode).__name__ for mode in (*_private.function_modes(), *_private.dispatch_modes())]


def test_a_winner_serves_calls_inside_the_scope_only(fakes, intercept):
    fake = fakes.add()
    with amdtune.tuned(intercept=intercept) as scope:
        assert served_by(fake)
    assert not served_by(fake)
    row = only_row(scope)
    assert (row.op, row.shapes, row.calls, row.backend, row.speedup) == ("linear", ((4, 8), (6, 8)), 2, "fake", 2)


def test_a_repeated_call_takes_its_route(fakes, intercept):
    fakes.add()
    for expected_sights in (1, 0):
        with amdtune.tuned(intercept=intercept):
            for _ in range(3):
                F.linear(x.clone(), w)
            assert CURRENT.get().first_calls == expected_sights


def test_importing_patches_nothing_and_loads_no_backend():
    code = """
        import sys, torch
        before = dict(vars(torch)), dict(vars(torch.nn.functional)), dict(vars(torch.Tensor))
        import amdtune
        after = vars(torch), vars(torch.nn.functional), vars(torch.Tensor)
        assert all(new[name] is value for old, new in zip(before, after) for name, value in old.items())
        assert not torch._C._len_torch_function_stack() and not torch.cuda.is_initialized()
        heavy = ("triton", "torch._dynamo", "aiter", "amdtune.backends.torch", "amdtune.backends.triton")
        print([name for name in heavy if name in sys.modules])
    """
    assert run_python(code, prelude="") == "[]"


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"backends": ["tritn"]}, ValueError, "unknown backend 'tritn'. Did you mean 'triton'.*stock, torch"),
        ({"ops": ["conv"]}, ValueError, "unknown op 'conv'.*conv2d"),
        ({"ops": 3}, TypeError, "list of names"),
        ({"tolerance": -1e-3}, ValueError, "rtol is -0.001: use a positive number"),
        ({"tolerance": math.nan}, ValueError, "rtol is nan"),
        ({"tolerance": "tight"}, TypeError, "must be a number"),
        ({"persist": "."}, ValueError, "is the folder .*name a file"),
        ({"persist": "new/"}, ValueError, "is the folder"),
        ({"persist": 3}, TypeError, "path of a file"),
        ({"on_miss": "skip"}, ValueError, "tune, stock, record, error"),
        ({"budget": -1}, ValueError, "0 or more"),
        ({"intercept": "both"}, ValueError, "function, dispatch"),
        ({"enabled": "no"}, TypeError, "True or False"),
        ({"backend": ["torch"]}, TypeError, "Did you mean 'backends'"),
    ],
)
def test_a_bad_policy_is_an_error_where_the_scope_is_made(settings, error, message):
    with pytest.raises(error, match=message):
        amdtune.tuned(**settings)


def test_a_folder_in_the_environment_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("AMDTUNE_PERSIST", str(tmp_path))
    with pytest.raises(ValueError, match=f"AMDTUNE_PERSIST is the folder {re.escape(str(tmp_path))}"):
        amdtune.tuned()


@pytest.mark.parametrize(
    ("outer", "inner", "serves"),
    [
        ({}, {"backends": ["fake"]}, True),
        ({"backends": "fake"}, {}, True),
        ({"backends": ["torch"]}, {"backends": ["fake"]}, False),
        ({"backends": ["stock"]}, {"backends": ["fake"]}, False),
        ({"ops": ["gelu"]}, {"ops": ["linear"]}, False),
        ({"tolerance": 1e-4}, {"tolerance": 1e-1}, False),
        ({"tolerance": 1e-1}, {"tolerance": 1e-4}, False),
        ({}, {"tolerance": 1e-1}, True),
        ({"tolerance": 0}, {"tolerance": 1e-1}, False),
        ({"enabled": False}, {}, False),
        ({"enabled": False}, {"enabled": True}, True),
        ({"on_miss": "stock"}, {}, False),
        ({"on_miss": "stock"}, {"on_miss": "tune"}, True),
        ({"intercept": "dispatch"}, {"intercept": "function"}, True),
    ],
)
def test_a_scope_inherits_and_cannot_widen(fakes, outer, inner, serves):
    inexact = "tolerance" in {**outer, **inner}
    fake = fakes.add(fn=lambda *args: F.linear(*args) * (1.01 if inexact else 1))
    with amdtune.tuned(**outer), amdtune.tuned(**inner):
        assert served_by(fake) == serves


def test_a_loose_scopes_winner_never_serves_a_strict_one(fakes):
    rough, exact = fakes.add(fn=lambda *args: F.linear(*args) * 1.01, cost=0.1), fakes.add(backend="other")
    with amdtune.tuned(tolerance=0.05):
        assert served_by(rough)
    timings = fakes.timings
    for policy, winner in [
        ({}, exact),
        ({"tolerance": amdtune.Tolerance(atol=1)}, rough),
        ({"backends": ["other"]}, exact),
    ]:
        with amdtune.tuned(**policy):
            assert served_by(winner)
    assert fakes.timings == timings


def test_only_the_innermost_kind_of_mode_is_on_the_stack():
    with amdtune.tuned() as outer:
        with amdtune.tuned(), outer:
            assert modes() == ["FunctionMode"]
            F.gelu(x)
        with amdtune.tuned(intercept="dispatch"):
            assert modes() == ["DispatchMode"]
            F.gelu(x)
        for passive in ({"backends": ["stock"]}, {"tolerance": 0}, {"enabled": False}):
            with amdtune.tuned(**passive):
                assert modes() == []
                F.gelu(x)
        assert modes() == ["FunctionMode"]
        assert only_row(outer).calls == 2
    assert only_row(outer).calls == 2


def test_a_scope_leaves_other_modes_in_their_order():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is F.linear else result

    scope, other = amdtune.tuned(), Doubling()
    with torch.device("cpu"):
        other.__enter__()
        scope.__enter__()
        doubled = F.linear(x, w)
        other.__exit__(None, None, None)
        assert modes() == ["FunctionMode", "DeviceContext"]
    scope.__exit__(None, None, None)
    torch.testing.assert_close(doubled, 2 * F.linear(x, w))


def test_an_exception_leaves_the_scope():
    with pytest.raises(KeyError), amdtune.tuned(), amdtune.tuned(intercept="dispatch"):
        raise KeyError
    assert modes() == []


def test_the_off_switch_beats_every_scope(fakes, monkeypatch):
    fake = fakes.add()
    with amdtune.tuned(enabled=True):
        assert served_by(fake)
        amdtune.disable()
        assert not served_by(fake)
        assert modes() == []
        amdtune.enable()
        assert served_by(fake)
    monkeypatch.setenv("AMDTUNE_DISABLE", "1")
    with amdtune.tuned(enabled=True):
        assert not served_by(fake)


@pytest.mark.parametrize("on_miss", ["stock", "record"])
def test_only_tune_times_anything(fakes, on_miss):
    fake = fakes.add()
    with amdtune.tuned(on_miss=on_miss) as scope:
        assert torch.equal(F.linear(x, w), x @ w.t())
    assert (fake.calls, fakes.timings, only_row(scope).backend) == (0, 0, None)
    with amdtune.tuned(on_miss=on_miss):
        with amdtune.tuned(on_miss="tune"):
            F.linear(x, w)
        assert served_by(fake)


def test_on_miss_error_names_the_call_and_lets_stock_reject_first(fakes, results):
    with amdtune.tuned(on_miss="error"):
        with pytest.raises(amdtune.UntunedError, match=rf"linear\(float32\[4,8\].* in {re.escape(str(results))}"):
            F.linear(x, w)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x, w[:, :5])


def test_a_relative_path_follows_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "one file").touch()
    for name in "ab":
        (folder := tmp_path.resolve() / name).mkdir()
        (folder / "tuned.jsonl").hardlink_to(tmp_path / "one file")
        monkeypatch.chdir(folder)
        assert amdtune.tuned(persist="tuned.jsonl").policy.persist == folder / "tuned.jsonl"
