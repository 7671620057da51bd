"""Describe this machine: its device, which backends can run on it, and settings that cost speed.

It starts no self-test and changes nothing.
"""

import argparse
import platform
import textwrap
from collections.abc import Iterator

import torch
from tabulate import tabulate

import amdtune
from amdtune.backends import registry
from amdtune.backends.ck import toolchain
from amdtune.cache import machine_of
from amdtune.cli.doctor_advice import advice_for
from amdtune.cli.errors import UsageError
from amdtune.scope.report import printable
from amdtune.tuning.selftest.gate import gate_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cuda:1 or cpu (default: the first GPU, or else the CPU)")


def chosen_device(arguments: argparse.Namespace) -> torch.device:
    present = [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cpu"]
    name = "cuda:0" if arguments.device == "cuda" else arguments.device or present[0]
    if name not in present:
        raise UsageError(f"there is no device {arguments.device!r}. This torch sees: {', '.join(present)}")
    return torch.device(name)


def run(arguments: argparse.Namespace) -> int:
    device = chosen_device(arguments)
    print(describe_machine(device), end="\n\n")
    rows = [[printable(cell) for cell in row] for row in _backends(device)]
    print(tabulate(rows, ["backend", "state", "reason and remedy"], maxcolwidths=[None, None, 90]), end="\n\n")
    advice = [textwrap.fill(printable(each), 116, subsequent_indent="  ") for each in advice_for(device)]
    print("What costs speed:" if advice else "No setting that costs speed was found.", *advice, sep="\n- ")
    return 0


def describe_machine(device: torch.device) -> str:
    machine = machine_of(device)
    facts = {
        "amdtune": amdtune.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": machine.torch,
        "ROCm": f"HIP {torch.version.hip}" if torch.version.hip else f"none ({machine.runtime or 'no GPU in use'})",
        "device": f"{device}: {machine.device}",
        "architecture": machine.arch,
    }
    return tabulate(facts.items(), tablefmt="plain", disable_numparse=True)


def _backends(device: torch.device) -> Iterator[tuple[str, str, str]]:
    for backend in registry.backend_names():
        if reason := registry.why_unusable(backend, device):
            yield backend, "unusable", reason
        elif backend in registry.NATIVE:
            yield backend, *_native_state(backend, device)
        else:
            yield backend, "usable", registry.why_left_out(backend, device, named=False) or ""


def _native_state(backend: str, device: torch.device) -> tuple[str, str]:
    findings, retest = gate_of(backend, device).findings(), f"`amdtune selftest --backend {backend}`"
    about = f"version {registry.native(backend).version()}"
    if backend == "te":
        about += ", only when named in `backends` or already imported"
    if backend == "ck" and isinstance(reason := toolchain.find(), str):
        about += f". Convolution and group norm are missing: {reason}"
    if findings is None:
        return "untested", f"{about}. Its self-test runs when it is first needed, or now with {retest}"
    if findings.failure:
        return "unusable", f"{findings.failure}. Once that is put right, run {retest}"
    if findings.losses:
        return "in part", f"{about}. Its self-test ruled out {findings.lost}. See {retest}"
    return "usable", f"{about}. Its self-test passed"
