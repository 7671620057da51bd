"""`amdtune compare`. Each run is a process, so one test makes as few as the command can."""

import re

import pytest

from amdtune.offline import comparison
from tests.cli.helpers import python_path
from tests.fakes import ROOT

SCRIPT = """
import sys, torch, amdtune
from amdtune.tuning import timing
from tests.fakes import Fakes

assert sys.argv[1:] == ["--size", "4"]
fakes = Fakes()
timing.timer_for = lambda *_: fakes.timer
fakes.add(fn=lambda *args: torch.nn.functional.linear(*args) * (1 + 2e-6), version="1")
with torch.inference_mode():
    print(torch.nn.Linear(8, 6)(torch.randn(4, 8)).shape)
"""


def test_an_unchanged_script_is_compared_under_the_same_seeds(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "_MOST_ROUNDS", 1)
    monkeypatch.setenv("PYTHONPATH", python_path(ROOT))
    (script := tmp_path / "secret.py").write_text(SCRIPT)
    out, _ = cli("compare", "--ops", "linear", "--persist", tmp_path / "secret.jsonl", script, "--size", "4")
    assert re.search(r"Tuning took .*\nError: up to [12]\.\de-06 of an output's largest element\.\n\n", out)
    assert "linear 4x8 6x8 6 float32: fake/fake0" in out
    assert "secret" not in out
    assert "torch.Size" not in out


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise KeyError('its own')", "its own.*status 1 on the stock side"),
        ("raise SystemExit", "did not import torch"),
    ],
)
def test_a_script_that_cannot_be_compared(cli, tmp_path, code, words):
    (script := tmp_path / "script.py").write_text(code)
    assert re.search(words, cli("compare", script, status=2)[1], re.DOTALL)


def test_mistakes_are_named(cli):
    assert "name a script" in cli("compare", status=2)[1]
    assert "there is no file nowhere.py" in cli("compare", "nowhere.py", status=2)[1]
    assert "unknown op 'liner'" in cli("compare", "--ops", "liner", "script.py", status=2)[1]
