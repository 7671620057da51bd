"""A kernel autotuner for PyTorch on AMD GPUs. Importing it patches nothing: it acts only inside `tuned`."""

import importlib.util
import sys
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Torch reads environment variables when it is imported, and a script under `amdtune run` may have yet to set them.
# So until torch is there, the names wait for their first use.
if TYPE_CHECKING or "torch" in sys.modules:
    from amdtune._api import *  # noqa: F403
    from amdtune._api import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        if name.isidentifier() and importlib.util.find_spec(f"amdtune.{name}"):
            return importlib.import_module(f"amdtune.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("amdtune._api")
            globals().update({each: getattr(api, each) for each in ["__all__", *api.__all__]})
        if name not in globals():
            raise AttributeError(f"module 'amdtune' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return list(globals())
