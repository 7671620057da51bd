"""Where amdtune keeps its files."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """With no home, one that cannot be made. The folder holds compiled code, so a shared one such as /tmp won't do."""
    try:
        return platformdirs.user_cache_path("amdtune").expanduser()
    except RuntimeError:
        return Path(os.devnull, "no-home-folder")
