"""The code on the pages for users runs as it is written. Small models stand in for those that it would download."""

import re

import pytest
import torch

import amdtune
from tests.fakes import ROOT
from tests.small_pipeline import TEXT, small_pipeline


def run_page(name):
    names, page = {}, ROOT / "docs" / name
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page, "exec"), names)
    return names


@pytest.fixture
def small_models(monkeypatch):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    pipe, model = small_pipeline(), transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)).eval()
    monkeypatch.setattr(diffusers.DiffusionPipeline, "from_pretrained", lambda _, torch_dtype: pipe.to(torch_dtype))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: pipe.tokenizer)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda _: model)


@pytest.mark.usefixtures("fakes", "small_models")
def test_the_recipes_tune_what_they_say():
    names = run_page("recipes.md")
    for name, op in [("pipe", "group_norm"), ("model", "layer_norm"), ("encoder", "linear"), ("step", "conv2d")]:
        assert op in {row.op for row in amdtune.report(names[name]).rows if row.backend}, name
    assert any("backward" in row.op for row in amdtune.report(names["step"]).rows)
    assert amdtune.report(names["encoder"]).time_tuning == 0
    assert torch.isfinite(names["answers"][-1]).all()


@pytest.mark.usefixtures("fakes")
@pytest.mark.parametrize(
    ("page", "printed"),
    [("troubleshooting.md", "conv2d stock"), ("compare.md", "Error: none, the outputs are identical")],
)
def test_the_other_pages(page, printed, capsys):
    run_page(page)
    assert printed in capsys.readouterr().out
