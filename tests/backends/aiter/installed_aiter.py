"""Where the tests find real releases of aiter. None of its code is in this project."""

import os
from pathlib import Path

import pytest

from amdtune.backends.aiter import release


def folders():
    """The `aiter` packages in the folders that AMDTUNE_TEST_AITER lists, like PATH; or else the installed one."""
    if listed := os.environ.get("AMDTUNE_TEST_AITER"):
        return [Path(folder, "aiter").resolve(strict=True) for folder in listed.split(os.pathsep)]
    found = release.find()
    return [] if isinstance(found, str) else [found.folder]


ABSENT = pytest.param(None, id="aiter", marks=pytest.mark.skip("needs AMD's aiter, or AMDTUNE_TEST_AITER"))
FOLDERS = [pytest.param(folder, id=folder.parent.name) for folder in folders()] or [ABSENT]
