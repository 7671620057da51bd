"""`amdtune install-comfyui`."""

import sys
import venv
from pathlib import Path

import pytest

from amdtune.integrations.comfyui import install

EXAMPLE = "example_workflows/tuned_text_to_image.json"


@pytest.fixture
def comfyui(tmp_path):
    folder = tmp_path / "my portable" / "ComfyUI"
    (folder / "custom_nodes" / "theirs").mkdir(parents=True)
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("way", [".", "..", "custom_nodes"])
def test_it_can_be_run_again_and_undone(cli, comfyui, way):
    before, pack = contents(comfyui), install.pack_folder(comfyui)
    assert "Restart ComfyUI" in cli("install-comfyui", comfyui / way)[0]
    installed = contents(pack)
    assert {"__init__.py", "pyproject.toml", EXAMPLE} <= installed.keys()
    assert "Kept" not in cli("install-comfyui", comfyui / way)[0]
    assert contents(pack) == installed
    (pack / "__pycache__").mkdir()
    (pack / "__pycache__" / "__init__.cpython-312.pyc").touch()
    cli("install-comfyui", comfyui / way, "--uninstall")
    assert contents(comfyui) == before
    assert "nothing to remove" in cli("install-comfyui", comfyui, "--uninstall")[0]


def test_an_older_pack_is_replaced_whole(cli, comfyui, tmp_path, monkeypatch):
    (older := tmp_path / "older").mkdir()
    (older / "__init__.py").write_text("old")
    (older / "gone.py").write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(install, "_PACK", older)
        cli("install-comfyui", comfyui)
    assert "Kept" not in cli("install-comfyui", comfyui)[0]
    assert b"old" not in contents(install.pack_folder(comfyui)).values()


def test_files_that_the_user_added_or_changed_stay(cli, comfyui):
    cli("install-comfyui", comfyui)
    pack = install.pack_folder(comfyui)
    for name in (EXAMPLE, "notes.txt"):
        (pack / name).write_text("mine")
    for flags in ([], ["--uninstall"], []):
        assert cli("install-comfyui", comfyui, *flags)[0].count("Kept") == 2
        assert [(pack / name).read_text() for name in (EXAMPLE, "notes.txt")] == ["mine"] * 2
        assert (pack / "__init__.py").exists() == (not flags)


@pytest.mark.parametrize("flags", [[], ["--uninstall"]])
def test_a_folder_of_the_same_name_is_left_alone(cli, comfyui, flags):
    (pack := install.pack_folder(comfyui)).mkdir()
    (pack / "__init__.py").write_text("theirs")
    assert "not made by amdtune" in cli("install-comfyui", comfyui, *flags, status=2)[1]
    assert contents(pack) == {"__init__.py": b"theirs"}


def test_a_wrong_path_is_named_and_nothing_is_written(cli, comfyui, tmp_path):
    before = contents(tmp_path)
    assert "there is no folder" in cli("install-comfyui", tmp_path / "nowhere", status=2)[1]
    assert f"{tmp_path} is not ComfyUI's folder" in cli("install-comfyui", tmp_path, status=2)[1]
    assert "no-python" in cli("install-comfyui", comfyui, "--python", tmp_path / "no-python", status=2)[1]
    assert contents(tmp_path) == before


def test_it_says_if_comfyuis_python_lacks_amdtune(cli, comfyui, monkeypatch):
    assert "lacks" not in cli("install-comfyui", comfyui, "--python", sys.executable)[0]
    venv.create(comfyui / "venv", symlinks=sys.platform != "win32")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    out = cli("install-comfyui", comfyui)[0]
    assert "lacks amdtune" in out
    assert str(comfyui / "venv") in out.splitlines()[-1]


def test_a_portable_install_has_its_python_beside_it(comfyui):
    python = Path(comfyui.parent, "python_embeded", "python.exe")
    python.parent.mkdir()
    python.touch()
    assert install.find_python(install.find_comfyui(comfyui.parent)) == python
