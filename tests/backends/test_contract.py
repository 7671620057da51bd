"""Every built-in candidate on every awkward case: on the GPU if there is one, else on the CPU and in Triton's
interpreter."""

import itertools
import os
import re
import subprocess
import sys
import zlib

import pytest
import torch

from amdtune import _private
from amdtune.backends import offers, registry
from amdtune.kernels.chip import chip_of
from amdtune.kernels.views import channels_last
from amdtune.ops import OPS
from amdtune.ops.cases import Case, cases, spec
from amdtune.tuning.samples import Sample
from tests.contract import has_triton_kernel, sample_of, verify
from tests.fakes import ROOT
from tests.platforms import FULL_SWEEP

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available()
BACKENDS = ["triton"] if INTERPRETED else list(registry.BUILT_IN) if ON_GPU else ["torch"]
FP8 = (chip_of(torch.device("cuda:0")).fp8_dtypes if ON_GPU else ("float8_e4m3fn",))[:1]
FLOATS = "float16", "bfloat16", "float32"
CASES = [case for dtype in (*FLOATS, "int8") for case in cases(dtype)]
CASES += [case for dtype in FP8 for case in cases(dtype)]


pytestmark = pytest.mark.usefixtures("however_small")


@pytest.fixture(autouse=True)
def bf16_in_the_interpreter(monkeypatch):
    """The interpreter keeps bf16 as raw 16-bit integers, and multiplies them as such."""
    if not INTERPRETED:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    def widened(tile):
        if tile.dtype.scalar != tl.bfloat16:
            return tile
        return interpreter.TensorHandle((tile.data.astype("uint32") << 16).view("float32"), tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    monkeypatch.setattr(
        interpreter.InterpreterBuilder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


@pytest.fixture(autouse=True)
def quick_calls_in_the_interpreter(monkeypatch):
    """Each call of a device function patches all of `triton.language` again, which takes most of a kernel's time."""
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction

    call, called = InterpretedFunction.__call__, set()

    def patching_once(self, *args, **kwargs):
        if self in called:
            return self.rewrite()(*args, **kwargs)
        called.add(self)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", patching_once)


def raced(backend, op, args):
    return [candidate for candidate in offers(backend, op, args)[0] if candidate.raced]


def one_of_each_kind(candidates):
    """One schedule of each kernel, whole and split, shows the logic."""
    kinds = {(re.sub(r"_\d.*", "", c.name), bool(re.search(r"_k\d", c.name))): c for c in reversed(candidates)}
    return list(kinds.values())


def hold_to_contract(op, sample, backends=BACKENDS):
    """Returns the backends of the candidates that took the call."""
    ran, failures = set(), []
    for backend in backends:
        candidates = raced(backend, op, sample.args)
        if INTERPRETED and not FULL_SWEEP:  # it is slow
            candidates = one_of_each_kind(candidates)
        for candidate in candidates:
            if candidate.refusal(sample.args) is None:
                try:
                    verify(candidate, op, sample)
                    ran.add(backend)
                except Exception as error:
                    failures.append(f"{backend}/{candidate.name}: {error!r}")
    assert not failures, "\n".join(failures)
    return ran


def has_its_turn(case):
    """The interpreter is slow, so outside the full sweep it takes each case in one of the three usual dtypes."""
    if FULL_SWEEP or not INTERPRETED:
        return True
    turn = zlib.crc32(f"{case.op} {case.name}".encode()) % len(FLOATS)
    others = {each.specs[0].dtype for each in CASES if (each.op, each.name) == (case.op, case.name)}
    return FLOATS[turn] not in others or case.specs[0].dtype == FLOATS[turn]


@pytest.mark.parametrize("case", list(filter(has_its_turn, CASES)), ids=str)
def test_candidates_match_the_reference(case, device):
    if case.name == "per_row" and not ON_GPU and torch.__version__ < "2.13":
        pytest.skip("stock has only per-tensor scales on a CPU")
    ran = hold_to_contract(case.op, sample_of(case, device))
    if "triton" in BACKENDS and has_triton_kernel(case):
        assert "triton" in ran
    elif not ran:
        pytest.skip("no route through torch takes it")


@pytest.mark.parametrize("case", cases("float32"), ids=str)
def test_reference_and_shape_agree_with_stock_in_double_precision(case):
    op, args = OPS[case.op], sample_of(case, torch.device("cpu")).args
    doubles = [arg.double() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args]
    if case.op == "rms_norm":
        doubles[3] = doubles[3] or torch.finfo(torch.float32).eps
    if case.op in ("grouped_mm", "attention_backward"):  # stock has no double precision, or gets results in fp32
        expected = op.stock(*args).double()
        torch.testing.assert_close(op.reference(*args), expected, rtol=0, atol=1e-4)
    else:
        expected = op.stock(*doubles)
        torch.testing.assert_close(op.reference(*args), expected, equal_nan="relu" in case.specs)
    assert op.result_shape(*case.specs) == expected.shape


@pytest.mark.skipif(not (INTERPRETED or ON_GPU), reason="needs a GPU or the interpreter")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm_variance_holds_up_under_a_large_mean(layout, device):
    x = (torch.randn(2, 8, 96, 96, device=device) + 1000).contiguous(memory_format=layout)
    args = (x, 2, None, None, 1e-5)
    sample = Sample(OPS["group_norm"], args, synthetic=False)
    candidates = [c for backend in {"triton", "hip"} & set(BACKENDS) for c in raced(backend, "group_norm", args)]
    errors = [sample.check(c.build(sample.result, *args)(*args)).error for c in candidates if not c.refusal(args)]
    assert max(errors) < 5e-4  # E[x^2] - E[x]^2 in fp32 is off by about 0.1 here


@pytest.mark.skipif(not (INTERPRETED or ON_GPU), reason="needs a GPU or the interpreter")
def test_attention_takes_a_mask_of_the_most_negative_float(device):
    q, k, v = torch.randn(3, 1, 2, 20, 32, device=device)
    mask = torch.zeros(20, 20, device=device)
    mask[:, 15:] = mask[3] = torch.finfo(torch.float32).min
    sample = Sample(OPS["scaled_dot_product_attention"], (q, k, v, mask, 0.0, False, None, False), synthetic=False)
    assert hold_to_contract("scaled_dot_product_attention", sample, ["triton"])


@pytest.mark.parametrize("case", [c for c in CASES if c.op == "batch_norm_training" and c.specs[1]], ids=str)
def test_candidates_keep_the_statistics_that_stock_does(case, device):
    sample = sample_of(case, device)
    x, *_, weight, bias, momentum, eps = sample.args
    running = [each.clone() for each in sample.args[1:3]]
    saved = torch.native_batch_norm(x, weight, bias, *running, True, momentum, eps)[1:]
    candidates = [c for backend in BACKENDS for c in raced(backend, case.op, sample.args) if not c.refusal(sample.args)]
    assert candidates
    for candidate in candidates:
        args = OPS[case.op].copies(sample.args)
        results = candidate.build(sample.result, *args).kernel.with_statistics(*args)
        for ours, stocks in zip([*args[1:3], *results[1:]], [*running, *saved], strict=True):
            error = 1e-4 if x.dtype == torch.float32 else 2e-2
            torch.testing.assert_close(ours.float(), stocks.float(), rtol=error, atol=error)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_normalize_treats_zeros_and_tiny_vectors_as_stock_does(dtype, device):
    x = torch.randn(3, 8, device=device) * torch.tensor([[0], [1e-13], [1]], device=device)
    args = x.to(getattr(torch, dtype)), 1, 1e-12
    expected = OPS["normalize"].stock(*args)
    torch.testing.assert_close(OPS["normalize"].reference(*args).to(expected.dtype), expected, equal_nan=True)
    for candidate in (c for backend in BACKENDS for c in raced(backend, "normalize", args) if not c.refusal(args)):
        torch.testing.assert_close(candidate.build(spec(dtype, 3, 8), *args)(*args), expected, equal_nan=True)


@pytest.mark.skipif(not _private.has_grouped_mm_everywhere, reason="stock lacks it")
@pytest.mark.parametrize("ends", [[0, 0, 70], [70, 70, 70], [1, 2, 3], [17, 34, 51], [0, 0, 0]], ids=str)
def test_grouped_rows_in_any_groups(ends, device):
    """The last rows may belong to none."""
    rows, weights = torch.randn(70, 16, device=device), torch.randn(3, 16, 24, device=device)
    args = rows, weights, torch.tensor(ends, dtype=torch.int32, device=device)
    expected = OPS["grouped_mm"].stock(*args)[: ends[-1]]
    for candidate in one_of_each_kind([c for backend in BACKENDS for c in raced(backend, "grouped_mm", args)]):
        out = candidate.build(spec("float32", 70, 24), *args)(*args)
        torch.testing.assert_close(out[: ends[-1]], expected, rtol=0, atol=1e-4)


def path_cases(t="float32"):
    """Those that reach the paths which a kernel picks by its sizes."""
    for name, x in [("whole", spec(t, 2, 4, 3, 4, 6)), ("ragged", spec(t, 2, 4, 3, 5, 7))]:
        yield Case("conv3d", name, (x, spec(t, 5, 4, 2, 3, 4), None, (1, 1, 1), (1, 2, 3), (2, 2, 2), 1))
        yield Case("pad", name, (x, (0, 0, 0, 0, 2, 1), "constant", 1.5))
        yield Case("batch_norm", name, (x, *[spec(t, 4)] * 4, False, 0.1, 1e-5))
    yield Case("conv2d", "long", (spec(t, 1, 2, 3, 9), spec(t, 3, 2, 1, 33), None, (1, 1), (1, 16), (1, 1), 1))
    cropped = (3,), (4,), (2,), 1, (1,)
    yield Case("conv_transpose1d", "cropped", (spec(t, 2, 16, 9), spec(t, 16, 3, 3), spec(t, 3), *cropped))
    for name, x in [
        ("tokens", spec(t, 2, 35, 40, order=(0, 2, 1))),
        ("pixels", spec(t, 2, 4, 6, 40, order=(0, 3, 1, 2))),
    ]:
        yield Case("layer_norm", name, (x, (40,), spec(t, 40), spec(t, 40), 1e-5))
    for name, x in [("planar", spec(t, 2, 5, 2, 3, 7)), ("last", channels_last(spec(t, 2, 5, 2, 3, 7)))]:
        yield Case("interpolate", name, (x, (4, 24, 7), None, "nearest", None, None, False))


@pytest.mark.skipif(not (INTERPRETED or ON_GPU), reason="needs a GPU or the interpreter")
@pytest.mark.parametrize("case", list(path_cases()), ids=str)
def test_each_path_of_a_kernel_matches_the_reference(case, device):
    assert hold_to_contract(case.op, sample_of(case, device), ["triton"])


def local_cases(t="float32"):
    """With ragged edges, where a kernel reads beyond its own elements."""
    image, vector, heads = spec(t, 2, 6, 5, 7), spec(t, 6), spec(t, 1, 2, 21, 24)
    for name, x in [("planar", image), ("last", channels_last(image))]:
        yield Case("conv2d", name, (x, spec(t, 6, 3, 3, 3), vector, (1, 1), (1, 1), (1, 1), 2))
        yield Case("group_norm", name, (x, 3, vector, vector, 1e-5))
        yield Case("pad", name, (x, (1, 2, 0, 1), "constant", None))
        yield Case("channel_rms_norm_silu", name, (x, vector, None, 1e-12))
    plain = image, spec(t, 2, 6, 3, 3), None, (1, 1), (1, 1), (1, 1), 1
    yield Case("fused_conv", "upsampled", (*plain, (0, 1), "zeros", (2, 2), None))
    yield Case("conv_batch_norm", "", (*plain, *[spec(t, 2)] * 4, 1e-5, "relu", None))
    yield Case("conv2d", "depthwise", (image, spec(t, 6, 1, 3, 3), vector, (1, 1), (1, 1), (1, 1), 6))
    yield Case("linear", "skinny", (spec(t, 3, 21), spec(t, 6, 21), vector))
    yield Case("linear", "transposed", (spec(t, 2, 19, 21, order=(0, 2, 1)), spec(t, 6, 21), vector))
    yield Case("linear_activation", "", (spec(t, 19, 21), spec(t, 6, 21), vector, "relu"))
    yield Case("layer_norm", "", (spec(t, 5, 6), (6,), vector, vector, 1e-5))
    yield Case("normalize", "", (image, 1, 1e-12))
    yield Case("silu_and_mul", "", (spec(t, 5, 6),))
    yield Case(
        "scaled_dot_product_attention", "masked", (heads, heads, heads, spec(t, 21, 21), 0.0, False, None, False)
    )
    query, cache = spec(t, 1, 8, 1, 16), spec(t, 1, 1, 257, 16)  # the last share of the keys has only one
    yield Case("scaled_dot_product_attention", "split", (query, cache, cache, None, 0.0, False, None, True))


@pytest.mark.skipif(not (INTERPRETED or ON_GPU), reason="needs a GPU or the interpreter")
@pytest.mark.parametrize("case", list(local_cases()), ids=str)
def test_one_nan_or_infinity_spreads_no_further_than_in_stock(case, device):
    op, sample = OPS[case.op], sample_of(case, device)
    ours = [c for backend in {"triton", "hip"} & set(BACKENDS) for c in raced(backend, case.op, sample.args)]
    kinds = one_of_each_kind([c for c in ours if not c.refusal(sample.args) and not c.name.startswith("library")])
    assert kinds
    activations = sample.args[: 3 if "attention" in case.op else 1]
    for candidate, tensor, value in itertools.product(kinds, activations, ("nan", "inf")):
        element = tensor[(0 if value == "nan" else -1,) * tensor.ndim]
        before = element.item()
        element.fill_(float(value))
        spread = (
            op.reference(*sample.args).isfinite()
            & ~candidate.build(sample.result, *sample.args)(*sample.args).isfinite()
        )
        element.fill_(before)
        assert not spread.any(), (candidate.name, value)


@pytest.mark.skipif(INTERPRETED or ON_GPU, reason="the kernels run in this process")
@pytest.mark.parametrize("chosen", ["bfloat16", "float32", "not (bfloat16 or float32)"])
def test_triton_kernels_in_the_interpreter(chosen):
    pytest.importorskip("triton")
    chosen += " and not (double_precision or in_the_interpreter)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    run = subprocess.run(command, cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-5000:]
    assert int(run.stdout.splitlines()[-1].split()[0]) >= sum(map(has_triton_kernel, cases("float32"))) / 4


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases("bfloat16"), ids=str)
def test_candidates_run_on_the_current_stream(case, device):
    """The side stream is still busy when a kernel is launched: on any other, it would read stale inputs."""
    sample = sample_of(case, device)
    tensors = [arg for arg in sample.args if torch.is_tensor(arg)]
    first, original = tensors[0], tensors[0].clone()
    for candidate in (c for backend in BACKENDS for c in raced(backend, case.op, sample.args)):
        if candidate.refusal(sample.args) is None:
            kernel = candidate.build(sample.result, *sample.args)
            expected = sample.check(kernel(*sample.args))
            first.fill_(float("nan"))
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(4_000_000)
                first.copy_(original)
                out = kernel(*sample.args)
            torch.cuda.synchronize()
            assert sample.check(out).error <= 2 * expected.error, candidate.name


def huge_cases(t="bfloat16"):
    """Calls that are independent along their first dimension, whose last slices lie beyond 2**31 elements."""
    rows, images, vector = spec(t, 2**19 + 64, 4096), spec(t, 520, 64, 256, 256), spec(t, 64)
    heads = spec(t, 2**14 + 8, 8, 256, 64)
    yield Case("linear", "", (rows, spec(t, 64, 4096), vector))
    yield Case("layer_norm", "", (rows, (4096,), None, None, 1e-5))
    yield Case("rms_norm", "", (rows, (4096,), spec(t, 4096), 1e-5))
    yield Case("silu", "", (rows, False))
    yield Case("silu_and_mul", "", (rows,))
    yield Case("group_norm", "", (images, 8, vector, vector, 1e-5))
    yield Case("group_norm", "last", (channels_last(images), 8, vector, vector, 1e-5))
    yield Case("pad", "", (images, (1, 1, 1, 1), "replicate", None))
    yield Case("conv2d", "", (images, spec(t, 64, 64, 3, 3), vector, (1, 1), (1, 1), (1, 1), 1))
    yield Case("conv2d", "depthwise", (images, spec(t, 64, 1, 3, 3), vector, (1, 1), (1, 1), (1, 1), 64))
    plain = channels_last(images), spec(t, 64, 64, 3, 3), vector, (1, 1), (1, 1), (1, 1), 1
    yield Case("fused_conv", "", (*plain, (1, 1), "replicate", (1, 1), images))
    yield Case("channel_rms_norm_silu", "", (images, vector, None, 1e-12))
    yield Case("scaled_dot_product_attention", "", (heads, heads, heads, None, 0.0, True, None, False))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("case", list(huge_cases()), ids=str)
def test_own_kernels_beyond_two_billion_elements(case, device):
    from amdtune.ops import TensorSpec
    from amdtune.tuning.samples import random_args

    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    op, batch = OPS[case.op], case.specs[0].shape[0]
    args = random_args(op, case.specs, device)
    expected = op.reference(*(arg[-2:] if torch.is_tensor(arg) and len(arg) == batch else arg for arg in args))
    result = TensorSpec.contiguous(op.result_shape(*case.specs), case.specs[0].dtype)
    candidates = [c for backend in {"triton", "hip"} & set(BACKENDS) for c in raced(backend, case.op, args)]
    ours = [c for c in candidates if not c.refusal(args) and not c.name.startswith("library")]
    assert ours
    for candidate in ours:
        error = (candidate.build(result, *args)(*args)[-2:] - expected).abs().max()
        assert error <= 1e-2 * expected.abs().max(), candidate.name
    del args
    torch.cuda.empty_cache()


@pytest.mark.parametrize("case", [c for c in CASES if c.op in ("layer_norm", "rms_norm") and "32" in str(c)], ids=str)
def test_a_row_norm_in_training_saves_what_stock_does(case, device):
    sample, op = sample_of(case, device), OPS[case.op]
    expected = op.statistics(*sample.args)
    if case.op == "layer_norm":
        torch.testing.assert_close(expected, torch.native_layer_norm(*sample.args)[1:], rtol=1e-4, atol=1e-5)
    for candidate in one_of_each_kind(raced("triton", case.op, sample.args)):
        if not candidate.refusal(sample.args):
            out, *saved = candidate.build(sample.result, *sample.args).with_statistics(*sample.args)
            torch.testing.assert_close([out, *saved], [op.stock(*sample.args), *expected], rtol=1e-4, atol=1e-4)
