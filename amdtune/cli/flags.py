"""Flags that several commands share. `amdtune run` reads them before torch is imported."""

import argparse
from typing import Any

# As in amdtune.policy, which imports torch.
ON_MISS = ("tune", "stock", "record", "error", "later")
INTERCEPT = ("function", "dispatch")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


_NAMES: dict[str, Any] = {"type": _names, "action": "extend", "metavar": "A,B"}


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backends", **_NAMES, help="allow only these backends, and stock")
    parser.add_argument("--ops", **_NAMES, help="allow only these ops")
    parser.add_argument("--skip-stock", **_NAMES, help="never run stock for these ops, if a candidate is right")
    parser.add_argument("--tolerance", type=float, metavar="RTOL", help="relative to the result's largest element")
    parser.add_argument("--atol", type=float, help="added to the tolerance")
    parser.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="one that registers candidates"
    )
