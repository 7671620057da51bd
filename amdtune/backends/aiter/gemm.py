"""aiter's products. All of them take the second operand as a weight, [N, K]."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from amdtune.backends import operands
from amdtune.backends.aiter import configs
from amdtune.backends.aiter.adapters import INSTINCT, WITH_ASSEMBLY, Adapter
from amdtune.backends.aiter.release import Function, Release
from amdtune.backends.candidate import Kernel
from amdtune.kernels.chip import Chip, cdiv
from amdtune.kernels.views import is_contiguous
from amdtune.ops import Args, TensorSpec
from amdtune.ops.cases import Case, spec

SERVES = ("linear", "matmul", "scaled_mm")
Config = dict[str, Any] | None
_ROWS_PER_BLOCK = 4  # of LLMM1, which leaves any rows after the last whole block unwritten
_WHOLE_WAVES = (512, 1024, 2048, 4096, 8192)  # LLMM1 has a wave for each 512 of K, and sums only a power of two of them


def _is_vector(bias: TensorSpec | None, length: int) -> bool:
    return bias is not None and bias.shape == (length,) and is_contiguous(bias) and not bias.offset


def _as_linear(
    product: Callable[[Tensor, Tensor, Tensor | None], Tensor], result: TensorSpec, fuses_bias: bool
) -> Kernel:
    def run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = product(x.reshape(-1, x.shape[-1]), weight, bias if fuses_bias else None).view(result.shape)
        return out if fuses_bias else operands.add_bias(out, bias)

    return run


# Triton


def _why_not_triton(_: Chip, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> str | None:
    if 0 in (*x.strides, *weight.strides):  # the kernel tells the compiler that every stride is positive
        return "an operand is broadcast"
    return operands.why_not_alike(x, weight) or operands.why_not_half(x)


def _linear(config: Config, function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    gemm = function.load()  # its result is bf16 unless it is told otherwise
    product = lambda x, weight, bias: gemm(x, weight, bias, dtype=x.dtype, config=config)  # noqa: E731
    return _as_linear(product, result, _is_vector(specs[2], result.shape[-1]))


def _matmul(config: Config, function: Function, chip: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    linear = _linear(config, function, chip, result, *specs)
    return lambda a, b, bias: linear(a, b.t(), bias)


def _why_not_batched(_: Chip, a: TensorSpec, b: TensorSpec, bias: TensorSpec | None) -> str | None:
    return operands.why_not_batched(a, b)


def _batched(config: Config, function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    gemm = function.load()

    def run(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        out = gemm(a.flatten(0, -3), b.mT.flatten(0, -3), dtype=a.dtype, config=config)
        return operands.add_bias(out.view(result.shape), bias)

    return run


def why_not_scaled(_: Chip, *specs: Any) -> str | None:
    a, b, _, _, bias, _, out_dtype, _ = specs
    if out_dtype == "torch.float32" or (bias and not _is_vector(bias, b.shape[1])):
        return "it needs a 16-bit result, and a dense vector as any bias"
    return "an operand is broadcast" if 0 in (*a.strides, *b.strides) else None


def dense_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels read a scale for each row and column, however many there are."""
    return scale_a.reshape(-1, 1).expand(a.shape[0], 1).contiguous(), scale_b.reshape(1, -1).expand(
        1, b.shape[1]
    ).contiguous()


def _scaled(config: Config, function: Function, *_: Any) -> Kernel:
    gemm = function.load()
    return lambda a, b, scale_a, scale_b, bias, _, dtype, __: gemm(
        a, b.t(), *dense_scales(a, b, scale_a, scale_b), bias, dtype=dtype, config=config
    )


class TritonGemm(NamedTuple):
    folder: str  # below `gemm`, where releases from 0.1.10 keep it. Older ones are flat
    name: str  # of both the module and the function
    kernel: str
    config_name: str

    def places(self, package: str, function: str) -> list[str]:
        return [f"{package}.gemm.{self.folder}.{self.name}:{function}", f"{package}.{self.name}:{function}"]

    def schedules(self, rows: int, inner: int, chip: Chip, release: Release) -> dict[str, Config]:
        """By the end of a candidate's name. None is the release's own choice, where it has one for the chip."""
        if release.ships_config(self.config_name, chip.arch):
            return {"": None}
        kernel = release.function(
            *self.places("ops.triton._triton_kernels", self.kernel), *self.places("ops.triton", self.kernel)
        )
        parameters = kernel.parameters if kernel else ()
        return {f":{tile}": configs.gemm_config(tile, inner, parameters) for tile in configs.gemm_tiles(chip, rows)}


_PLAIN = TritonGemm("basic", "gemm_a16w16", "_gemm_a16_w16_kernel", "GEMM-A16W16")
_BATCHED = TritonGemm("batched", "batched_gemm_bf16", "_batched_gemm_bf16_kernel", "BATCHED_GEMM-A16W16")
SCALED = TritonGemm("basic", "gemm_a8w8", "_gemm_a8w8_kernel", "GEMM-A8W8")


def _triton_adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    a, family, rows = specs[0], "triton", math.prod(specs[0].shape[:-1])
    gemm: TritonGemm
    refusal: Callable[..., str | None]
    kernel: Callable[..., Kernel]
    if op == "scaled_mm":
        gemm, refusal, kernel = SCALED, why_not_scaled, _scaled
    elif specs[1].ndim > 2:
        gemm, refusal, kernel, family, rows = _BATCHED, _why_not_batched, _batched, "triton_batched", a.shape[-2]
    else:
        gemm, refusal, kernel = _PLAIN, _why_not_triton, _linear if op == "linear" else _matmul
    places = gemm.places("ops.triton", gemm.name)
    for suffix, config in gemm.schedules(rows, a.shape[-1], chip, release).items():
        yield Adapter(op, family + suffix, places, refusal, partial(kernel, config))


# Compiled. None of these reads a stride.


def _why_not_dense(x: TensorSpec, weight: TensorSpec) -> str | None:
    if not (is_contiguous(x) and is_contiguous(weight)):
        return "an operand is not dense"
    return operands.why_not_alike(x, weight) or operands.why_not_half(x) or operands.why_unaligned(x, weight)


def _why_not_assembly(_: Chip, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> str | None:
    if x.dtype != "bfloat16":  # its own check lets fp16 through, to kernels that read bf16
        return "it takes only bfloat16"
    if any(n % 64 for n in weight.shape):
        return "N or K is not a multiple of 64"
    # It may split K whatever it is asked, and has a counter for each of 1024 tiles, the smallest 32 by 64.
    if cdiv(math.prod(x.shape[:-1]), 32) * (weight.shape[0] // 64) > 1024:
        return "the result has too many tiles"
    return _why_not_dense(x, weight)


def _why_old_assembly(release: Release, _: Function) -> str | None:
    is_safe = release.function("ops.gemm_op_a16w16:_get_semaphore_workspace_keyed")
    return None if is_safe else "before aiter 0.1.16 all streams share its counters, which can deadlock"


def _outside_graphs(kernel: Kernel) -> Kernel:
    """A graph gets stock in the kernel's place."""
    stock_has_run = False

    def run(*args: Any) -> Tensor:
        nonlocal stock_has_run
        if torch.cuda.is_current_stream_capturing():
            return F.linear(*args)
        if not stock_has_run:  # its library cannot start during a capture
            F.linear(*args)
            stock_has_run = True
        return kernel(*args)

    return run


def _assembly(may_be_captured: bool, function: Function, _: Chip, result: TensorSpec, *specs: Any) -> Kernel:
    gemm = function.load()

    def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty((x.shape[0], weight.shape[0]))
        gemm(x, weight, out, bias=bias)  # with splitK=1 it would get no counters, and might split all the same
        return out

    kernel = _as_linear(product, result, _is_vector(specs[2], result.shape[-1]))
    return kernel if may_be_captured else _outside_graphs(kernel)


def _why_not_skinny4(_: Chip, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> str | None:
    # It steps back to fit its last tile of up to 7 columns, which would start before a smaller weight.
    if math.prod(x.shape[:-1]) > 4 or weight.shape[0] <= 8:
        return "it needs up to 4 rows, and N above 8"
    return _why_not_dense(x, weight) or operands.why_not_vectors(x, weight.shape[1])


def _why_not_skinny16(chip: Chip, x: TensorSpec, weight: TensorSpec, _: TensorSpec | None) -> str | None:
    """Only the sizes at which aiter itself chooses this kernel."""
    rows, (outer, inner) = math.prod(x.shape[:-1]), weight.shape
    longest = 9216 if rows <= 4 else 5120 if rows <= 8 else 256
    if rows > 16 or outer > chip.cus * (2 if rows == 1 else 1) or inner > longest:
        return "the product is not skinny enough"
    return _why_not_dense(x, weight) or operands.why_not_vectors(x, inner)


def _why_not_one_row(_: Chip, x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> str | None:
    outer, inner = weight.shape
    if x.numel != inner or outer % _ROWS_PER_BLOCK or inner not in _WHOLE_WAVES:
        return f"it needs one row, N a multiple of {_ROWS_PER_BLOCK} and K a power of two from 512 to 8192"
    return _why_not_dense(x, weight)


def _skinny(function: Function, chip: Chip, result: TensorSpec, *_: Any) -> Kernel:
    gemm, shape = function.load(), (math.prod(result.shape[:-1]), result.shape[-1])
    scalars = (_ROWS_PER_BLOCK,) if function.name == "LLMM1" else (shape[0], chip.cus)

    def product(x: Tensor, weight: Tensor, _: Tensor | None) -> Tensor:
        out = x.new_empty(shape)
        gemm(weight, x, out, *scalars)  # the weight comes first
        return out

    return _as_linear(product, result, fuses_bias=False)


def _assembly_adapter(release: Release) -> Adapter:
    # In a release without this function, a replay can meet a counter that was never reset, and spin for good.
    may_be_captured = release.function("ops.gemm_op_a16w16:_get_captured_semaphore_workspace") is not None
    places, kernel = ["ops.gemm_op_a16w16:gemm_a16w16_asm"], partial(_assembly, may_be_captured)
    return Adapter("linear", "asm", places, _why_not_assembly, kernel, WITH_ASSEMBLY, _why_old_assembly)


_SKINNY = [
    Adapter("linear", "skinny4", ["ops.custom:wvSpltK"], _why_not_skinny4, _skinny, INSTINCT),
    Adapter("linear", "skinny16", ["ops.custom:wv_splitk_small_fp16_bf16"], _why_not_skinny16, _skinny, INSTINCT),
    Adapter("linear", "one_row", ["ops.custom:LLMM1"], _why_not_one_row, _skinny, INSTINCT),
]


# A decoder's sizes: wider than the chip, and too long for the input to stay in LDS.
CASES = [
    Case("linear", name, (spec(dtype, rows, inner), spec(dtype, outer, inner), None))
    for dtype in ("float16", "bfloat16")
    for name, rows, outer, inner in [("long_result", 1, 10244, 1024), ("long_rows", 4, 333, 11008)]
]


def adapters(op: str, specs: Args, chip: Chip, release: Release) -> Iterator[Adapter]:
    yield from _triton_adapters(op, specs, chip, release)
    if op == "linear":
        yield _assembly_adapter(release)
        yield from _SKINNY
