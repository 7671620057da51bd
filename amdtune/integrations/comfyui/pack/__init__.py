"""amdtune's nodes for ComfyUI. Their code is in the amdtune package, so upgrading that upgrades them."""

import sys

try:
    from amdtune.integrations.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
    from amdtune.integrations.comfyui.server import WEB_DIRECTORY, join
except ModuleNotFoundError as error:
    raise ImportError(
        f"ComfyUI's Python lacks {error.name}. In amdtune's source folder, run: \"{sys.executable}\" -m pip install "
        "--no-deps . filelock msgspec platformdirs tabulate tqdm typing-extensions"
    ) from error

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS", "WEB_DIRECTORY"]

join()
