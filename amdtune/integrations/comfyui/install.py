"""Putting the pack in a ComfyUI's `custom_nodes`, and taking it out. No file that someone else wrote is touched."""

import contextlib
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import msgspec

NAME = "comfyui-amdtune"

_PACK = Path(__file__).with_name("pack")
_RECEIPT = ".amdtune-files.json"  # the digest of each file, as it was installed
_PYTHONS = (
    "../python_embeded/python.exe",
    *(
        f"{up}{venv}/{python}"
        for up in ("", "../")
        for venv in ("venv", ".venv")
        for python in ("bin/python", "Scripts/python.exe")
    ),
)


class CannotInstall(Exception):
    pass


def find_comfyui(path: Path) -> Path:
    """From its own folder, a portable install's, or `custom_nodes`."""
    path = path.expanduser().absolute()
    if not path.is_dir():
        raise CannotInstall(f"there is no folder {path}")
    for folder in (path, path / "ComfyUI", *([path.parent] if path.name == "custom_nodes" else [])):
        if (folder / "custom_nodes").is_dir() or (folder / "comfyui_version.py").is_file():
            return folder
    raise CannotInstall(f"{path} is not ComfyUI's folder: it has neither custom_nodes nor ComfyUI/custom_nodes")


def find_python(comfyui: Path) -> Path | None:
    places = (Path(os.path.normpath(comfyui / place)) for place in _PYTHONS)  # a venv's link must not be followed
    return next(filter(Path.is_file, places), None)


def has_nodes(python: Path, comfyui: Path) -> bool:
    """Whether this Python has an amdtune with the nodes in it."""
    try:
        return not subprocess.run([python, "-c", f"import {__package__}"], cwd=comfyui, capture_output=True).returncode
    except OSError as error:  # on Windows it names no file
        raise CannotInstall(f"cannot run {python}: {error.strerror}") from None


def pack_folder(comfyui: Path) -> Path:
    return comfyui / "custom_nodes" / NAME


def install(folder: Path) -> list[Path]:
    """Returns the files that were kept, because someone has added or changed them."""
    if not (folder / _RECEIPT).exists():
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise CannotInstall(f"{folder} was not made by amdtune, and is left as it is. Move it away first")
        folder.mkdir(parents=True, exist_ok=True)
    kept, shipped = _remove_own_files(folder), _files_in(_PACK)
    (folder / _RECEIPT).write_bytes(msgspec.json.encode({name: _digest(path) for name, path in shipped.items()}))
    for name, path in shipped.items():
        if not any((folder / name).is_relative_to(each) for each in kept):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    return kept


def uninstall(folder: Path) -> list[Path]:
    """Returns the files that were kept. The receipt stays with them, so that the pack can be installed again."""
    if not (folder / _RECEIPT).exists():
        raise CannotInstall(f"{folder} was not made by amdtune, and is left as it is")
    if not (kept := _remove_own_files(folder)):
        (folder / _RECEIPT).unlink()
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    for each in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with contextlib.suppress(OSError):  # only empty folders go
            each.rmdir()
    return kept


def _remove_own_files(folder: Path) -> list[Path]:
    """Returns the others."""
    own = {(name, _digest(path)) for name, path in _files_in(_PACK).items()}
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        own |= msgspec.json.decode((folder / _RECEIPT).read_bytes(), type=dict[str, str]).items()
    for name, path in _files_in(folder).items():
        if not path.is_symlink() and (name, _digest(path)) in own:
            path.unlink()
    return list(_files_in(folder).values())


def _files_in(folder: Path) -> dict[str, Path]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or path.is_file())
    named = {path.relative_to(folder).as_posix(): path for path in files}
    return {name: path for name, path in named.items() if name != _RECEIPT and not name.startswith("__pycache__/")}


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
