"""What an op family defines: spellings, key, reference, tolerance, test data and cases."""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from amdtune.ops import tokens
from amdtune.ops.family import Kin, with_free_pixels
from amdtune.ops.pieces import Piece, Share
from amdtune.ops.spec import Call, TensorSpec, describe_arg
from amdtune.ops.switches import DETERMINISTIC, REDUCED_FP32, Switch

Args: TypeAlias = tuple[Any, ...]  # an op's arguments: tensors, or the specs that stand for them, and scalars
Autocast: TypeAlias = Literal["lower", "float32", "varies"] | None
Cases: TypeAlias = Iterable[tuple[Any, ...]]  # each a name, and then the op's arguments as specs

# Errors relative to the largest element of the result: between two and four roundings of a 16-bit type.
_RTOL = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}
_TF32_RTOL = 2e-3


@dataclass(frozen=True)
class Tolerance:
    """Admits a candidate whose largest error is within `atol + rtol * max(abs(reference))`."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"the tolerance's {name} must be a number, such as 1e-3, not {value!r}")
            if not value >= 0:  # type: ignore[operator]
                raise ValueError(f"the tolerance's {name} is {value}: use a positive number, or 0 for stock only")


class Op:
    """One tunable operation. Its arguments are those of its `torch.nn.functional` form, all positional."""

    name: str
    stock: Callable[..., Tensor]
    autocast: Autocast = None
    fp32_rtol = _RTOL["float32"]
    starts_channels_last = False  # under `keep_strides=False`, whatever its input's layout
    may_return_a_slice = False  # with gaps, of a larger result
    takes_fp8 = False  # in place of the wider floats
    stock_may_lack_it = False  # on this chip. The self-test then checks the candidates all the same
    served_as: str | None = None  # another op with the same arguments, whose built-in candidates it takes
    stock_stands_in = False  # for the user's own call, in races. Its result is of no use to the user
    # Of a call's arguments, what aten's operator returns beside the result. None if no candidate may serve training.
    statistics: Callable[..., tuple[Tensor, ...]] | None = None
    statistics_dtype: Callable[..., torch.dtype]  # theirs, from the first and the last tensor's dtypes and the device

    def __init__(self, name: str, stock: Callable[..., Tensor]) -> None:
        self.name, self.stock = name, stock
        OPS[name] = self

    def takes(self, dtype: str) -> bool:
        """Whether it has cases whose first argument is of this dtype."""
        return dtype.startswith("float8") if self.takes_fp8 else dtype in _RTOL

    def reference(self, *args: Any) -> Tensor:
        """The result in higher precision."""
        wide = wide_dtype(args[0])
        return self.stock(*(arg.to(wide) if isinstance(arg, Tensor) else arg for arg in args))

    def piece(self, share: Share, *args: Any) -> Piece:
        """References are computed piece by piece, in little memory. By default the whole call is the one piece."""
        return Piece(-1, slice(0, self.result_shape(*args)[-1]), args)

    def result_shape(self, *specs: Any) -> tuple[int, ...]:
        return tuple(specs[0].shape)

    def obstacle(self, *specs: Any) -> str | None:
        """Why this call is left to stock. Stock does not see a call that borrows its family's winner,
        so whatever stock would reject in free sizes must be caught here."""
        return None if specs[0].dtype in _RTOL else f"{specs[0].dtype} is not tuned"

    def resize(self, resize: tokens.Resize, *specs: Any) -> Args:
        """The same call with other token-like sizes."""
        return specs

    def fold(self, *specs: Any) -> Args:
        """The one form that stands in the key for all the ways to write this call."""
        return specs

    def kin(self, *specs: Any) -> Kin:
        """By default, no size is free."""
        return Kin(self.fold(*specs))

    def condition(self, *args: Any) -> None:
        """Rework standard normal test data, in place, so that every argument shows in the result."""

    def switches(self, device_type: str, dtype: torch.dtype) -> list[Switch]:
        return []

    def wants_statistics(self, *args: Any) -> bool:
        """Whether they are results that these arguments ask for. A race then checks a candidate's own."""
        return False

    def flows_channels_last(self, *args: Any) -> bool:
        """Whether `keep_strides=False` wants this call's result in channels-last."""
        return False

    def work(self, *specs: Any) -> int:
        """Multiply-adds, or elements where there are none: a rough cost before anything is timed."""
        return math.prod(self.result_shape(*specs))

    def awkward_cases(self, dtype: str) -> Cases:
        """Calls that break careless kernels: ragged sizes, views, offsets and odd options."""
        return ()

    def tidy_cases(self, dtype: str) -> Cases:
        """Calls that reach the kernels which refuse every awkward one."""
        return ()


class ImageOp(Op):
    """An op on [batch, channels, *spatial] that leaves a channels-last tensor so, where the policy lets it."""

    def kin(self, *specs: Any) -> Kin:
        return with_free_pixels(*specs)

    def flows_channels_last(self, *args: Any) -> bool:
        return args[0].ndim in (4, 5) and args[0].shape[1] > 1 and args[0].stride(1) == 1


OPS: dict[str, Op] = {}


class Bound(NamedTuple):
    """A call recognised as an op."""

    op: Op
    args: Args
    obstacle: str | None = None


@dataclass(frozen=True, eq=False)
class Spelling:
    """One way to call an op. `bind` has that callable's signature, and raises TypeError at a form we do not know."""

    bind: Callable[..., Bound]
    # An operator that also returns what backward needs names the public function that drops those results.
    inside: str | None = None
    stock_only: str | None = None  # why no winner may serve it
    takes_tensor_lists: bool = False


SPELLINGS: dict[Any, Spelling] = {}
SPELLINGS_BY_ID: dict[int, Spelling] = {}  # an operator's own hash is slow Python


def spells(
    *callables: Any, inside: str | None = None, takes_tensor_lists: bool = False
) -> Callable[[Callable[..., Bound]], Callable[..., Bound]]:
    """Register the decorated binder for these callables. An aten packet stands for its default overload too."""

    def register(bind: Callable[..., Bound]) -> Callable[..., Bound]:
        for func in filter(None, callables):
            spelling = Spelling(bind, inside, takes_tensor_lists=takes_tensor_lists)
            for each in (func, getattr(func, "default", func)):
                SPELLINGS[each] = SPELLINGS_BY_ID[id(each)] = spelling
        return bind

    return register


def switches_of(op: Op, device_type: str, dtype: torch.dtype) -> list[Switch]:
    return [DETERMINISTIC, *op.switches(device_type, dtype)]


def switched(switches: Iterable[Switch]) -> tuple[tuple[str, bool | str], ...]:
    """Those that are not at their defaults, with their values."""
    return tuple([(switch.name, value) for switch in switches if (value := switch.value()) != switch.default])


def describe(op: Op, args: Args, keep_strides: bool = True, statistics: bool = False) -> Call:
    device_type, flows = args[0].device.type, not keep_strides and op.flows_channels_last(*args)
    changed = switched(switches_of(op, device_type, args[0].dtype))
    statistics = statistics or op.wants_statistics(*args)
    return Call(op.name, device_type, tuple(map(describe_arg, args)), changed, flows and not statistics, statistics)


def stock_of(call: Call) -> Callable[..., Tensor]:
    """What a candidate must beat: PyTorch's own way to the result that this call wants."""
    stock = OPS[call.op].stock
    if not call.channels_last:
        return stock
    layout = torch.channels_last if call.tensors[0].ndim == 4 else torch.channels_last_3d
    return lambda *args: stock(*args).contiguous(memory_format=layout)


def result_like(known: TensorSpec, call: Call) -> TensorSpec:
    """This call's result, in the layout that stock gave another of its family. A damaged file can claim any."""
    op = OPS[call.op]
    result = known.resized(op.result_shape(*call.args))
    is_sound = result.span == result.numel or (op.may_return_a_slice and result.span > result.numel)
    return result if is_sound else TensorSpec.contiguous(result.shape, result.dtype)


def obstacle_to(call: Call) -> str | None:
    if 0 in [size for spec in call.tensors for size in spec.shape]:
        return "a tensor is empty"
    if not all(map(math.isfinite, [arg for arg in call.args if isinstance(arg, float)])):
        return "a scalar is not finite"
    return OPS[call.op].obstacle(*call.args)


def key_of(call: Call) -> str:
    """All that changes the answer or the race, on one machine."""
    op = OPS[call.op]
    return _in_words(call, op.fold(*op.resize(tokens.bucket, *call.args)))


@functools.lru_cache(maxsize=1024)
def family_of(call: Call) -> tuple[str, tuple[int, ...]]:
    """The name of its family, which is its key without the free sizes, and those sizes."""
    fixed, sizes = OPS[call.op].kin(*call.args)
    return _in_words(call, fixed), sizes


def _in_words(call: Call, args: Args) -> str:
    words = [f"{call.op}({', '.join(map(str, args))})", *[f"{name}={on}" for name, on in call.switches]]
    return " ".join(words + ["-> channels_last"] * call.channels_last + ["-> statistics"] * call.statistics)


def default_tolerance(call: Call, result: TensorSpec) -> Tolerance:
    if result.dtype != "float32":
        return Tolerance(_RTOL.get(result.dtype, 0))
    if call.device == "cuda" and any(name.endswith("reduced_fp32") for name, _ in call.switches):
        return Tolerance(_TF32_RTOL)
    return Tolerance(OPS[call.op].fp32_rtol)


# Helpers for the op families.


def wide_dtype(tensor: Tensor) -> torch.dtype:
    reduced = REDUCED_FP32.get((tensor.device.type, "matmul"))
    return torch.float32 if tensor.dtype.itemsize < 4 and not (reduced and reduced.read()) else torch.float64


def broadcasts_to(spec: TensorSpec | Tensor | None, shape: Sequence[int]) -> bool:
    if spec is None:
        return True
    return spec.ndim <= len(shape) and all(n in (1, m) for n, m in zip(spec.shape[::-1], shape[::-1], strict=False))


def as_int(value: Any) -> int:
    if isinstance(value, Tensor):  # its value could change between two calls that look alike
        raise TypeError("a tensor in place of a number")
    return operator.index(value)


def as_float(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError("not a number")
    return float(value)


def as_ints(value: Any, length: int | None = None) -> tuple[int, ...]:
    """A sequence of ints. Given a length, one int stands for that many, as in torch."""
    values = tuple(map(as_int, value if isinstance(value, (list, tuple)) or length is None else [value]))
    return values * length if length and len(values) == 1 else values
