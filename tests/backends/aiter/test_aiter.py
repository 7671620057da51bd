"""The adapters to aiter. Its Triton code is real, and runs in the interpreter. Its compiled code is a stand-in."""

import ast
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from amdtune.backends import aiter, ck, registry
from amdtune.backends.aiter import release
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.ck import through_aiter
from amdtune.kernels.chip import amd_chip
from amdtune.ops import OPS
from amdtune.ops.cases import Case, cases, spec
from amdtune.tuning.selftest.examine import cases_for
from tests.backends.aiter import aiter_stand_in
from tests.backends.aiter.installed_aiter import FOLDERS
from tests.contract import sample_of, verify
from tests.fakes import ROOT
from tests.pretend import CPU

ATTENTION = "scaled_dot_product_attention"
CASES = [*cases_for("aiter", CPU), *cases("float8_e4m3fn", "float8_e5m2")]
IN_EVERY_RELEASE = {
    *(f"aiter/linear/{name}" for name in ("skinny4", "skinny16", "one_row")),
    *(f"aiter/{op}/hip" for op in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")),
    *(
        "aiter/layer_norm/ck",
        f"aiter/{ATTENTION}/asm",
        "ck/matmul/batched",
        "ck/scaled_mm/fp8",
        f"ck/{ATTENTION}/flash",
    ),
}
IN_NEW_RELEASES = {"aiter/linear/asm", "aiter/rms_norm/hip", "aiter/group_norm/hip", "aiter/gelu/hip"}
TYPES = {"Tensor": torch.Tensor, "int": int, "float": float, "bool": bool, "str": str, "dtype": torch.dtype}


class StandInRelease(Release):
    def function(self, *places):
        module, _, name = places[0].partition(":")
        function = None if "triton" in module else getattr(aiter_stand_in, name, None)
        return function and Function(f"aiter.{module}", name, tuple(inspect.signature(function).parameters))


def behind_the_real_signature(folder, function):
    """Binds a call as the release's own `def` would, checks its types, and hands it to the stand-in by name."""
    source = ast.parse(Path(folder.parent, *function.module.split(".")).with_suffix(".py").read_bytes())
    real = [node.args for node in source.body if getattr(node, "name", "") == function.name][-1]
    required, stand_in = len(real.args) - len(real.defaults), getattr(aiter_stand_in, function.name)
    kind, absent = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    signature = inspect.Signature(
        [inspect.Parameter(arg.arg, kind, default=None if n >= required else absent) for n, arg in enumerate(real.args)]
    )

    def call(*args, **kwargs):
        given = signature.bind(*args, **kwargs).arguments
        for arg in (arg for arg in real.args if arg.arg in given and arg.annotation):
            annotation, value = ast.unparse(arg.annotation), given[arg.arg]
            allowed = [type(None)] * ("None" in annotation or "Optional" in annotation)
            assert type(value) in allowed + [each for name, each in TYPES.items() if name in annotation], arg.arg
        known = inspect.signature(stand_in).parameters
        assert not any(value for name, value in given.items() if name not in known), "an option is turned on"
        return stand_in(**{name: value for name, value in given.items() if name in known})

    return call


@pytest.fixture
def compiled(pretend_gpu, monkeypatch):
    """Returns the compiled candidates for a case, of both backends that use aiter."""
    pretend_gpu(aiter)
    monkeypatch.setattr(release, "find", lambda: StandInRelease(Path("none"), "stand-in"))
    monkeypatch.setattr(Function, "load", lambda self: getattr(aiter_stand_in, self.name))
    monkeypatch.setattr(OPS["scaled_mm"], "stock", lambda *args: OPS["scaled_mm"].reference(*args).to(args[6]))

    def candidates(op, args):
        offered = [*aiter.candidates(op, args), *through_aiter.candidates(op, aiter.chip_of(CPU))]
        return [candidate for candidate in offered if not candidate.name.startswith("triton")]

    return candidates


def verify_all(candidates):
    ran = set()
    for case in CASES:
        sample = sample_of(case, CPU)
        for candidate in candidates(case.op, sample.args):
            if candidate.refusal(sample.args) is None:
                verify(candidate, case.op, sample)
                ran.add(f"{candidate.backend}/{case.op}/{candidate.name}")
    return ran


def test_compiled_adapters_keep_the_stand_ins_rules_and_the_self_test_reaches_each(compiled):
    assert verify_all(compiled) == IN_EVERY_RELEASE | IN_NEW_RELEASES


@pytest.mark.parametrize("folder", FOLDERS)
def test_calls_into_compiled_code_fit_the_real_signatures(folder, compiled, monkeypatch):
    real = Release(folder, "real")
    monkeypatch.setattr(release, "find", lambda: real)
    monkeypatch.setattr(Function, "load", lambda self: behind_the_real_signature(folder, self))
    is_new = real.function("ops.groupnorm:groupnorm_run")
    assert verify_all(compiled) >= IN_EVERY_RELEASE | (IN_NEW_RELEASES if is_new else set())
    assert not is_new or real.function("ops.groupnorm:_groupnorm_ws_slots")


def run_without_a_gpu(folder, arch, interpret):
    pytest.importorskip("triton")
    command = [sys.executable, "-B", "-m", "tests.backends.aiter.aiter_without_a_gpu", str(folder), arch]
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-3000:]
    return [json.loads(line) for line in run.stdout.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"], ids=["its_configs", "our_configs"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_real_triton_kernels_match_torch_in_the_interpreter(folder, arch):
    ran = run_without_a_gpu(folder, arch, interpret=True)
    assert {line["op"] for line in ran} == {"linear", "matmul", "scaled_mm", ATTENTION, "rms_norm", "layer_norm"}
    assert {"ragged", "batched", "causal_grouped", "per_tensor", "per_row"} <= {line["case"] for line in ran}
    assert all((":" in line["name"]) == (arch == "gfx1201") for line in ran if line["op"] in ("linear", ATTENTION))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("folder", FOLDERS[:1])
def test_our_configs_compile_for_the_chips_that_aiter_has_none_for(folder, arch):
    binaries = run_without_a_gpu(folder, arch, interpret=False)
    assert len(binaries) == 6 + (arch == "gfx90a")
    assert all(binary["matrix"] and binary["lds"] <= 2**16 and not binary["spills"] for binary in binaries), binaries


def heads(length, dtype="bfloat16", head=128):
    return spec(dtype, 1, 2, length, head)


@pytest.mark.parametrize(
    ("name", "op", "specs", "reason"),
    [
        ("flash", ATTENTION, (heads(8), heads(24), heads(24), None, 0.0, True, None, False), "bottom right"),
        ("flash", ATTENTION, (heads(1), heads(24), heads(24), None, 0.0, True, None, False), "bottom right"),
        ("flash", ATTENTION, (heads(8), heads(8), heads(8), None, 0.0, False, -1.0, False), "positive scale"),
        ("asm", ATTENTION, (*[heads(256, "float16")] * 3, None, 0.0, False, None, False), "bfloat16"),
        ("asm", "linear", (spec("float16", 64, 64), spec("float16", 64, 64), None), "only bfloat16"),
        ("asm", "linear", (spec("bfloat16", 1056, 64), spec("bfloat16", 2048, 64), None), "too many tiles"),
        ("one_row", "linear", (spec("float16", 1, 64), spec("float16", 66, 64), None), "multiple of 4"),
        ("hip", "gelu", (spec("float16", 8, 64), "none"), "tanh form"),
        ("hip", "group_norm", (spec("float16", 1, 8, 3, 3), 2, *[spec("float16", 8)] * 2, 1e-5), "multiple of 4"),
    ],
)
def test_calls_that_would_be_silently_wrong_are_declined(compiled, name, op, specs, reason):
    args = sample_of(Case(op, "", specs), CPU).args
    (candidate,) = (candidate for candidate in compiled(op, args) if candidate.name == name)
    assert reason in candidate.refusal(args)


def test_kernels_that_trap_off_instinct_chips_are_not_offered_there(compiled, pretend_gpu):
    pretend_gpu(aiter, "gfx1100")
    args = torch.ones(1, 64).bfloat16(), torch.ones(64, 64).bfloat16(), None
    assert {candidate.refusal(args) for candidate in compiled("linear", args)} == {"it has no kernel for gfx1100"}


@pytest.mark.parametrize(
    ("files", "reason"),
    [([], "not installed"), (["__init__.py"], "unrelated package"), (["__init__.py", "jit/core.py"], None)],
    ids=["missing", "unrelated", "amd"],
)
def test_the_package_is_told_apart_without_importing_it(files, reason, pretend_gpu, tmp_path, monkeypatch):
    for name in files:
        (tmp_path / "aiter" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "aiter" / name).write_text("raise SystemExit('imported')")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(release, "find", release.find.__wrapped__)
    for module in (aiter, ck):
        monkeypatch.setattr(module, "why_not_rocm", lambda _: None)
        monkeypatch.setattr(module, "chip_of", lambda device: amd_chip(device, "gfx942", 304))
    monkeypatch.setattr(ck.toolchain, "find", lambda: "hipcc was not found")
    found = registry.why_unusable("aiter", CPU)
    assert reason in found if reason else found is None
    assert registry.why_unusable("ck", CPU) == (reason and "hipcc was not found")
    assert "aiter" not in sys.modules
