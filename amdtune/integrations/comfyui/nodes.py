"""The nodes. Saved workflows have their ids and the names of their inputs, so those must stay."""

import math
from collections.abc import Callable
from typing import Any

from amdtune.integrations.comfyui import models
from amdtune.integrations.comfyui.calls import Tuning
from amdtune.integrations.comfyui.status import report_text

BETWEEN, DURING = "between prompts", "during prompts"

_WHEN = (
    "Between prompts, no prompt waits: amdtune tunes while the queue is empty. "
    "During prompts suits a long queue that is never empty."
)
_CHANNELS_LAST = (
    "Lets images stay in the channels-last layout from layer to layer, if that is faster. "
    "Turn it off if another pack's node fails on this model."
)


def _tuning_node(kind: str, noun: str, tuned: Callable[[Any, Tuning], Any], defaults: Tuning, has_images: bool) -> type:
    name = kind.lower()
    settings: dict[str, Any] = {"when": ([BETWEEN, DURING], {"default": BETWEEN, "tooltip": _WHEN})}
    if has_images:
        settings["channels_last"] = ("BOOLEAN", {"default": defaults.channels_last, "tooltip": _CHANNELS_LAST})

    class Node:
        CATEGORY, FUNCTION, RETURN_TYPES = "amdtune", "tune", (kind,)
        DESCRIPTION = f"Runs this {noun} with the fastest kernels for your GPU. Other branches are left as they are."
        OUTPUT_TOOLTIPS = (f"The same {noun}, tuned.",)

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {name: (kind, {"tooltip": f"The {noun} to tune."})}, "optional": settings}

        def tune(self, when: str = BETWEEN, channels_last: bool = defaults.channels_last, **inputs: Any) -> tuple[Any]:
            if inputs[name] is None:
                raise ValueError(f"there is no {noun} to tune: the checkpoint may not contain one")
            return (tuned(inputs[name], Tuning(channels_last, during_prompts=when == DURING)),)

    return Node


class ReportNode:
    CATEGORY, FUNCTION, RETURN_TYPES, OUTPUT_NODE = "amdtune", "report", ("STRING",), True
    DESCRIPTION = "Shows what amdtune has sped up since ComfyUI started, and what is left to tune."
    OUTPUT_TOOLTIPS = ("The report, as text.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"optional": {"after": ("*", {"tooltip": "Any output. The report is made once that is ready."})}}

    @classmethod
    def IS_CHANGED(cls, **_: object) -> float:
        return math.nan  # unequal to itself, so the node runs in every prompt

    def report(self, after: object = None) -> dict[str, Any]:
        text = report_text()
        return {"ui": {"text": [text]}, "result": (text,)}


NODE_CLASS_MAPPINGS = {
    "AmdtuneModel": _tuning_node("MODEL", "diffusion model", models.tuned_model, models.MODEL_DEFAULTS, True),
    "AmdtuneVAE": _tuning_node("VAE", "VAE", models.VAE.tuned, models.VAE.defaults, True),
    "AmdtuneCLIP": _tuning_node("CLIP", "text encoder", models.CLIP.tuned, models.CLIP.defaults, False),
    "AmdtuneUpscaleModel": _tuning_node(
        "UPSCALE_MODEL", "upscale model", models.UPSCALER.tuned, models.UPSCALER.defaults, True
    ),
    "AmdtuneReport": ReportNode,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "AmdtuneModel": "Tune Model (amdtune)",
    "AmdtuneVAE": "Tune VAE (amdtune)",
    "AmdtuneCLIP": "Tune CLIP (amdtune)",
    "AmdtuneUpscaleModel": "Tune Upscale Model (amdtune)",
    "AmdtuneReport": "Report (amdtune)",
}
