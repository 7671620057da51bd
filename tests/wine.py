"""Runs the core's tests under Wine, with Windows' Python and torch: `python tests/wine.py FOLDER [pytest arguments]`.

Python, the code and every temporary file get a path with spaces, and with letters that the code page lacks.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHON = "3.12"  # that of ComfyUI's portable build
# A later NumPy needs functions that Wine 8 lacks.
PACKAGES = ["torch==2.13.0", "expecttest", "hypothesis", "numpy<2", "pillow", "pytest", "pytest-benchmark"]
CORE = [
    "tests/backends/blas",
    "tests/backends/test_failures.py",
    "tests/cache",
    "tests/cli",
    "tests/integrations/comfyui/test_install.py",
    "tests/integrations/comfyui/test_nodes.py",
    "tests/kernels/test_libraries.py",
    "tests/offline",
    "tests/scope/test_concurrency.py",
    "tests/scope/test_decorator.py",
    "tests/scope/test_released.py",
    "tests/scope/test_report.py",
    "tests/scope/test_scope.py",
    "tests/test_choice.py",
    "tests/test_windows.py",
    "tests/tuning",
    "--deselect=tests/cache/test_results_file.py::test_a_hundred_thousand",  # Wine's files are slow
    # These raise from Python kernels. Under Wine 8, torch then damages the heap, without amdtune too.
    "--ignore=tests/tuning/test_stock.py",
    "--deselect=tests/tuning/test_borrowing.py::test_a_size_that_stock_rejects",
]
# Wine 8 lacks parts of WMI and of NUMA, and its mount manager slows every import. That heap damage is rarer with its
# own C runtime than with Python's.
WINE = {
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "winedbg.exe,wbemprox,mountmgr.sys=d;ucrtbase=b",
    "KMP_AFFINITY": "disabled",
}


def wine(*command, folder=None):
    """Through pipes, as Windows' Python does not start on a Unix file."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as relay:
        try:
            pipes = {"input": b"", "stdout": relay.stdin, "stderr": relay.stdin}
            return subprocess.run(["wine", *command], cwd=folder, **pipes)
        finally:
            subprocess.run(["wineserver", "--kill"])  # of our own prefix, or what is left there would hold the pipe


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def install(home):
    environment = home.parent / "conda"  # micromamba gets a plain path
    create = ["micromamba", "create", "-qy", "-p", environment, "--platform", "win-64", "-c", "conda-forge"]
    subprocess.run([*create, f"python={PYTHON}"], check=True)
    target = ["--target", environment / "Lib/site-packages", "--python-platform", "windows", "--python-version", PYTHON]
    # Not pip, which would take torch's dependencies for Linux.
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary", ":all:", *target]
    subprocess.run([*uv, "-r", ROOT / "pyproject.toml", *PACKAGES], check=True)
    # With a ._pth file beside it, a Python is embedded: it ignores PYTHONPATH and the current folder.
    shutil.copy(environment / "python.exe", environment / "embedded.exe")
    (environment / "embedded._pth").write_text("DLLs\nLib\n.\nimport site\n")
    wine("winecfg", "-v", "win10")
    home.mkdir()
    environment.rename(home / "python")


def main(folder, *arguments):
    for tool in ("wine", "micromamba"):
        if not shutil.which(tool):
            sys.exit(f"{tool} is not on the PATH. See docs/contributing.md")
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    home = folder / "Zoë 张伟"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(WINE, WINEPREFIX=str(folder / "wine"), LC_ALL="C.UTF-8")
    if not home.exists():
        install(home)
    code, temporary = home / "my code", home / "temp"
    for each in (code, temporary):
        shutil.rmtree(each, ignore_errors=True)
        each.mkdir()
    for name in ("amdtune", "docs", "tests"):
        shutil.copytree(ROOT / name, code / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", code)
    os.environ["PYTHONPATH"] = on_windows(code)
    os.environ["AMDTUNE_TEST_EMBEDDED_PYTHON"] = on_windows(home / "python/embedded.exe")
    os.environ["WIN_PD_OVERRIDE_LOCAL_APPDATA"] = on_windows(temporary)
    pytest = ["-m", "pytest", "-q", f"--basetemp={on_windows(temporary / 'pytest')}"]
    chosen = [] if any(each.startswith("tests") for each in arguments) else CORE
    return wine(home / "python/python.exe", *pytest, *chosen, *arguments, folder=code).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
