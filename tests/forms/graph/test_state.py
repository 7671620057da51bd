"""A program gives the same results with and without a graph, whatever is done to its Python state between calls."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune import _private
from tests.forms.graph.helpers import DEVICE, SETTLE, counting_replays, graphed, randn, settle, verdict

pytestmark = pytest.mark.usefixtures("gpu")


def module_from(source):
    module = types.ModuleType("settings")
    exec(source, vars(module))
    return module


# Each setting is a pair: how the call reads a number, and how the program sets it.
SETTINGS = {}


def setting(make):
    SETTINGS[make.__name__] = make


def attribute_of(holder):
    holder.value = 1.0
    return lambda: holder.value, functools.partial(setattr, holder, "value")


def item_of(holder, key):
    holder[key] = 1.0
    return lambda: holder[key], functools.partial(holder.__setitem__, key)


class Plain:
    pass


class Slotted:
    __slots__ = ("value",)


SETTINGS |= {
    "attribute": lambda: attribute_of(Plain()),
    "slot": lambda: attribute_of(Slotted()),
    "namespace": lambda: attribute_of(types.SimpleNamespace()),
    "class_attribute": lambda: attribute_of(type("Config", (), {})),
    "function_attribute": lambda: attribute_of(lambda: None),
    "tensor_attribute": lambda: attribute_of(torch.ones(1)),
    "thread_local": lambda: attribute_of(threading.local()),
    "module_attribute": lambda: attribute_of(module_from("")),
    "dict_item": lambda: item_of({}, "scale"),
    "item_under_an_object": lambda: item_of({}, Plain()),
    "user_dict": lambda: item_of(collections.UserDict(), "scale"),
    "list_item": lambda: item_of([0] * 5000, 4999),
    "deque_item": lambda: item_of(collections.deque([0]), 0),
    "numpy_element": lambda: item_of(np.zeros((2, 3)).T, (1, 1)),
}


@setting
def closure_variable():
    value = 1.0

    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


@setting
def global_of_another_module():
    module = module_from("SCALE = 1.0\ndef read(): return SCALE")
    return module.read, functools.partial(setattr, module, "SCALE")


@setting
def dict_among_a_scripts_variables():
    script = module_from("__name__ = '__main__'\nOPTIONS = {'scale': 1.0}\ndef read(): return OPTIONS['scale']")
    return script.read, lambda new: setattr(script, "OPTIONS", {"scale": new})


@setting
def buffers_of_a_module_that_had_none():
    module = nn.Module()

    def write(new):
        module._buffers.clear()
        module._buffers.update({"scale": torch.full((), new, device=DEVICE)})

    return lambda: getattr(module, "scale", 1.0), write


@setting
def global_by_a_computed_name():
    module = module_from("SCALE_0 = 1.0\ndef read(i=0): return globals()[f'SCALE_{i}']")
    return module.read, functools.partial(setattr, module, "SCALE_0")


@setting
def module_imported_in_the_call():
    module = sys.modules.setdefault("graph_test_settings", module_from(""))
    module.value = 1.0

    def read():
        from graph_test_settings import value

        return value

    return read, functools.partial(setattr, module, "value")


@setting
def far_away():
    top = last = Plain()
    for _ in range(20):
        last.next = [{"next": Plain()}]
        last = last.next[0]["next"]
    last.value = 1.0

    def read():
        link = top
        while not hasattr(link, "value"):
            link = link.next[0]["next"]
        return link.value

    return read, functools.partial(setattr, last, "value")


@setting
def computed_name():
    holders, index = [Plain()], 3
    holders[0].scale_3 = 1.0
    return lambda: getattr(holders[0], f"scale_{index}"), functools.partial(setattr, holders[0], "scale_3")


@setting
def name_in_a_variable():
    holder, names = Plain(), ["gain"]
    holder.gain = 1.0
    return lambda: sum(getattr(holder, name) for name in names), functools.partial(setattr, holder, "gain")


@setting
def attribute_that_was_absent():
    holder = Plain()
    return lambda: getattr(holder, "boost", 1.0), functools.partial(setattr, holder, "boost")


@setting
def dict_that_was_empty():
    options = {}
    return lambda: options.get("scale", 1.0), lambda new: options.update({"scale": new})


@setting
def dict_replaced_in_a_list():
    stages = [{"scale": 1.0}]

    def write(new):
        stages[0] = None
        stages[0] = {"scale": new}

    return lambda: stages[0]["scale"], write


@setting
def all_attributes_replaced():
    holder = Plain()
    holder.value = 1.0
    return lambda: holder.value, lambda new: setattr(holder, "__dict__", {"value": new})


@setting
def set_member():
    members = {1.0}
    return lambda: max(members), lambda new: members.clear() or members.add(new)


@setting
def order_of_an_ordered_dict():
    order = collections.OrderedDict.fromkeys(VALUES)
    return lambda: next(iter(order)), lambda new: order.move_to_end(new, last=False)


@setting
def one_of_two_names_for_a_dict():
    holder = Plain()
    holder.first = holder.second = {"scale": 1.0}

    def write(new):
        holder.first = dict(holder.first)
        holder.second["scale"] = new

    return lambda: holder.first["scale"] * 0 + holder.second["scale"], write


@setting
def enum_member():
    holder, level = Plain(), enum.Enum("Level", {f"at_{place}": value for place, value in enumerate(VALUES)})
    holder.level = level(1.0)
    return lambda: holder.level.value, lambda new: setattr(holder, "level", level(new))


@setting
def dataclass_as_a_dict():
    config = dataclasses.make_dataclass("Config", ["strength"])(1.0)
    return lambda: sum(dataclasses.asdict(config).values()), functools.partial(setattr, config, "strength")


@setting
def patched_method():
    kind = type("Scaler", (), {"scale": lambda _: 1.0})
    holder = type("Derived", (kind,), {})()
    return lambda: holder.scale(), lambda new: setattr(kind, "scale", lambda _: new)


@setting
def swapped_class():
    holder = type("Scaler", (), {"scale": 1.0})()
    return lambda: holder.scale, lambda new: setattr(holder, "__class__", type("Scaler", (), {"scale": new}))


@setting
def behind_a_property():
    inner = Plain()
    inner.hidden = 1.0
    holder = type("Holder", (), {"value": property(lambda _: inner.hidden)})()
    return lambda: holder.value, functools.partial(setattr, inner, "hidden")


@setting
def decorated_method():
    holder = type("Holder", (), {"read": lambda self: self.value})()
    holder.value = 1.0
    return amdtune.tuned(holder.read), functools.partial(setattr, holder, "value")


@setting
def reloaded_code():
    def read():
        return 1.0

    return read, lambda new: setattr(read, "__code__", eval(f"lambda: {new}").__code__)


@setting
def default_argument():
    def read(value=1.0):
        return value

    return read, lambda new: setattr(read, "__defaults__", (new,))


@setting
def keyword_of_a_partial():
    read = functools.partial(lambda value: value, value=1.0)
    return read, lambda new: read.keywords.update(value=new)


@setting
def context_variable():
    variable = contextvars.ContextVar("scale", default=1.0)
    return lambda: variable.get(), variable.set


@setting
def weakly_held():
    holder = Plain()
    holder.value, reference = 1.0, weakref.ref(holder)
    return lambda: reference().value, functools.partial(setattr, holder, "value")


@setting
def memoised_object():
    settings = functools.lru_cache(lambda: types.SimpleNamespace(value=1.0))
    return lambda: settings().value, lambda new: setattr(settings(), "value", new)


@setting
def environment_variable():
    os.environ["GRAPH_TEST_SCALE"] = "1.0"
    return lambda: float(os.getenv("GRAPH_TEST_SCALE")), lambda new: os.environ.update(GRAPH_TEST_SCALE=str(new))


@setting
def gradient():
    weight = nn.Parameter(torch.ones((), device=DEVICE))
    weight.grad, old = torch.ones((), device=DEVICE), []

    def write(new):
        old.append(weight.grad)
        weight.grad = torch.full((), new, device=DEVICE)

    return lambda: weight.grad, write


@setting
def version_of_a_tensor():
    weight, cached = torch.ones((), device=DEVICE), {}

    def read():
        if cached.get("version") != weight._version:
            cached.update(version=weight._version, copy=weight.clone())
        return cached["copy"]

    return read, weight.fill_


VALUES = [1.0, 2.0, -3.0, 0.5, 7.0]


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("GRAPH_TEST_SCALE", "")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_is_noticed_and_the_graph_comes_back(name):
    read, write = SETTINGS[name]()
    function, x = graphed(lambda x: x * read()), randn(4)
    settle(function, x)
    for value in VALUES[1:3]:
        write(value)
        with counting_replays() as replays:
            for _ in range(4):
                assert torch.equal(function(x), x * value)
        assert replays, verdict(function)


@pytest.mark.parametrize(
    "name",
    ["dict_replaced_in_a_list", "dict_among_a_scripts_variables", "all_attributes_replaced", "swapped_class", "slot"],
)
def test_what_changes_no_dict_is_noticed_while_the_dicts_are_skipped(name, monkeypatch):
    """Before Python 3.12, none ever is."""
    monkeypatch.setattr(_private, "count_dict_changes", lambda: 0)
    read, write = SETTINGS[name]()
    function, x = graphed(lambda x: x * read()), randn(4)
    settle(function, x)
    assert verdict(function).form == "graph"
    write(3.0)
    assert torch.equal(function(x), x * 3)


@dataclasses.dataclass
class Options:
    inner: object


ARGUMENTS = {
    "dataclass": (lambda: Options(Options([1.0])), lambda given: given.inner.inner),
    "numpy": (lambda: np.ones(1), lambda given: given),
    "subclass of dict": (lambda: type("Batch", (dict,), {})(scales=[1.0]), lambda given: given["scales"]),
    "object in a dict": (lambda: {"options": types.SimpleNamespace(a=[1.0])}, lambda given: given["options"].a),
    "deep list": (lambda: [[[[[[[[[[[1.0]]]]]]]]]]], lambda given: given[0][0][0][0][0][0][0][0][0][0]),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_a_number_inside_an_argument(kind):
    make, numbers_of = ARGUMENTS[kind]
    function, given, x = graphed(lambda x, given: x * float(numbers_of(given)[0])), make(), randn(4)
    settle(function, x, given)
    assert verdict(function).form == "graph"
    numbers_of(given)[0] = 3.0
    assert torch.equal(function(x, given), x * 3)


def test_zero_is_not_minus_zero():
    function, x = graphed(lambda x, zero: 1 / (x * zero)), torch.ones(1, device=DEVICE)
    assert settle(function, x, 0.0).item() == -function(x, -0.0).item()


def test_a_patched_function_of_torch_and_a_switch(monkeypatch):
    function, x = graphed(lambda x: F.silu(x) * (1 + torch.backends.cudnn.enabled)), randn(4)
    settle(function, x)
    assert verdict(function).form == "graph"
    monkeypatch.setattr(F, "silu", torch.neg)
    assert torch.equal(function(x), settle(function, x))
    with torch.backends.cudnn.flags(enabled=False):
        assert torch.equal(function(x), -x)


def test_a_custom_operator_that_reads_a_setting():
    options = {"scale": 1.0}

    def scale(x):
        return x * options["scale"]

    with torch.library._scoped_library("graph_state_tests", "FRAGMENT") as library:
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", scale, "CompositeImplicitAutograd")
        function, x = graphed(lambda x: torch.ops.graph_state_tests.scale(x)), randn(4)
        settle(function, x)
        assert verdict(function).form == "graph"
        options["scale"] = 3.0
        assert torch.equal(function(x), x * 3)


def test_what_the_call_does_not_read_may_change():
    server, x = Plain(), randn(4)
    server.scale, server.waiting, server.requests = 2.0, iter(range(99)), 0
    function = graphed(lambda x: x * server.scale)
    settle(function, x)
    with counting_replays() as replays:
        for _ in range(10):
            server.requests = next(server.waiting)
            function(x)
    assert len(replays) == 10


def test_a_call_may_change_state_and_change_it_back():
    holder = Plain()
    holder.scale, holder.scratch = 1.0, [None]

    def step(x):
        holder.scale, holder.scratch = holder.scale * 2, [x]
        result = holder.scratch[0] * holder.scale
        holder.scale, holder.scratch = holder.scale / 2, [None]
        return result

    function, x = graphed(step), randn(4)
    assert torch.equal(settle(function, x), x * 2)
    assert verdict(function).form == "graph"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history, self.ticks, self.totals = 0, [], itertools.count(), Plain()
        self.steps = (step for step in range(99))
        self.generator, self.twister = np.random.default_rng(0), random.Random(0)

    def count(self):
        self.calls += 1
        return self.calls

    def forward(self, x, number):
        return x * number(self)


def count_by_name(holder, index=0):
    setattr(holder, f"n{index}", getattr(holder, f"n{index}", 0) + 1)
    return getattr(holder, f"n{index}")


def seeded(_):
    torch.manual_seed(3)
    return torch.rand((), device=DEVICE)


CHANGEABLE = {
    "step counter": (lambda self: self.count(), "changes Counting.calls"),
    "length of a log": (lambda self: self.history.append(0) or len(self.history), "changes Counting.history"),
    "computed name": (lambda self: count_by_name(self.totals), "it changes"),
    "iterator": (lambda self: next(self.ticks), "Counting.ticks, which is an iterator"),
    "generator": (lambda self: next(self.steps), "Counting.steps, which is an iterator"),
    "random": (lambda _: random.random(), "random numbers in Python"),
    "gauss": (lambda self: self.twister.gauss(0, 1), "random numbers in Python"),
    "numpy's random": (lambda _: np.random.rand(), "changes a random generator"),
    "numpy generator": (lambda self: self.generator.random(), "changes a random generator"),
    "seed": (seeded, "no graph: it"),
    "clock": (lambda _: time.time() > 0, "it calls time.time"),
}


@pytest.mark.parametrize("kind", CHANGEABLE)
def test_python_that_differs_from_call_to_call_runs_eagerly_and_once(kind):
    number, reason = CHANGEABLE[kind]
    x, runs = randn(4), []
    for model in (Counting(), graphed(Counting())):
        random.seed(0)
        np.random.seed(0)
        runs.append(
            [(model(x, number).tolist(), model.calls, torch.rand(1).item() * (kind == "seed")) for _ in range(20)]
        )
    assert runs[0] == runs[1]
    assert reason in str(verdict(model))


@pytest.mark.parametrize("stores", ["tensor", "number", "print"])
@pytest.mark.parametrize("late", [False, True])
def test_a_hook_that_keeps_features_goes_on_firing(stores, late, capsys):
    model, kept = graphed(nn.Sequential(nn.Linear(4, 4), nn.ReLU()).to(DEVICE)), []
    if late:
        settle(model, randn(2, 4))
    hooks = {
        "tensor": lambda _, __, out: kept.append(out),
        "number": lambda *_: kept.append(1),
        "print": lambda *_: print("fired"),
    }
    model[0].register_forward_hook(hooks[stores])
    inputs = [randn(2, 4) for _ in range(SETTLE)]
    for x in inputs:
        model(x)
    assert len(kept) + capsys.readouterr().out.count("fired") == SETTLE
    for x, features in zip(inputs, kept if stores == "tensor" else (), strict=False):
        torch.testing.assert_close(features, F.linear(x, model[0].weight, model[0].bias))
    assert "no graph: it" in str(verdict(model))


def test_logging_does_not_cost_the_graph(caplog):
    logger = logging.getLogger("a program")
    function = graphed(lambda x: logger.warning("called") or x * 2)
    settle(function, randn(4))
    assert verdict(function).form == "graph"
    assert "called" in caplog.text


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("convert", "reason"),
    [(torch.jit.script, "TorchScript"), (functools.partial(torch.compile, backend="eager"), "compiled code")],
)
def test_code_that_hides_what_it_reads_runs_eagerly(convert, reason):
    model, x = convert(nn.Linear(4, 4).to(DEVICE)), randn(2, 4)
    function = graphed(lambda x: model(x))
    torch.testing.assert_close(settle(function, x), model(x))
    assert reason in str(verdict(function))


def test_a_profiler_is_left_alone():
    function, x = graphed(lambda x: x * 2), randn(4)

    def profile(*_):
        pass

    sys.setprofile(profile)
    try:
        assert torch.equal(settle(function, x), x * 2)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)


class Program(nn.Module):
    """A model that reads some of the settings, and the things that can be done to it."""

    def __init__(self, names):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1), nn.Dropout(0.5), nn.Linear(4, 4)).eval()
        self.register_buffer("total", torch.zeros(4))
        self.readers, writers = zip(*(SETTINGS[name]() for name in names), strict=True)
        self.change = functools.partial(change_something, self, writers, [])

    def forward(self, x):
        self.total.add_(x[0])
        return self.layers(x) * sum(read() for read in self.readers) + self.total


def change_something(program, writers, handles, choices):
    layer, value = choices.choice([program.layers[0], program.layers[3]]), choices.choice(VALUES)

    def scale_output(module, _, out):
        return out * value if module is layer else None

    changes = [
        lambda: setattr(layer.weight, "data", layer.weight.data.t()),
        lambda: setattr(layer.weight, "data", layer.weight.data * value),
        lambda: setattr(layer, "bias", choices.choice([None, nn.Parameter(randn(4))])),
        lambda: layer.weight.add_(value),
        lambda: setattr(program.layers[1], "negative_slope", value),
        lambda: program.layers[2].train(value > 1),
        lambda: setattr(program, "total", program.total * value),
        lambda: handles.append(layer.register_forward_hook(scale_output)),
        lambda: handles.append(nn.modules.module.register_module_forward_hook(scale_output)),
        lambda: handles and handles.pop().remove(),
        *[functools.partial(write, value) for write in writers],
    ]
    choices.choice(changes)()


@pytest.mark.parametrize("seed", range(8))
def test_any_changes_between_calls_leave_the_results_as_stocks(seed, monkeypatch):
    def run(decorate):
        monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", collections.OrderedDict())
        choices, results = random.Random(seed), []
        torch.manual_seed(seed)
        program = decorate(Program(choices.sample(sorted(SETTINGS), 5)).to(DEVICE))
        for _ in range(10):
            x = randn(3, 4)
            for _ in range(choices.choice([1, 2, 4, 12, 12])):
                results.append(program(x if choices.random() < 0.5 else randn(3, 4)))
            program.change(choices)
        return results

    expected = run(lambda program: program)
    with counting_replays() as replays:
        torch.testing.assert_close(run(graphed), expected)
    assert replays


def test_what_the_garbage_collector_runs_is_not_taken_for_the_calls_doing():
    function, x, thresholds = graphed(lambda x: [[x * n] for n in range(50)][-1][0]), randn(4), gc.get_threshold()

    def profiler(*_):
        time.perf_counter()

    gc.callbacks.append(profiler)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with counting_replays() as replays:
            torch.testing.assert_close([function(x) for _ in range(20)], [x * 49] * 20)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(profiler)
    assert (len(replays) > 10, gc.isenabled()) == (True, True), amdtune.report(function).whole_calls
