"""Paths in text that is sent to others."""

import os

import pytest

from amdtune.offline.privacy import without_paths


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("OSError: /data/Acme Corp/lib/libx.so.1: bad ELF", "OSError: <path>/libx.so.1: bad ELF"),
        ("cannot write '/srv/secret'", "cannot write '<path>'"),
        ("cc -I/srv/secret/include", "cc <path>"),
        (r"see D:\My Models\张伟\build.log now", "see <path>/build.log now"),
        (r"['C:\\Users\\Ann Lee\\tcc.exe', '-IC:\\Users\\Ann Lee\\Temp']", "['<path>/tcc.exe', '<path>']"),
        (r"\\server\share\Ann Lee\x.dll is missing", "<path>/x.dll is missing"),
        ("no room in /home/zoe.smith", "no room in <path>"),
        (r"no room in C:\Users\Zoe Smith", "no room in <path>"),
        ("no '/data/Acme, Inc/Ann's/x.h' here", "no '<path>/x.h' here"),
        ("cannot read /srv/acme.com or ~/plans.jsonl", "cannot read <path>"),
        ("it is in /srv/acme.com", "it is in <path>"),
        ("a / b", "a / b"),
        (r"cl -IC:\Users\Zoe Smith", "cl <path>"),
        ("torch/padded differs by 1/3, and/or f(x)/2", "torch/padded differs by 1/3, and/or f(x)/2"),
    ],
)
def test_only_a_files_name_is_left(text, shown, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda _: r"C:\Users\Zoe Smith" if "C:" in text else "/home/zoe.smith")
    assert without_paths(text) == shown
