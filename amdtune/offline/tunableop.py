"""TunableOp's untuned and results CSVs, read as calls.

Its sizes are BLAS's: column-major, with the operands swapped. So its `m` is torch's N and its `n` is torch's M,
and the first letter and `lda` describe torch's second operand.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from amdtune.cache.file import MAX_LINE_BYTES, BadLine
from amdtune.offline.inventory import NotOurs, why_invalid
from amdtune.ops import Call, TensorSpec

ANY_DEVICE = ""

_MOST_HEADS = 128

_DTYPES = {"float": "float32", "tf32": "float32", "double": "float64", "Half": "float16", "BFloat16": "bfloat16"}
_DTYPES |= {f"Float8_{form}": f"float8_{form}" for form in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")}
_DTYPE = r"Float8_[a-z0-9]+|[^_]+"
_NAME = re.compile(rf"(?P<kind>\w+?)TunableOp_(?P<a>{_DTYPE})(_(?P<b>{_DTYPE})_(?P<out>{_DTYPE}))?_[NT][NT]")
_N = r"\d{1,18}"
_PARAMETERS = re.compile(
    rf"(?P<b_order>[nt])(?P<a_order>[nt])_(?P<n>{_N})_(?P<m>{_N})_(?P<k>{_N})(_B_(?P<batch>{_N}))?"
    rf"(_ld_(?P<b_pitch>{_N})_(?P<a_pitch>{_N})_{_N})?(_rw_(?P<row_wise>[01]))?(_bias_(?P<bias>\w+))?",
    re.ASCII,
)


def read(path: Path, complain: Callable[[BadLine], None]) -> Counter[Call]:
    """Raises OSError or NotOurs. Each row that cannot be used goes to `complain`."""
    calls: Counter[Call] = Counter()
    bad_lines, recognised = [], False
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        for number, text in enumerate(stream, 1):
            try:
                if len(text) > MAX_LINE_BYTES:
                    raise ValueError(f"the line is longer than {MAX_LINE_BYTES} bytes")
                cells = [cell.strip() for cell in next(csv.reader([text], skipinitialspace=True))]
                if any(cells):
                    recognised |= cells[0] == "Validator" or "TunableOp_" in cells[0]
                    calls.update(() if cells[0] == "Validator" else _calls_in(cells))
            except (ValueError, csv.Error) as error:
                bad_lines.append(BadLine(path, number, str(error)))
    if not recognised:
        raise NotOurs(f"{path} is neither a results file nor one of TunableOp's CSVs")
    for bad_line in bad_lines:
        complain(bad_line)
    return calls


def other_origins(call: Call) -> Iterator[Call]:
    """The other calls that TunableOp writes down in the same row as this one."""
    if call.op == "scaled_mm":
        return
    a, b, bias = call.tensors[0], call.tensors[1], call.args[2]
    if a.ndim == 2 and bias is None:  # where torch cannot fuse a bias, it adds it apart
        columns = b.shape[0 if call.op == "linear" else 1]
        yield replace(call, args=(a, b, TensorSpec.contiguous([columns], a.dtype)))
    elif a.ndim == 3:  # torch folds [batch, heads] into one dimension
        batch = a.shape[0]
        are_apart = all(each.strides[0] == max(each.strides) for each in (a, b))  # or only a batch of one would fold
        for heads in {batch, *(n for n in range(1, _MOST_HEADS + 1) if are_apart and batch % n == 0)}:
            yield replace(call, args=(_with_heads(a, heads), _with_heads(b, heads), None))


def _calls_in(cells: list[str]) -> list[Call]:
    name, given = _NAME.fullmatch(cells[0]), len(cells) > 1 and _PARAMETERS.fullmatch(cells[1])
    if not name or name["kind"] not in ("Gemm", "GemmAndBias", "GemmStridedBatched", "ScaledGemm"):
        raise ValueError(f"{cells[0][:80]!r} is not one of TunableOp's GEMMs, followed by a comma")
    if not given or (name["kind"] == "GemmStridedBatched") != bool(given["batch"]):
        raise ValueError(f"the sizes after {cells[0][:80]} are missing or malformed")
    m, n, k = (int(given[size]) for size in "mnk")
    a = _matrix(m, k, given["a_order"], given["a_pitch"], _dtype(name["a"]))
    b = _matrix(k, n, given["b_order"], given["b_pitch"], _dtype(name["b"] or name["a"]))
    switches = (("cuda.matmul.reduced_fp32", name["a"] == "tf32"),) if a.dtype == "float32" else ()
    bias = TensorSpec.contiguous([n], a.dtype) if name["kind"] == "GemmAndBias" else None
    if name["kind"] == "ScaledGemm":
        shapes = ([m, 1], [1, n]) if given["row_wise"] == "1" else ([], [])
        bias = None if given["bias"] in (None, "None") else TensorSpec.contiguous([n], _dtype(given["bias"]))
        args = a, b, *(TensorSpec.contiguous(shape, "float32") for shape in shapes), bias, None
        # The file does not say whether the sums were fast ones.
        calls = [Call("scaled_mm", ANY_DEVICE, (*args, f"torch.{_dtype(name['out'])}", fast)) for fast in (False, True)]
    elif given["batch"]:
        calls = [
            Call("matmul", ANY_DEVICE, (*(_batched(each, int(given["batch"])) for each in (a, b)), None), switches)
        ]
    elif given["b_order"] == "t":
        calls = [Call("linear", ANY_DEVICE, (a, TensorSpec((n, k), b.strides[::-1], b.dtype), bias), switches)]
    else:
        calls = [Call("matmul", ANY_DEVICE, (a, b, bias), switches)]
    if cause := why_invalid(calls[0]):
        raise ValueError(cause)
    return calls


def _dtype(name: str | None) -> str:
    name = {"Float": "float"}.get(name or "", name)  # a bias has the name of torch's scalar type
    if name not in _DTYPES:
        raise ValueError(f"the dtype {name} is not tuned")
    return _DTYPES[name]


def _matrix(rows: int, columns: int, order: str, leading: str | None, dtype: str) -> TensorSpec:
    """Seen from torch, "n" is row-major."""
    runs, run_length = (rows, columns) if order == "n" else (columns, rows)
    pitch = run_length if leading is None or runs == 1 else int(leading)
    if pitch < run_length:
        raise ValueError(f"a leading dimension of {pitch} is less than the {run_length} elements that it spans")
    return TensorSpec((rows, columns), (pitch, 1) if order == "n" else (1, pitch), dtype)


def _batched(matrix: TensorSpec, batch: int) -> TensorSpec:
    """The row has no batch stride. A pitch with room for the whole batch is that of heads cut from one projection."""
    (_, run_length), (pitch, runs) = sorted(zip(matrix.strides, matrix.shape, strict=True))
    step = run_length if pitch == batch * run_length and batch > 1 else max(pitch * runs, run_length)
    return TensorSpec((batch, *matrix.shape), (step, *matrix.strides), matrix.dtype)


def _with_heads(matrices: TensorSpec, heads: int) -> TensorSpec:
    sample = heads, *matrices.shape[1:]
    step = max(size * stride for size, stride in zip(sample, matrices.strides, strict=True))
    return TensorSpec((matrices.shape[0] // heads, *sample), (step, *matrices.strides), matrices.dtype)
