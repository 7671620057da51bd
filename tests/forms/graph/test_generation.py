"""`generate` of transformers is lent a static cache, so that its steps can be replayed."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch

import amdtune
from amdtune.forms.graph import form as graphs
from amdtune.tuning import timing
from tests.compiling import fresh_dynamo  # noqa: F401
from tests.forms.graph.helpers import DEVICE, counting_replays, graphed

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("gpu")
TOKENS = 20


@pytest.fixture
def model():
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=5000
    )
    return transformers.LlamaForCausalLM(config).to(DEVICE).eval()


def generate(model, length=5, tokens=TOKENS, **options):
    prompt = torch.arange(3, 3 + 2 * length, device=DEVICE).view(2, length)
    mask = torch.ones_like(prompt)
    mask[0, 0] = 0
    torch.manual_seed(0)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, **options)


def caches_of(model, run):
    """Weak references to those that it is called with."""
    seen = []

    def note(_, args, kwargs):
        seen.extend(weakref.ref(each) for each in kwargs.values() if isinstance(each, transformers.Cache))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        run()
    return seen


def kind_of_cache(model, **options):
    kinds = []
    with model.register_forward_pre_hook(
        lambda _, __, kwargs: kinds.extend(map(type, kwargs.values())), with_kwargs=True
    ):
        generate(model, **{"tokens": 2, **options})
    return next(kind.__name__ for kind in kinds if issubclass(kind, transformers.Cache))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_later_requests_replay_the_first_ones_graph(model, options):
    expected = [generate(model, length, **options) for length in (5, 9)]
    graphed(model)
    assert torch.equal(generate(model, 5, **options), expected[0])
    with counting_replays() as replays:
        assert torch.equal(generate(model, 9, **options), expected[1])
    assert len(replays) == TOKENS - 1, amdtune.report(model).whole_calls


@pytest.mark.gpu
def test_the_steps_are_compiled_too(model, monkeypatch):
    monkeypatch.setattr(
        timing, "time_whole_call", lambda run: (run(), 1 - 0.9 * (run.func.__self__.name == "compile+graph"))
    )
    expected = generate(model, tokens=32)
    graphed(model, compile=True)
    for _ in range(2):
        with counting_replays() as replays:
            assert torch.equal(generate(model, tokens=32), expected)
    assert (amdtune.report(model).whole_calls[-1].form, len(replays)) == ("compile+graph", 31)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_implementation": "dynamic"},
        {"return_dict_in_generate": True},
        {"num_beams": 2},
        {"max_time": 0, "tokens": 999},
    ],
)
def test_a_request_that_it_does_not_suit_keeps_its_own_cache(model, options):
    assert kind_of_cache(graphed(model)) == "StaticCache"
    assert kind_of_cache(model, **options) == "DynamicCache"


def test_only_a_scope_that_replays_lends_one(model):
    assert kind_of_cache(amdtune.tuned(copy.copy(model), backends=["stock"])) == "DynamicCache"
    amdtune.disable()
    assert kind_of_cache(graphed(model)) == "DynamicCache"


def test_it_is_taken_back_where_a_graph_gains_little(model, monkeypatch):
    monkeypatch.setattr(
        timing, "time_whole_call", lambda run: (run(), 1 - 0.1 * isinstance(run.func.__self__, graphs.Graph))
    )
    cache = caches_of(graphed(model), lambda: generate(model))[0]
    assert (cache(), kind_of_cache(model)) == (None, "DynamicCache")


def test_it_follows_inference_mode_and_goes_when_the_weights_move(model):
    expected = generate(model, tokens=3)
    with torch.inference_mode():
        generate(graphed(model), tokens=3)
    assert torch.equal(generate(model, tokens=3), expected)
    cache = caches_of(model, lambda: generate(model, tokens=3))[0]
    assert cache() is not None
    model.double()
    assert cache() is None


def test_a_model_that_is_dropped_takes_its_cache_along(model):
    generate(twin := graphed(copy.copy(model)))
    cache = caches_of(twin, partial(generate, twin, tokens=3))[0]
    del twin
    gc.collect()
    assert cache() is None
