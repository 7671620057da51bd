import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes import ROOT


def output_of(*command, environment=None):
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("quickstart", r"conv2d.*\nstock [\d.]+ ms, tuned [\d.]+ ms.*difference: \d.\de(-0[3-9]|\+00)"),
        ("three_uses", r"`with` block.*linear.*decorated forward.*Net.forward\(128x256\)"),
        ("hugging_face", r"stock: (.*)\ntuned: \1\n.*matmul"),
        ("static_cache", r"step\(1x1, 1\).*same tokens: True"),
        pytest.param("generate", r"runs as \S*graph.*same tokens: True", marks=pytest.mark.gpu),
        ("block_sparse", r"matmul +200x100 100x512.*stock \d+ us, tuned \d+ us"),
    ],
)
def test_example(example, expected):
    printed = output_of(sys.executable, f"examples/{example}.py")
    print(printed)
    assert re.search(expected, printed, re.DOTALL)


@pytest.mark.parametrize("model", ["opt-125m", "sdxl-vae"])
def test_record_tune_deploy(model, results, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    printed = output_of("sh", "examples/offline/record_tune_deploy.sh", model, results)
    print(printed)
    assert re.search(r"tuned, \d+ already known, 0 skipped\..*3\. Deploy.*ms a request", printed, re.DOTALL)
    assert "untuned" not in printed
