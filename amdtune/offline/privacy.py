"""Hiding paths in text that the user will send to others."""

import contextlib
import os
import re
import sys

# Its folders may have spaces in their names, so a few words between two paths can be lost with them.
_PATH = re.compile(
    r"""(?<![\w.)\]>])(?:-[A-Z])?(?:[A-Za-z]:|~)?[\\/]+(?=\S)(?:[^\\/:"\n]*[^\\/:"\s',][\\/]+)*([^\\/:'",\s]*)"""
)
_TELLING_FILE = re.compile(r".+\.(so[.\d]*|dll|exe|pyd?|h|hpp|c|cpp|hip|co|hsaco|dat|log)\W*", re.IGNORECASE)


def without_paths(text: str) -> str:
    """An absolute path keeps only the name of its file, if that is a library, a program, source code or a log."""
    for folder in _own_folders():  # only these can be told from the words after them, if they end in `Ann Lee`
        for spelling in (folder, folder.replace("\\", "/"), folder.replace("\\", "\\\\")):
            text = re.sub(rf"{re.escape(spelling)}(?!\w)", "~/_", text, flags=re.IGNORECASE)
    return _PATH.sub(lambda path: f"<path>/{path[1]}" if _TELLING_FILE.fullmatch(path[1]) else "<path>", text)


def _own_folders() -> list[str]:
    folders = [os.path.expanduser("~"), sys.prefix]
    with contextlib.suppress(OSError):
        folders.append(os.getcwd())
    return sorted((folder for folder in folders if len(folder) > len("C:\\")), key=len, reverse=True)
