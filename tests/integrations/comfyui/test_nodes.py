"""The nodes, on stand-ins that have the shape of ComfyUI's classes. `real/` tests them in ComfyUI itself."""

import copy
import gc
import json
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import amdtune
from amdtune.integrations.comfyui import calls, models
from amdtune.integrations.comfyui.attention import with_our_attention
from amdtune.integrations.comfyui.nodes import DURING, NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
from amdtune.integrations.comfyui.server import SETTING, Switch
from amdtune.scope.decorate import scope_of
from amdtune.tuning import later
from amdtune.tuning.idle import PROGRAM
from tests.fakes import calls_in

x = torch.randn(40, 8)


class Cancelled(BaseException):
    pass


class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 6)

    def decode(self, x):
        return self(x)

    encode_token_weights = decode


class Patcher:
    def __init__(self):
        self.model, self.wrappers = Net(), {}

    def clone(self):
        clone = copy.copy(self)
        clone.wrappers = {kind: dict(keyed) for kind, keyed in self.wrappers.items()}
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        keyed = self.wrappers.setdefault(kind, {})
        keyed[key] = [*keyed.get(key, []), wrapper]

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.get(kind, {}).pop(key, None)

    def __call__(self, x):
        def executor(x, *_):
            return self.model(x)

        executor.class_obj, options = self.model, {"wrappers": self.clone().wrappers}
        sys.modules["comfy.sampler_helpers"].prepare_model_patcher(self, {}, {"transformer_options": options})
        (wrapper,) = options["wrappers"].get("apply_model", {}).get("amdtune", [None])
        return wrapper(executor, x, 1.0, transformer_options=options) if wrapper else executor(x)


@pytest.fixture
def comfy(monkeypatch, fakes):
    """Its classes are made anew, as the switch patches them."""

    class VAE:
        def __init__(self):
            self.first_stage_model = Net()

        def decode(self, x):
            return self.first_stage_model.decode(x)

        __call__ = lambda self, x: self.decode(x)  # noqa: E731
        encode = decode_tiled = encode_tiled = decode

    class CLIP:
        def __init__(self):
            self.cond_stage_model = Net()

        def clone(self):
            clone = CLIP()
            clone.cond_stage_model = self.cond_stage_model
            return clone

        def encode_from_tokens(self, x):
            return self.cond_stage_model.encode_token_weights(x)

        def encode_from_tokens_scheduled(self, x):
            return self.encode_from_tokens(x)

        __call__ = lambda self, x: self.encode_from_tokens_scheduled(x)  # noqa: E731

    class ImageModelDescriptor:
        def __init__(self):
            self.model = Net()

        def __call__(self, x):
            return self.model(x)

    def throw():
        if comfy.is_cancelled:
            comfy.is_cancelled = False
            raise Cancelled

    comfy = types.SimpleNamespace(VAE=VAE, CLIP=CLIP, ImageModelDescriptor=ImageModelDescriptor, is_cancelled=False)
    comfy.processing_interrupted, comfy.throw_exception_if_processing_interrupted = lambda: comfy.is_cancelled, throw
    comfy.prepare_model_patcher, comfy.get_attn_precision = lambda *_: None, lambda precision, _: precision
    comfy.optimized_attention = attention_sub_quad
    comfy.loaders = {"Model": Patcher, "VAE": VAE, "CLIP": CLIP, "UpscaleModel": ImageModelDescriptor}
    comfy.winner = fakes.add()
    for name in ("comfy.model_management", "comfy.sampler_helpers", "comfy.sd", "comfy.ldm.modules.attention"):
        monkeypatch.setitem(sys.modules, name, comfy)
    monkeypatch.setitem(sys.modules, "spandrel", comfy)
    monkeypatch.setattr(PROGRAM, "whole_calls", [None])  # a prompt is running
    with torch.inference_mode():
        yield comfy
    calls._entry.cache_clear()


each_kind = pytest.mark.parametrize("kind", ["Model", "VAE", "CLIP", "UpscaleModel"])


def through_node(kind, loaded, **settings):
    node = NODE_CLASS_MAPPINGS[f"Amdtune{kind}"]
    (name,) = node.INPUT_TYPES()["required"]
    (tuned,) = getattr(node(), node.FUNCTION)(**{name: loaded}, **settings)
    return tuned


def is_served(comfy, model):
    return calls_in(comfy.winner, lambda: model(x)) > 0


@each_kind
def test_a_node_tunes_its_own_branch_and_no_prompt_waits(comfy, fakes, kind):
    loaded = comfy.loaders[kind]()
    tuned = through_node(kind, through_node(kind, loaded))
    assert isinstance(tuned, type(loaded))
    assert torch.equal(tuned(x), loaded(x))
    assert fakes.timings == 0
    assert amdtune.tune_pending() == 0
    assert (is_served(comfy, tuned), is_served(comfy, loaded)) == (True, False)


@pytest.mark.parametrize("kind", ["Model", "CLIP"])
def test_a_clone_such_as_a_loras_stays_tuned(comfy, kind):
    clone = through_node(kind, comfy.loaders[kind](), when=DURING).clone()
    clone(x)
    assert is_served(comfy, clone)


def test_a_compiled_model_is_left_to_the_compiler(comfy):
    model = through_node("Model", Patcher())
    model.add_wrapper_with_key("apply_model", "torch.compile", object())
    model(x)
    assert amdtune.tune_pending(0) == 0


def attention_sub_quad(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False, scale=None, **_):
    q, k, v = (t if skip_reshape else t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    out = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({}, True),
        ({"scale": 0.1, "skip_output_reshape": True}, True),
        ({"skip_reshape": True}, True),
        ({"mask": torch.randn(20, 30)}, False),
        ({"attn_precision": torch.float64}, False),
    ],
)
def test_sliced_attention_runs_as_it_is_until_a_winner_takes_it_whole(comfy, fakes, options, is_taken):
    winner, (attend,) = fakes.add("sliced_attention"), with_our_attention({}).values()
    operands = [torch.randn(2, n, 24) for n in (20, 30, 30)]
    if options.get("skip_reshape"):
        operands = [each.unflatten(-1, (3, 8)).transpose(1, 2) for each in operands]
    expected, scope = attention_sub_quad(*operands, 3, **options), amdtune.tuned(on_miss="later", backends=["fake"])
    with scope:
        assert torch.equal(attend(attention_sub_quad, *operands, 3, **options), expected)
    amdtune.tune_pending()
    before = winner.calls
    with scope:
        torch.testing.assert_close(attend(attention_sub_quad, *operands, 3, **options), expected)
    assert winner.calls - before == is_taken


def test_another_nodes_choice_of_attention_goes_first(comfy):
    assert with_our_attention({"optimized_attention_override": print}) == {"optimized_attention_override": print}


def test_an_attention_that_is_fused_already_is_not_overridden(comfy):
    comfy.optimized_attention = nn.functional.scaled_dot_product_attention
    assert with_our_attention({}) == {}


def test_stocks_error_comes_out_and_the_module_is_as_it_was(comfy):
    def run_out(x):
        raise torch.OutOfMemoryError("stock's")

    vae = comfy.VAE()
    vae.first_stage_model.decode = run_out  # as another pack may have put it
    before = dict(vars(vae.first_stage_model))
    with pytest.raises(torch.OutOfMemoryError, match="stock's"):
        through_node("VAE", vae).decode(x)
    assert vars(vae.first_stage_model) == before


@each_kind
def test_no_module_is_held_even_until_a_collection(comfy, kind):
    tuned = through_node(kind, comfy.loaders[kind]())
    (module,) = (weakref.ref(each) for each in vars(tuned).values() if isinstance(each, nn.Module))
    gc.disable()
    try:
        tuned(x)
        del tuned
        assert module() is None
    finally:
        gc.enable()


def test_cancel_ends_a_race_and_the_call_is_tuned_later(comfy, fakes):
    def cancel(*args):
        comfy.is_cancelled = True
        return nn.functional.linear(*args)

    canceller = fakes.add(fn=cancel, cost=0.9)
    vae = through_node("VAE", comfy.VAE(), when=DURING)
    with pytest.raises(Cancelled):
        vae(x)
    assert amdtune.tune_pending(0) == 1
    canceller.handle.remove()
    vae(x)
    assert is_served(comfy, vae)


def test_a_server_that_has_tuned_for_days_still_tunes(comfy):
    vae = through_node("VAE", comfy.VAE())
    vae(x)
    scope_of(calls._entry("Net.decode", True)).budget.spent += 1e6
    vae(x[:3])
    tuner = later._tuner
    PROGRAM.whole_calls.clear()  # the prompt has ended
    tuner.join(60)
    assert calls_in(comfy.winner, lambda: vae(x[:3]))


def test_a_chain_of_control_nets_is_tuned_for_one_step(comfy):
    first = types.SimpleNamespace(control_model=Net(), previous_controlnet=None)
    adapter = types.SimpleNamespace(previous_controlnet=first)  # it has no network that runs in each step
    (wrapper,) = through_node("Model", Patcher(), when=DURING).wrappers["calc_cond_batch"]["amdtune"]

    def step(x):
        return wrapper(lambda *_: first.control_model(x), None, [[{"control": adapter}, {}], None])

    step(x)
    assert (is_served(comfy, step), is_served(comfy, first.control_model)) == (True, False)


@each_kind
def test_the_switch_follows_the_settings_file(comfy, tmp_path, kind):
    switch, settings, loaded = Switch(), tmp_path / "comfy.settings.json", comfy.loaders[kind]()
    switch.follow(settings)
    loaded(x)
    assert amdtune.tune_pending(0) == 0
    for text in (json.dumps({SETTING: True}), '{"half saved'):
        settings.write_text(text, encoding="utf-8-sig")
        switch.follow(settings)
    loaded(x)
    amdtune.tune_pending()
    assert is_served(comfy, loaded)
    settings.write_text(json.dumps({SETTING: False}))
    switch.follow(settings)
    assert not any(is_served(comfy, loaded) for _ in range(4))
    assert models._in_use == set()


def test_a_checkpoint_without_a_text_encoder_gets_a_clear_error():
    with pytest.raises(ValueError, match="no text encoder to tune"):
        through_node("CLIP", None)


def test_the_report_says_what_is_left(comfy):
    through_node("VAE", comfy.VAE())(x)
    assert "Calls left to tune: 1." in NODE_CLASS_MAPPINGS["AmdtuneReport"]().report()["result"][0]
    amdtune.disable()
    assert "switched off" in NODE_CLASS_MAPPINGS["AmdtuneReport"]().report()["ui"]["text"][0]


def test_every_node_has_a_name_and_every_input_a_tooltip():
    assert NODE_DISPLAY_NAME_MAPPINGS.keys() == NODE_CLASS_MAPPINGS.keys()
    for node in NODE_CLASS_MAPPINGS.values():
        assert all(options["tooltip"] for inputs in node.INPUT_TYPES().values() for _, options in inputs.values())
