"""Tuned copies of what flows between nodes. Copies share one `nn.Module`, which is therefore never left changed."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn

from amdtune.integrations.comfyui.attention import with_our_attention
from amdtune.integrations.comfyui.calls import Tuning

_KEY = "amdtune"  # of our wrapper among a model's
_APPLY_MODEL, _ONE_STEP, _COMPILE_KEY = "apply_model", "calc_cond_batch", "torch.compile"  # ComfyUI's names
_TUNING = "_amdtune_tuning"  # the attribute of a tuned holder

# Other packs patch a diffusion model's insides, and their kernels may take strides for granted.
MODEL_DEFAULTS = Tuning(channels_last=False)


def tuned_model(model: Any, tuning: Tuning) -> Any:
    """Of a `ModelPatcher`. Its clones keep its wrappers."""
    clone = model.clone()
    for kind, wrapper in _wrappers(tuning).items():
        clone.remove_wrappers_with_key(kind, _KEY)
        clone.add_wrapper_with_key(kind, _KEY, wrapper)
    return clone


def _wrappers(tuning: Tuning) -> dict[str, Callable[..., Any]]:
    return {_APPLY_MODEL: functools.partial(_apply_model, tuning), _ONE_STEP: functools.partial(_one_step, tuning)}


def _apply_model(
    tuning: Tuning,
    executor: Any,
    x: Any,
    t: Any,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: Mapping[str, Any] = {},
    **kwargs: Any,
) -> Any:
    """It has ComfyUI's names, as a wrapper around it may pass keywords."""
    inputs = x, t, c_concat, c_crossattn, control
    if transformer_options.get("wrappers", {}).get(_APPLY_MODEL, {}).get(_COMPILE_KEY):
        return executor(*inputs, transformer_options, **kwargs)  # or it would be compiled once more, for our mode
    options = with_our_attention(transformer_options)
    return tuning.run(executor.class_obj, _APPLY_MODEL, executor, *inputs, options, **kwargs)


def _one_step(tuning: Tuning, executor: Any, model: Any, conds: Any, *args: Any, **kwargs: Any) -> Any:
    """ControlNets come with the conditioning, and run outside the model."""
    with contextlib.ExitStack() as stack:
        for control in (each.get("control") for cond in conds for each in cond or ()):
            while control is not None:
                stack.enter_context(_diverted(getattr(control, "control_model", None), ("forward",), tuning))
                control = getattr(control, "previous_controlnet", None)
        return executor(model, conds, *args, **kwargs)


class Holder(NamedTuple):
    """A kind of object that has no wrappers. Each of its `entries` loads a module, and calls some of its `methods`.

    Only those calls are tuned. Loading is thus never timed, and the retry in tiles sees stock's own error.
    """

    path: str  # of its class
    entries: tuple[str, ...]
    attribute: str  # that holds the module
    methods: tuple[str, ...]
    defaults: Tuning

    def tuned(self, holder: Any, tuning: Tuning) -> Any:
        duplicate = holder.clone() if hasattr(holder, "clone") else copy.copy(holder)
        return self._adopt(duplicate, tuning)

    def _adopt(self, holder: Any, tuning: Tuning) -> Any:
        if not hasattr(type(holder), _TUNING):
            holder.__class__ = _tuned_class(self, holder.__class__)
        setattr(holder, _TUNING, tuning)
        return holder

    def entry(self, original: Callable[..., Any], tuning_of: Callable[[Any], Tuning | None]) -> Callable[..., Any]:
        @functools.wraps(original)
        def entry(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
            with _diverted(getattr(holder, self.attribute, None), self.methods, tuning_of(holder)):
                return original(holder, *args, **kwargs)

        return entry


_CODING = ("decode", "encode", "decode_tiled", "encode_tiled")
_ENCODING = ("encode_from_tokens", "encode_from_tokens_scheduled")
VAE = Holder("comfy.sd.VAE", _CODING, "first_stage_model", _CODING, Tuning(channels_last=True))
CLIP = Holder("comfy.sd.CLIP", _ENCODING, "cond_stage_model", ("encode_token_weights",), Tuning(channels_last=False))
UPSCALER = Holder("spandrel.ImageModelDescriptor", ("__call__",), "model", ("forward",), Tuning(channels_last=True))


@functools.cache
def _tuned_class(kind: Holder, base: Any) -> Any:
    def inherited(name: str) -> Callable[..., Any]:  # looked up late, as other packs patch these classes
        return functools.wraps(getattr(base, name))(lambda *args, **kwargs: getattr(base, name)(*args, **kwargs))

    def clone(self: Any, *args: Any, **kwargs: Any) -> Any:
        return kind._adopt(base.clone(self, *args, **kwargs), getattr(self, _TUNING))

    entries = (name for name in kind.entries if hasattr(base, name))
    members = {name: kind.entry(inherited(name), lambda self: getattr(self, _TUNING)) for name in entries}
    members |= {"clone": clone} if hasattr(base, "clone") else {}
    return type(base)(base.__name__, (base,), {**members, _TUNING: None})


_in_use: set[int] = set()  # the ids of the modules that are diverted


@contextlib.contextmanager
def _diverted(module: object, names: tuple[str, ...], tuning: Tuning | None) -> Iterator[None]:
    """For the length of one node's work. ComfyUI runs one at a time."""
    if tuning is None or not isinstance(module, nn.Module) or id(module) in _in_use:
        yield
        return
    own = vars(module)
    hidden = {name: own[name] for name in names if name in own}
    methods = {name: getattr(module, name) for name in names if hasattr(module, name)}

    def restore() -> None:
        for name in methods:
            own.pop(name, None)
        own.update(hidden)

    def run(name: str, /, *args: Any, **kwargs: Any) -> Any:
        restore()  # `decode_tiled` may call `decode`
        try:
            return tuning.run(module, name, methods[name], *args, **kwargs)
        finally:
            own.update(diversions)

    diversions = {name: functools.partial(run, name) for name in methods}
    own.update(diversions)
    _in_use.add(id(module))
    try:
        yield
    finally:
        _in_use.discard(id(module))
        restore()
        diversions.clear()  # a cycle would hold the module until the garbage collector runs


def tune_every_model(is_wanted: Callable[[], bool]) -> None:
    """Patches ComfyUI for good. A node's settings go before these defaults."""
    helpers = import_module("comfy.sampler_helpers")
    prepare = helpers.prepare_model_patcher

    @functools.wraps(prepare)
    def prepare_tuned(model: Any, conds: Any, model_options: Any, *args: Any, **kwargs: Any) -> Any:
        result = prepare(model, conds, model_options, *args, **kwargs)
        if is_wanted():  # the options are this sampling's own copy
            for kind, wrapper in _wrappers(MODEL_DEFAULTS).items():
                model_options["transformer_options"]["wrappers"].setdefault(kind, {}).setdefault(_KEY, [wrapper])
        return result

    helpers.prepare_model_patcher = prepare_tuned  # type: ignore[attr-defined]
    for kind in (VAE, CLIP, UPSCALER):
        with contextlib.suppress(ImportError):  # ComfyUI runs without spandrel
            _tune_every(kind, is_wanted)


def _tune_every(kind: Holder, is_wanted: Callable[[], bool]) -> None:
    module, _, name = kind.path.rpartition(".")
    base = getattr(import_module(module), name)
    for entry in kind.entries:
        setattr(base, entry, kind.entry(getattr(base, entry), lambda _: kind.defaults if is_wanted() else None))
