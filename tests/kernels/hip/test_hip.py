"""The HIP kernels' logic: for AMD's chips on a CPU, and on the GPU if there is one."""

import itertools

import pytest
import torch

from amdtune.backends import hip
from amdtune.kernels.chip import amd_chip
from amdtune.kernels.hip import runtime
from amdtune.ops import OPS, TensorSpec
from amdtune.ops.attention import ATTENTION
from amdtune.ops.cases import Case, cases, in_channels_last, spec
from amdtune.tuning.samples import Sample, empty_args, random_args
from tests.contract import sample_of, verify
from tests.kernels.hip import hip_cases
from tests.kernels.hip.hip_cases import DTYPES, all_cases, own_cases, programs_of, results_of
from tests.kernels.hip.on_cpu import CPU, on_cpu  # noqa: F401
from tests.platforms import FULL_SWEEP

# One chip for each way to multiply, and the types that it has a way of its own for.
UNITS = [*itertools.product(["gfx1100", "gfx1201", "gfx942", "gfx1030"], DTYPES[:2]), ("gfx1030", "float32")]


def hold_to_contract(candidates, case, sample, results=None):
    for candidate, sample.result in itertools.product(candidates, results or results_of(case)):
        assert verify(candidate, case.op, sample).checks


@pytest.mark.parametrize(("arch", "dtype"), UNITS)
def test_each_way_to_multiply(on_cpu, arch, dtype):  # noqa: F811
    case = hip_cases.several_tiles(dtype)
    sample = sample_of(case, CPU)
    largest, *_ = on_cpu(arch, case.op, sample.args)
    hold_to_contract([largest], case, sample, [results_of(case)[dtype == "float16"]])


def logic_cases():
    if FULL_SWEEP:
        return [(arch, case) for arch, dtype in UNITS for case in all_cases(dtype)]
    rows = [case for case in cases("bfloat16") if case.op in hip.OFFERS and not case.op.startswith(("conv", "scaled"))]
    return [
        *(("gfx1100", case) for case in [*hip_cases.convolutions("bfloat16"), *hip_cases.attentions("bfloat16")]),
        *(("gfx942", case) for case in [*rows, *hip_cases.norms("bfloat16"), *hip_cases.resamplings("bfloat16")]),
        *(("gfx1100", case) for case in cases("float16", "float32") if case.name == "long_groups"),
    ]


@pytest.mark.parametrize(("arch", "case"), logic_cases(), ids=str)
def test_logic_on_a_cpu(on_cpu, arch, case):  # noqa: F811
    sample = sample_of(case, CPU)
    candidates = on_cpu(arch, case.op, sample.args)
    if not candidates and case not in own_cases(case.specs[0].dtype):
        pytest.skip("no HIP kernel takes it")
    assert candidates
    hold_to_contract(candidates if FULL_SWEEP else candidates[:1], case, sample)


@pytest.mark.gpu
@pytest.mark.usefixtures("however_small")
@pytest.mark.parametrize("case", [case for dtype in DTYPES for case in all_cases(dtype)], ids=str)
def test_logic_on_the_gpu(case, device):
    sample = sample_of(case, device)
    candidates = [each for each in hip.candidates(case.op, sample.args) if not each.refusal(sample.args)]
    if not candidates:
        pytest.skip("no HIP kernel takes it")
    hold_to_contract(candidates, case, sample)


def huge_cases(t="bfloat16"):
    """One image, so that offsets pass 2**31 within it. Each output depends only on inputs close by."""
    video = spec(t, 1, 128, 17, 1024, 1000)
    for name, x in [("planar", video), ("last", in_channels_last(video))]:
        yield hip_cases.conv(name, x, spec(t, 128, 128, 1, 3, 3), padding=(0, 1, 1))
        yield Case("pad", name, (x, (1, 1, 1, 1, 0, 0), "replicate", None))


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("case", list(huge_cases()), ids=str)
def test_one_video_beyond_two_billion_elements(case, device):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    op = OPS[case.op]
    x, *others = args = random_args(op, case.specs, device)
    expected = op.reference(x[:, :, -1:], *others)
    for candidate in hip.candidates(case.op, args):
        kernel = candidate.build(case.specs[0].resized(op.result_shape(*case.specs)), *args)
        assert (kernel(*args)[:, :, -1:] - expected).abs().max() <= 1e-2 * expected.abs().max()
    del x, args
    torch.cuda.empty_cache()


@pytest.mark.parametrize("poison", ["nan", "inf"])
def test_a_convolution_spreads_a_bad_value_only_over_its_window(on_cpu, poison):  # noqa: F811
    """The first channel stands in for those past the last, and the last pixel for those past the result's end."""
    case = next(hip_cases.convolutions("bfloat16"))
    sample = sample_of(case, CPU)
    sample.args[0][0, 0, -1, -1] = sample.args[1][-1, 0, 1, 1] = float(poison)
    candidate = on_cpu("gfx1100", case.op, sample.args)[0]
    out, expected = candidate.build(sample.result, *sample.args)(*sample.args), OPS[case.op].reference(*sample.args)
    assert torch.equal(out.isnan(), expected.isnan())
    assert torch.equal(out.isinf(), expected.isinf())


def test_attention_with_a_mask_of_the_most_negative_number_and_a_nan(on_cpu):  # noqa: F811
    query, key, value = torch.randn(3, 1, 1, 5, 288).bfloat16()
    mask = torch.zeros(5, 5).bfloat16()
    mask[:, 3:] = mask[1] = torch.finfo(mask.dtype).min
    query[..., 2, 7] = value[..., 0, 9] = float("nan")
    args = query, key, value, mask, 0.0, False, None, False
    (candidate,) = on_cpu("gfx1100", ATTENTION.name, args)
    out = candidate.build(TensorSpec.of(query), *args)(*args)
    torch.testing.assert_close(out.float(), ATTENTION.reference(*args).float(), rtol=0, atol=0.02, equal_nan=True)


@pytest.mark.gpu
def test_attention_over_many_keys_in_fp16(device):
    """Each key's share is subnormal, and the sum of the values is too large."""
    query, key = torch.zeros(1, 1, 9000, 512, device=device).half(), torch.randn(1, 1, 70001, 512, device=device).half()
    args = query, key, key + 100, None, 0.0, False, None, False
    (candidate,) = hip.candidates(ATTENTION.name, args)
    out = candidate.build(TensorSpec.of(query), *args)(*args)
    assert (out - args[2].float().mean(-2)).abs().max() < 0.07


def test_channels_last_group_norm_under_a_large_mean(on_cpu):  # noqa: F811
    x = (torch.randn(2, 8, 48, 48) + 1000).contiguous(memory_format=torch.channels_last)
    args = x, 2, None, None, 1e-5
    (candidate,) = on_cpu("gfx1100", "group_norm", args)
    out, *statistics = candidate.build(TensorSpec.of(x), *args).with_statistics(*args)
    assert Sample(OPS["group_norm"], args, synthetic=False).check(out).error < 5e-4
    torch.testing.assert_close(statistics, list(OPS["group_norm"].statistics(x.double(), *args[1:])), check_dtype=False)


@pytest.mark.usefixtures("however_small")
@pytest.mark.parametrize("layout", [lambda x: x, in_channels_last], ids=["planar", "last"])
def test_a_new_size_compiles_nothing(layout):
    def programs(batch, height, width):
        x = layout(spec("float16", batch, 320, height, width))
        calls = [
            hip_cases.conv("", x, spec("float16", 640, 320, 3, 3), padding=(1, 1)),
            Case("group_norm", "", (x, 32, None, None, 1e-5)),
            Case("pad", "", (x, (1, 1, 1, 1), "replicate", None)),
            Case("interpolate", "", (x, (2 * height, 2 * width), None, "nearest", None, None, False)),
            hip_cases.attention("", *[spec("float16", batch, 1, height * width, 512)] * 2),
        ]
        return programs_of("gfx1100", calls)

    first = programs(1, 64, 64)
    assert len(first) >= 6
    assert [programs(*size) for size in [(1, 125, 93), (3, 26, 38), (1, 9, 7), (2, 1024, 1024)]] == [first] * 4


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (next(case for case in cases("float16") if case.name == "grouped_view"), "groups"),
        (hip_cases.conv("", spec("float16", 1, 64, 999), spec("float16", 64, 64, 31)), "too long"),
        (hip_cases.conv("", spec("float16", 1, 64, 99, 99), spec("bfloat16", 64, 64, 3, 3)), "dtype"),
        (hip_cases.conv("", spec("float16", 1, 8, 2**16, 2**15), spec("float16", 8, 8, 1, 1)), "too large"),
        (Case("pad", "", (spec("float16", 1, 1, 2**16, 2**15), (1, 1), "replicate", None)), "too large"),
        (hip_cases.attention("", *[spec("float16", 1, 1, 2**20 + 1, 512)] * 2), "too large"),
        (hip_cases.attention("", *[spec("float32", 1, 1, 99, 512)] * 2), "16-bit"),
        (hip_cases.attention("", *[spec("float16", 1, 1, 99, 256)] * 2), "wide heads"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.op,
)
@pytest.mark.usefixtures("however_small")
def test_what_a_kernel_cannot_do_is_refused(case, reason):
    args = empty_args(case.specs, torch.device("meta"))
    refusals = [each.refusal(args) for each in hip.candidates_on(amd_chip(CPU, "gfx1100", 48), case.op, args, "")]
    assert refusals
    assert all(reason in each for each in refusals)


def test_code_objects_are_cached_and_a_damaged_one_is_compiled_again(monkeypatch, tmp_path):
    class Counting:
        version, compiles = "1", 0

        def compile(self, source, arch):
            self.compiles += 1
            return f"{source} for {arch}".encode()

    compiler = Counting()
    monkeypatch.setattr(runtime, "compiler", lambda: compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert runtime.code_object("a", "gfx942") == runtime.code_object("a", "gfx942") == b"a for gfx942"
    (entry,) = (tmp_path / "amdtune" / "hip").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert (runtime.code_object("a", "gfx942"), compiler.compiles) == (b"a for gfx942", 2)
