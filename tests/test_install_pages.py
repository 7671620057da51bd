"""Installing amdtune must leave the user's ROCm torch alone."""

import re

import pytest
from packaging.requirements import Requirement

from tests.fakes import ROOT

_PROJECT = (ROOT / "pyproject.toml").read_text("utf-8")
_LISTED = re.search(r"^dependencies = \[(.*?)^\]", _PROJECT, re.S | re.M)[1]
DEPENDENCIES = {each.name: each for each in map(Requirement, re.findall(r'^ +"(.*?)"', _LISTED, re.M))}


@pytest.mark.parametrize(
    "name",
    [
        "docs/install-linux.md",
        "docs/install-windows.md",
        "docs/comfyui.md",
        "amdtune/cli/install_comfyui.py",
        "amdtune/integrations/comfyui/pack/__init__.py",
    ],
)
def test_the_command_brings_every_dependency_but_torch(name):
    text = re.sub(r'"\n +"', "", (ROOT / name).read_text("utf-8"))  # joins a string of several lines
    commands = [command.split() for command in re.findall(r'pip install ([^"\n]*)', text)]
    assert all(command[0] == "--no-deps" for command in commands)
    assert set(commands[0][1:]) == {".", *DEPENDENCIES} - {"torch"}


def test_every_file_of_the_package_is_installed():
    patterns = re.findall(r'"(.*?)"', re.search(r'^package-data\."\*" = (.*)', _PROJECT, re.M)[1])
    files = [path for path in (ROOT / "amdtune").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in files if not any(map(path.match, ["*.py", *patterns]))] == []


@pytest.mark.parametrize("version", ["2.8.0a0+gitfc14c65", "2.8.0+rocm6.4", "2.10.0a0+rocm7.11.0a20251218"])
def test_pip_is_content_with_amds_builds_of_torch(version):
    assert DEPENDENCIES["torch"].specifier.contains(version, prereleases=True)
