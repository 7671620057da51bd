"""Mistakes that the user can put right."""

import sys

USAGE_STATUS = 2
INTERRUPTED_STATUS = 130


class UsageError(Exception):
    """It is printed in one line, with no traceback."""


def tell(command: str, mistake: object) -> None:
    from amdtune.scope.report import printable  # it imports torch, which `amdtune run` leaves to its script

    print(f"{command}: {printable(str(mistake))}", file=sys.stderr)
