"""A real ComfyUI on the CPU, with its data in a folder of the test's, and the workflow that the tests send it."""

import contextlib
import io
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from amdtune.integrations.comfyui import install
from tests.fakes import ROOT

COMFYUI = Path(os.environ.get("AMDTUNE_TEST_COMFYUI", "")).absolute()
GGUF = COMFYUI / "custom_nodes" / "ComfyUI-GGUF"
PATIENCE = 600

needs_comfyui = pytest.mark.skipif("AMDTUNE_TEST_COMFYUI" not in os.environ, reason="needs AMDTUNE_TEST_COMFYUI")

_WITHOUT_TRITON = """
import runpy, sys
sys.modules["triton"] = None
sys.path.insert(0, sys.argv.pop(1))  # ComfyUI has a `tests` too
runpy.run_path("main.py", run_name="__main__")
"""
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return value


class Server:
    def __init__(self, port, log):
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def fetch(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        with _opener.open(urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})) as reply:
            return json.load(reply) if reply.headers.get_content_type() == "application/json" else reply.read()

    def send(self, prompt):
        return self.fetch("/prompt", {"prompt": prompt})["prompt_id"]

    def outcome(self, prompt_id):
        return until(lambda: self.fetch(f"/history/{prompt_id}"))[prompt_id]

    def images(self, prompt):
        """By the node that saved them."""
        outcome = self.outcome(self.send(prompt))
        assert outcome["status"]["status_str"] == "success", self.log.read_text()[-4000:]
        saved = {node: output["images"] for node, output in outcome["outputs"].items() if "images" in output}
        return {node: np.stack([self._image(each) for each in images]) for node, images in saved.items()}

    def _image(self, saved):
        return np.asarray(Image.open(io.BytesIO(self.fetch("/view?" + urllib.parse.urlencode(saved)))), dtype=int)

    def look(self, hold=False):
        return self.fetch("/tests/look", {"hold": hold})

    def left(self):
        return self.fetch("/amdtune/progress")["left"]

    def idle_until_tuned(self):
        until(lambda: not self.left())


@contextlib.contextmanager
def started(folder, kernels, *flags):
    packs = folder / "custom_nodes"
    install.install(install.pack_folder(folder))
    shutil.copy(Path(__file__).with_name("small_models.py"), packs)
    if GGUF.is_dir():
        shutil.copytree(GGUF, packs / GGUF.name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags += ("--cpu", "--disable-api-nodes", "--base-directory", folder, "--port", str(port))
    flags += ("--database-url", f"sqlite:///{folder / 'comfyui.db'}")
    environment = {"SMALL_MODELS_KERNELS": kernels, "AMDTUNE_PERSIST": folder / "results.jsonl"}
    server = Server(port, folder / "log.txt")
    with server.log.open("w") as log:
        command = [sys.executable, "-c", _WITHOUT_TRITON, ROOT, *flags]
        process = subprocess.Popen(command, cwd=COMFYUI, env=os.environ | environment, stdout=log, stderr=log)
    try:
        until(lambda: process.poll() is not None or "To see the GUI" in server.log.read_text())
        assert process.poll() is None, server.log.read_text()
        yield server
    finally:
        process.kill()
        process.wait()


_fresh = itertools.count()


def node(kind, /, **inputs):
    return {"class_type": kind, "inputs": inputs}


def workflow(tuned, kind="plain", size=64, batch=1, lora=None, control=False, tiled=False, wrapped=False, **settings):
    """Text to an upscaled image. ComfyUI's cache has none of its results but the loaded models."""
    nodes = {"load": node("SmallModels", kind=kind)}
    model, clip, vae, upscaler, control_net = (["load", number] for number in range(5))
    if wrapped:
        nodes["wrappers"] = node("SmallWrappers", model=model)
        nodes["free u"] = node("FreeU_V2", model=["wrappers", 0], b1=1.3, b2=1.4, s1=0.9, s2=0.2)
        nodes["guidance"] = node("PerturbedAttentionGuidance", model=["free u", 0], scale=1.0)
        model = ["guidance", 0]
    if tuned:
        nodes["model"] = node("AmdtuneModel", model=model, **settings)
        nodes["clip"] = node("AmdtuneCLIP", clip=clip, **settings)
        nodes["vae"] = node("AmdtuneVAE", vae=vae, **settings)
        nodes["upscaler"] = node("AmdtuneUpscaleModel", upscale_model=upscaler, **settings)
        model, clip, vae, upscaler = ([name, 0] for name in ("model", "clip", "vae", "upscaler"))
    if lora:
        nodes["lora"] = node("SmallLora", model=model, clip=clip, offloaded=lora == "offloaded")
        model, clip = ["lora", 0], ["lora", 1]
    nodes["for"] = node("CLIPTextEncode", clip=clip, text="a lighthouse" + " " * next(_fresh))
    nodes["against"] = node("CLIPTextEncode", clip=clip, text="fog")
    prompts = {"positive": ["for", 0], "negative": ["against", 0]}
    if control:
        nodes["hint"] = node("EmptyImage", width=size, height=size, batch_size=1, color=0x4080C0)
        strength = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0}
        nodes["control"] = node(
            "ControlNetApplyAdvanced", control_net=control_net, image=["hint", 0], **prompts, **strength
        )
        prompts = {"positive": ["control", 0], "negative": ["control", 1]}
    nodes["empty"] = node("EmptyLatentImage", width=size, height=size, batch_size=batch)
    sampling = {"seed": 1, "steps": 3, "cfg": 2.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
    nodes["sample"] = node("KSampler", model=model, latent_image=["empty", 0], **prompts, **sampling)
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8} if tiled else {}
    nodes["decode"] = node("VAEDecodeTiled" if tiled else "VAEDecode", samples=["sample", 0], vae=vae, **tiles)
    nodes["upscale"] = node("ImageUpscaleWithModel", upscale_model=upscaler, image=["decode", 0])
    nodes["small"] = node("PreviewImage", images=["decode", 0])
    nodes["large"] = node("PreviewImage", images=["upscale", 0])
    return nodes
