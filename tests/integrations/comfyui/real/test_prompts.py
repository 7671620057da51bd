"""Prompts through a real ComfyUI's API."""

import json

import numpy as np
import pytest

from amdtune.integrations.comfyui import install
from amdtune.integrations.comfyui.server import SETTING
from tests.integrations.comfyui.real.comfy_server import GGUF, needs_comfyui, node, started, until, workflow

pytestmark = needs_comfyui

ALL = {"model", "model's attention", "clip", "vae", "upscaler"}


def assert_same(images, stock):
    assert images.keys() == stock.keys() == {"small", "large"}
    for name in stock:
        assert stock[name].std() > 5, "a blank image would show no difference"
        assert np.abs(images[name] - stock[name]).max() <= 1


def served_in(server, stock, prompts=3, **options):
    """The models in which a winner ran. Each prompt must give stock's images, and wait for no race."""
    served = set()
    server.look()
    for _ in range(prompts):
        assert_same(server.images(workflow(**options)), stock)
        server.idle_until_tuned()
        seen = server.look()
        assert seen["raced_in_prompts"] == 0
        served |= seen["served"].keys()
    return served


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 80},
        {"lora": "merged"},
        {"lora": "offloaded"},
        {"control": True},
        {"wrapped": True},
        {"tiled": True, "size": 96},
        {"kind": "fp8", "lora": "merged"},
        pytest.param({"kind": "gguf"}, marks=pytest.mark.skipif(not GGUF.is_dir(), reason=f"needs {GGUF.name}")),
        {"kind": "short of memory", "batch": 2},
    ],
    ids=lambda options: "-".join(name if value is True else str(value) for name, value in options.items()) or "plain",
)
def test_nodes_tune_their_own_branch_and_keep_the_image(server, options):
    stock = server.images(workflow(tuned=False, **options))
    retries = server.log.read_text().count("retrying with tiled")
    expected = (ALL | options.keys() & {"control"}) - ({"model's attention"} if "wrapped" in options else set())
    assert served_in(server, stock, tuned=True, **options) == expected
    assert served_in(server, stock, prompts=1, tuned=False, **options) == set()
    retries = server.log.read_text().count("retrying with tiled") - retries
    assert retries == (4 if options.get("kind") == "short of memory" else 0)


def test_the_switch_tunes_every_workflow(server):
    stock = server.images(workflow(tuned=False, control=True))
    server.fetch(f"/settings/{SETTING}", True)
    try:
        assert served_in(server, stock, tuned=False, control=True) == ALL | {"control"}
        assert served_in(server, stock, tuned=True, control=True) == ALL | {"control"}
    finally:
        server.fetch(f"/settings/{SETTING}", False)
    assert served_in(server, stock, prompts=1, tuned=False, control=True) == set()


def test_cancel_ends_tuning_during_a_prompt_and_loses_nothing(server):
    options = {"size": 32, "batch": 1, "when": "during prompts"}  # so few rows borrow from no other test's
    server.look(hold=True)
    prompt = server.send(workflow(tuned=True, **options))
    until(lambda: server.left() > 1 and server.look(hold=True)["raced_in_prompts"])
    server.fetch("/interrupt", {})
    assert server.outcome(prompt)["status"]["messages"][-1][0] == "execution_interrupted"
    assert server.left() > 0
    server.look(hold=False)
    server.idle_until_tuned()
    assert_same(server.images(workflow(tuned=True, **options)), server.images(workflow(tuned=False, size=32)))


def test_comfyui_gets_its_models_back(server):
    server.images(workflow(tuned=True, control=True))
    assert server.look()["alive"] > 0
    server.fetch("/free", {"unload_models": True, "free_memory": True})
    until(lambda: server.look()["alive"] == 0)
    assert "memory leak" not in server.log.read_text()


def test_the_report_node_gives_text(server):
    prompt = workflow(tuned=True) | {"report": node("AmdtuneReport", after=["upscale", 0])}
    (text,) = server.outcome(server.send(prompt))["outputs"]["report"]["text"]
    assert all(word in text for word in ("Faster kernels have saved", "AutoencoderKL.decode", "conv2d"))


def test_the_example_is_offered_and_names_real_nodes(server):
    (name,) = server.fetch("/workflow_templates")[install.NAME]
    example = server.fetch(f"/api/workflow_templates/{install.NAME}/{name}.json")
    assert {each["type"] for each in example["nodes"]} <= server.fetch("/object_info").keys()


def test_real_kernels_with_no_library_of_convolutions_and_no_triton(tmp_path):
    with started(tmp_path, "real", "--use-quad-cross-attention") as server:
        stock = server.images(workflow(tuned=False, size=128))
        served_in(server, stock, prompts=4, tuned=True, size=128)
        print(server.fetch("/amdtune/report").decode())
    lines = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert any(trial["backend"] == "torch" and trial.get("time") for line in lines for trial in line.get("trials", ()))
