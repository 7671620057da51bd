"""The adapters to aiter. Its Triton code is real, and runs in the interpreter. Its compiled code is a stand-in."""

import ast
import inspect
import json
import os
import subprocess
import sys
import types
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
from amdtune.tuning.samples import Sample
from amdtune.tuning.selftest.examine import cases_for
from tests.backends.aiter import aiter_stand_in
from tests.backends.aiter.installed_aiter import FOLDERS
from tests.contract import sample_of, verify
from tests.fakes import ROOT
from tests.pretend import CPU

ATTENTION, LOWER_RIGHT = "scaled_dot_product_attention", "attention_lower_right"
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
        "aiter/attention_lower_right/asm",
        "ck/attention_lower_right/flash",
    ),
}
IN_NEW_RELEASES = {
    "aiter/linear/asm",
    "aiter/rms_norm/hip",
    "aiter/group_norm/hip_centred",
    "aiter/gelu/hip",
    *(["ck/block_scaled_mm/fp8"] if torch.__version__ >= "2.10" else []),
}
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


def families_in(lines):
    return {f"{line['op']}/{line['name'].partition(':')[0]}" for line in lines}


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"], ids=["its_configs", "our_configs"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_real_triton_kernels_match_torch_in_the_interpreter(folder, arch):
    ran = run_without_a_gpu(folder, arch, interpret=True)
    ops = "linear", "matmul", "scaled_mm", "int_mm", "grouped_mm", ATTENTION, LOWER_RIGHT, "rms_norm", "layer_norm"
    expected = {f"{op}/triton" for op in ops}
    if Release(folder, "real").function("ops.triton.conv.conv2d:conv2d"):  # from 0.1.18, which has all of them
        expected |= {"conv2d/triton", "conv2d/triton_winograd", "block_scaled_mm/triton", f"{ATTENTION}/triton_sage"}
        expected |= {
            f"{op}/triton_flash"
            for op in (ATTENTION, LOWER_RIGHT, "attention_training", "attention_backward")
            if arch == "gfx1201"
        }
    assert families_in(ran) >= expected
    assert {"ragged", "batched", "causal_grouped", "per_tensor", "per_row"} <= {line["case"] for line in ran}
    assert all((":" in line["name"]) == (arch == "gfx1201") for line in ran if line["op"] == "linear")


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("folder", FOLDERS[:1])
def test_real_triton_kernels_compile_and_our_configs_do_not_spill(folder, arch):
    binaries = run_without_a_gpu(folder, arch, interpret=False)
    assert f"{ATTENTION}/triton_flash" in families_in(binaries) or arch in ("gfx942", "gfx950")
    assert "grouped_mm/triton" in families_in(binaries) or arch == "gfx1030"
    assert all(binary["matrix"] == (arch != "gfx1030") for binary in binaries), binaries
    ours = [binary for binary in binaries if ":" in binary["name"]]
    assert all(binary["lds"] <= 2**16 and not binary["spills"] for binary in ours), binaries


@pytest.mark.parametrize(
    ("triton_only", "reason"), [(False, "set AITER_TRITON_ONLY=1"), (True, "")], ids=["compiled", "triton_only"]
)
def test_an_older_radeon_gets_only_the_triton_attention(triton_only, reason, monkeypatch):
    monkeypatch.setattr(release, "find", lambda: Release(Path("none"), "1", triton_only))
    monkeypatch.setattr(Release, "function", lambda _, *places: Function(f"aiter.{places[0]}", "", ()))
    monkeypatch.setattr(aiter, "why_not_rocm", lambda _: None)
    monkeypatch.setattr(aiter, "chip_of", lambda device: amd_chip(device, "gfx1030", 40))
    assert (aiter.why_unusable(CPU) or "").endswith(reason)
    assert bool(aiter.why_unusable(CPU)) != triton_only
    args = *torch.ones(3, 1, 2, 64, 64, dtype=torch.float16), None, 0.0, False, None, False
    assert [each.name for each in aiter.candidates(ATTENTION, args) if not each.refusal(args)] == ["triton_flash"]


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
        ("one_row", "linear", (spec("float16", 1, 1536), spec("float16", 64, 1536), None), "power of two"),
        ("skinny4", "linear", (spec("float16", 3, 64), spec("float16", 6, 64), None), "N above 8"),
        ("batched", "matmul", (spec("bfloat16", 2, 63, 512), spec("bfloat16", 2, 512, 64), None), "above 512"),
        ("hip", "gelu", (spec("float16", 8, 64), "none"), "tanh form"),
        (
            "hip_centred",
            "group_norm",
            (spec("float16", 1, 8, 3, 3), 2, *[spec("float16", 8)] * 2, 1e-5),
            "multiple of 4",
        ),
    ],
)
def test_calls_that_would_be_silently_wrong_are_declined(compiled, name, op, specs, reason):
    args = sample_of(Case(op, "", specs), CPU).args
    (candidate,) = (candidate for candidate in compiled(op, args) if candidate.name == name)
    assert reason in candidate.refusal(args)


def taker(compiled, name, op, sample):
    (candidate,) = (candidate for candidate in compiled(op, sample.args) if candidate.name == name)
    assert candidate.refusal(sample.args) is None
    return candidate


@pytest.mark.parametrize(
    ("name", "op", "specs"),
    [
        ("skinny4", "linear", (spec("float16", 2, 11008), spec("float16", 256, 11008), None)),
        ("one_row", "linear", (spec("float16", 1, 4096), spec("float16", 64, 4096), None)),
        ("batched", "matmul", (spec("bfloat16", 2, 40, 520), spec("bfloat16", 2, 520, 64), None)),
    ],
)
def test_a_decoders_sizes_are_taken(compiled, name, op, specs):
    sample = sample_of(Case(op, "", specs), CPU)
    verify(taker(compiled, name, op, sample), op, sample)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_group_norm_holds_up_under_a_large_mean(compiled, noise):
    args = 1000.1 + noise * torch.randn(2, 8, 32, 32), 2, torch.ones(8), torch.zeros(8), 1e-6
    sample = Sample(OPS["group_norm"], args, synthetic=False)
    out = taker(compiled, "hip_centred", "group_norm", sample).build(sample.result, *args)(*args)
    torch.testing.assert_close(out.double(), OPS["group_norm"].reference(*args), rtol=0, atol=1e-3)


@pytest.mark.parametrize("is_mended", [False, True])
def test_the_assembly_gemm_stays_out_of_graphs_until_aiter_resets_its_counters(compiled, is_mended, monkeypatch):
    if is_mended:
        monkeypatch.setattr(aiter_stand_in, "_get_captured_semaphore_workspace", lambda: None, raising=False)
    launches, gemm = [], aiter_stand_in.gemm_a16w16_asm
    monkeypatch.setattr(aiter_stand_in, "gemm_a16w16_asm", lambda *args, **kw: launches.append(gemm(*args, **kw)))
    sample = sample_of(Case("linear", "", (spec("bfloat16", 64, 64), spec("bfloat16", 64, 64), None)), CPU)
    kernel = taker(compiled, "asm", "linear", sample).build(sample.result, *sample.args)
    eager = kernel(*sample.args)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    torch.testing.assert_close(kernel(*sample.args), eager)
    assert len(launches) == 1 + is_mended


def test_its_builds_are_looked_for_where_aiter_would_put_them(tmp_path, monkeypatch):
    own, home, chosen = (tmp_path / folder / "module.so" for folder in ("aiter/jit", ".aiter/jit", "chosen"))
    for path in (own, home, chosen):
        path.parent.mkdir(parents=True)
        path.touch()
    installed = Release(tmp_path / "aiter", "1")
    monkeypatch.delenv("AITER_JIT_DIR", raising=False)
    assert installed.built_files() == [own]
    monkeypatch.setattr(os, "access", lambda *_: False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert installed.built_files() == [home]
    monkeypatch.setenv("AITER_JIT_DIR", str(chosen.parent))
    assert installed.built_files() == [chosen]


def test_on_windows_no_compiled_kernel_is_offered(compiled, monkeypatch):
    monkeypatch.setattr(release, "sys", types.SimpleNamespace(platform="win32"))
    for case in cases_for("aiter", CPU, dtypes=["bfloat16"]):
        args = sample_of(case, CPU).args
        assert all("on Windows" in candidate.refusal(args) for candidate in compiled(case.op, args))


@pytest.mark.parametrize("folder", FOLDERS)
def test_cks_attention_is_built_to_truncate_unless_the_documented_variable_is_set(folder):
    flags = json.loads((folder / "jit/optCompilerConfig.json").read_text())["module_mha_fwd"]["flags_extra_hip"]
    assert any('environ.get("CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT", 2)' in flag for flag in flags)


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
