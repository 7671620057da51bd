"""Describe this machine: its device, which backends can run on it, and settings that cost speed.

It starts no self-test and changes nothing.
"""

import argparse
import contextlib
import platform
import textwrap
from collections.abc import Callable, Iterator
from importlib import metadata

import torch
from tabulate import tabulate

import amdtune
from amdtune.backends import registry
from amdtune.backends.ck import toolchain
from amdtune.cache import machine_of
from amdtune.cli.doctor_advice import advice_for
from amdtune.cli.errors import UsageError
from amdtune.scope.report import printable
from amdtune.tuning.selftest.findings import Findings
from amdtune.tuning.selftest.gate import gate_of

_TRITON_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "triton-windows")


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
    print(describe_machine(device), describe_backends(device), describe_advice(device), sep="\n\n")
    return 0


def describe_machine(device: torch.device) -> str:
    machine = machine_of(device)
    facts = {
        "amdtune": amdtune.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "torch": machine.torch,
        "Triton": ", ".join(_tritons()) or "none",
        "ROCm": f"HIP {torch.version.hip}" if torch.version.hip else f"none ({machine.runtime or 'no GPU in use'})",
        "MIOpen" if torch.version.hip else "cuDNN": machine.dnn,
        "device": f"{device}: {machine.device}",
        "architecture": machine.arch,
    }
    if device.type == "cuda":
        facts["memory"] = f"{torch.cuda.get_device_properties(device).total_memory / 2**30:.1f} GiB"
    return tabulate([fact for fact in facts.items() if fact[1]], tablefmt="plain", disable_numparse=True)


def describe_backends(device: torch.device, censor: Callable[[str], str] = str) -> str:
    rows = [[printable(censor(cell)) for cell in row] for row in _backends(device)]
    return tabulate(rows, ["backend", "state", "reason and remedy"], maxcolwidths=[None, None, 90])


def describe_advice(device: torch.device) -> str:
    advice = [textwrap.fill(printable(each), 116, subsequent_indent="  ") for each in advice_for(device)]
    return "\n- ".join(["What costs speed:" if advice else "No setting that costs speed was found.", *advice])


def _tritons() -> Iterator[str]:
    for name in _TRITON_DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{name} {metadata.version(name)}"


def _backends(device: torch.device) -> Iterator[tuple[str, str, str]]:
    for backend in registry.backend_names():
        if reason := registry.why_unusable(backend, device):
            yield backend, "unusable", reason
        elif backend in registry.NATIVE:
            yield backend, *_native_state(backend, device)
        else:
            yield backend, "usable", registry.why_left_out(backend, device, named=False) or ""


def _native_state(backend: str, device: torch.device) -> tuple[str, str]:
    gate, retest = gate_of(backend, device), f"`amdtune selftest --backend {backend}`"
    findings = gate.findings()
    about = f"version {registry.native(backend).version()}"
    if backend == "te":
        about += ", only when named in `backends` or already imported"
    if backend == "ck" and isinstance(reason := toolchain.find(), str):
        about += f". Convolution and group norm are missing: {reason}"
    if findings is None:
        if lack := Findings.read(gate.path).lack:
            about += f". Its last self-test ran into {lack}"
        return "untested", f"{about}. Its self-test runs when it is first needed, or now with {retest}"
    if findings.failure:
        return "unusable", f"{findings.failure}. Once that is put right, run {retest}"
    if findings.losses:
        return "in part", f"{about}. Its self-test ruled out {findings.lost}. See {retest}"
    return "usable", f"{about}. Its self-test passed"
