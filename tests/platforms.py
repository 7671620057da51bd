"""What differs between runs of the tests: Linux or Windows, and the quick tests or the full sweep."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest

FULL_SWEEP = os.environ.get("AMDTUNE_FULL_SWEEP") == "1"
WINDOWS = sys.platform == "win32"
if not WINDOWS:
    ABORT_STATUS, ABORTED = -signal.SIGABRT, "Aborted"
elif hasattr(ctypes.windll.ntdll, "wine_get_version"):
    ABORT_STATUS, ABORTED = 3, "exit status 3"
else:
    ABORT_STATUS, ABORTED = 0xC0000409, "aborted"
CACHE_VARIABLE = "WIN_PD_OVERRIDE_LOCAL_APPDATA" if WINDOWS else "XDG_CACHE_HOME"
# Popen's options for a process that `press_ctrl_c` can reach.
OWN_TERMINAL = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
on_windows_or_in_full = pytest.mark.skipif(not (WINDOWS or FULL_SWEEP), reason="it starts several processes")

_CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def needs_posix(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def press_ctrl_c(process):
    """It reaches the process's children too."""
    if WINDOWS:
        subprocess.run([sys.executable, "-c", _CTRL_C, str(process.pid)], check=True)
    else:
        os.killpg(process.pid, signal.SIGINT)
