"""A pack for the tests, which ComfyUI loads: its own model code with small random weights, and a view inside."""

import os
import sys
import threading
import weakref

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import torch
from aiohttp import web
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.attention import attention_split
from server import PromptServer
from spandrel import ModelLoader
from spandrel.architectures.ESRGAN import ESRGAN

from amdtune.ops import OPS
from amdtune.tuning import timing
from tests.fakes import Fakes

CPU, WIDTH = torch.device("cpu"), 64
UNET = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": 32,
    "num_res_blocks": [1, 1],
    "channel_mult": [1, 2],
    "transformer_depth": [1, 1],
    "transformer_depth_middle": 1,
    "context_dim": WIDTH,
    "use_spatial_transformer": True,
    "legacy": False,
}
CODER = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32}
CODER |= {"ch_mult": [1, 1, 2, 2], "num_res_blocks": 1, "attn_resolutions": []}
TEXT = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}

alive = weakref.WeakSet()
seen = {"served": {}, "raced_in_prompts": 0, "held": False}
hold = threading.Event()  # while it is set, a race goes on and on
running = threading.local()


def randomised(module, name):
    generator = torch.Generator().manual_seed(0)
    for key, weight in module.named_parameters():
        values = torch.randn(weight.shape, generator=generator) / (weight[0].numel() ** 0.5 if weight.ndim > 1 else 20)
        weight.data = (values + ("norm" in key and key.endswith("weight"))).to(weight.dtype)
    for part in module.modules():
        part.register_forward_pre_hook(lambda *_: setattr(running, "model", name))
    alive.add(module)
    return module


def unet(weights):
    config = comfy.supported_models.SD15({**UNET, "out_channels": 4, "transformer_depth_output": [1] * 4})
    stored = torch.float8_e4m3fn if weights == "fp8" else torch.float32
    config.set_inference_dtype(stored, torch.float32 if weights == "fp8" else None)
    model = randomised(config.get_model({}, device=CPU), "model")
    if weights != "gguf":
        return comfy.model_patcher.ModelPatcher(model, CPU, CPU)
    import gguf

    (pack,) = (name for name in sys.modules if name.endswith("ComfyUI-GGUF"))
    ops, q8 = sys.modules[f"{pack}.ops"], gguf.GGMLQuantizationType.Q8_0
    state = model.diffusion_model.state_dict()
    for key, weight in state.items():
        if weight.ndim == 2:
            packed = torch.from_numpy(gguf.quants.quantize(weight.numpy(), q8))
            state[key] = ops.GGMLTensor(packed, tensor_type=q8, tensor_shape=weight.shape)
    config.custom_operations = ops.GGMLOps()
    model = config.get_model({}, device=CPU).load_model_weights(state)
    model.diffusion_model.register_forward_pre_hook(lambda *_: setattr(running, "model", "model"))
    return sys.modules[f"{pack}.nodes"].GGUFModelPatcher(model, CPU, CPU)


def clip():
    target = comfy.supported_models.SD15(UNET).clip_target()
    options = {"dtype": torch.float32, "clip_l_model_config": {**TEXT, "projection_dim": WIDTH}}
    made = comfy.sd.CLIP(target, model_options=options)
    randomised(made.cond_stage_model, "clip")
    return made


def vae(is_short_of_memory):
    state = randomised(AutoencoderKL(ddconfig=CODER, embed_dim=4), "").state_dict()
    made = comfy.sd.VAE(state, config={"params": {"ddconfig": CODER, "embed_dim": 4}}, dtype=torch.float32)
    decoder = randomised(made.first_stage_model, "vae").decoder

    def run_out(_, inputs):
        if inputs[0].shape[0] > 1:  # tiles come one at a time
            raise torch.OutOfMemoryError("out of memory")

    if is_short_of_memory:
        decoder.conv_out.register_forward_pre_hook(run_out)
    return made


def upscaler():
    made = ModelLoader().load_from_state_dict(ESRGAN(num_filters=16, num_blocks=1, scale=2).state_dict()).eval()
    made.patcher = comfy.model_patcher.ModelPatcher(randomised(made.model, "upscaler"), CPU, CPU)
    return made


def control_net():
    config = {**UNET, "hint_channels": 3, "num_heads": 8, "transformer_depth": [1, 1]}
    return comfy.controlnet.ControlNet(randomised(comfy.cldm.cldm.ControlNet(**config), "control"), load_device=CPU)


class SmallModels:
    FUNCTION, CATEGORY, RETURN_TYPES = "load", "tests", ("MODEL", "CLIP", "VAE", "UPSCALE_MODEL", "CONTROL_NET")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"kind": (["plain", "fp8", "gguf", "short of memory"],)}}

    def load(self, kind):
        return unet(kind), clip(), vae(kind == "short of memory"), upscaler(), control_net()


class SmallLora:
    FUNCTION, CATEGORY, RETURN_TYPES = "patch", "tests", ("MODEL", "CLIP")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "clip": ("CLIP",), "offloaded": ("BOOLEAN",)}}

    def patch(self, model, clip, offloaded):
        layers = {"diffusion_model.middle_block.1.transformer_blocks.0.attn1.to_v": 64}
        layers["lora_te_text_model_encoder_layers_0_self_attn_v_proj"] = WIDTH
        generator, lora = torch.Generator().manual_seed(1), {}
        for name, width in layers.items():
            lora[f"{name}.lora_up.weight"] = torch.randn(width, 4, generator=generator) / 4
            lora[f"{name}.lora_down.weight"] = torch.randn(4, width, generator=generator) / 4
        model, clip = comfy.sd.load_lora_for_models(model, clip, lora, 1, 1)
        assert (len(model.patches), len(clip.patcher.patches)) == (1, 1)
        if offloaded:
            model.add_wrapper_with_key("sampler_sample", "tests", with_weights_offloaded)
        return model, clip


class SmallWrappers:
    """Wraps a model in each way that other packs do, and each way changes the image."""

    FUNCTION, CATEGORY, RETURN_TYPES = "patch", "tests", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",)}}

    def patch(self, model):
        def by_keywords(executor, x, t, c_concat, c_crossattn, control, transformer_options, **kwargs):
            return 0.9 * executor(x, t, c_crossattn=c_crossattn, transformer_options=transformer_options, **kwargs)

        model = model.clone()
        model.add_wrapper_with_key("apply_model", "tests", by_keywords)
        model.set_model_unet_function_wrapper(lambda apply, a: 0.1 + apply(a["input"], a["timestep"], **a["c"]))
        model.set_model_optimized_attention(lambda *args, **kwargs: 0.5 * attention_split(*args, **kwargs))
        return (model,)


def with_weights_offloaded(executor, guider, *args, **kwargs):
    """As on a small card, where each forward fetches the weights and merges the LoRA."""
    guider.model_patcher.partially_unload(CPU, memory_to_free=2**40)
    assert guider.model_patcher.lowvram_patch_counter()
    return executor(guider, *args, **kwargs)


def add_winners():
    fakes = Fakes()

    def timer(run):
        running.model = None
        seen["raced_in_prompts"] += bool(PromptServer.instance.prompt_queue.currently_running) and not is_tuner()
        return fakes.timer(run)

    def winner_for(op):
        def winner(*args):
            if hold.is_set():
                seen["held"] = True
                threading.Event().wait(0.2)
            if model := getattr(running, "model", None):
                seen["served"][f"{model}'s attention" if "attention" in op else model] = True
            return OPS[op].stock(*args)

        return winner

    timing.timer_for = lambda *_: timer
    timing.time_whole_call = whole_call
    for op in ("conv2d", "linear", "sliced_attention"):
        fakes.add(op, winner_for(op))


def whole_call(run):
    """The intercepted form wins."""
    outcome = run()
    return outcome, 1.0 if outcome.stay.counts else 2.0


def is_tuner():
    return threading.current_thread().name.startswith("amdtune")


@PromptServer.instance.routes.post("/tests/look")
async def look(request):
    """Returns what was seen since the last look."""
    hold.set() if (await request.json()).get("hold") else hold.clear()
    response = web.json_response({**seen, "alive": len(alive)})
    seen.update(served={}, raced_in_prompts=0, held=False)
    return response


if os.environ["SMALL_MODELS_KERNELS"] == "fake":
    add_winners()
else:
    torch.backends.mkldnn.enabled = False  # the CPU's MIOpen

NODE_CLASS_MAPPINGS = {"SmallModels": SmallModels, "SmallLora": SmallLora, "SmallWrappers": SmallWrappers}
