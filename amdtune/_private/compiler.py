"""Dynamo and Inductor. Each function imports what it needs, as importing either takes seconds."""

import contextlib
import copy
import functools
import itertools
import sys
import threading
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

__all__ = [
    "PrivateEntry",
    "compile_alone",
    "compile_with_inductor",
    "compiler_threads",
    "constant_of",
    "copy_of_graph",
    "emit",
    "failure_of_backend",
    "inductor_settings",
    "is_always",
    "is_plain_example",
    "memory_of",
    "missing_compiler",
    "names_in",
    "needs_gradients",
    "outside_the_compiler",
    "traced_pad",
    "tracing_only_while",
    "update_example",
    "value_of",
    "with_example_sizes",
    "writes_to",
    "written_inputs",
]

_torch: Any = torch
traced_pad = _torch._C._nn.pad  # what Dynamo's graph has for `F.pad`


def compile_with_inductor(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    settings: Mapping[str, Any],
    edit: Callable[[fx.GraphModule], object] | None = None,
) -> Any:
    """`edit` gets the forward and the backward graph, in aten's operators, before Inductor looks for them in its cache.

    AOTAutograd's cache is asked earlier, and would serve the code of another edit. So it is then left out.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    if edit is None:
        return compile_fx(graph, inputs, config_patches=dict(settings))

    def inner(aten_graph: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        edit(aten_graph)
        return compile_fx_inner(aten_graph, *args, **kwargs)

    with _torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(graph, inputs, inner, dict(settings))


def inductor_settings(mode: str | None) -> dict[str, Any]:
    """What a `mode` of torch.compile stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode or "default"))


def compile_alone(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """For these exact sizes, and without Dynamo."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda *args: (function(*args),), tracing_mode="fake")(*tensors)
    return compile_with_inductor(graph, list(tensors), {})  # type: ignore[no-any-return]


@contextlib.contextmanager
def outside_the_compiler() -> Iterator[None]:
    """For work on real tensors in the middle of a compilation."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with _torch._guards.tracing(None), unset_fake_temporarily():
        yield


def missing_compiler(device: torch.device) -> str | None:
    """What Inductor needs for this device, and does not find."""
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch.utils._triton import has_triton

    if device.type != "cpu":
        return None if has_triton() else "Inductor needs Triton for this GPU"
    try:
        get_cpp_compiler()
    except (OSError, RuntimeError):
        return "Inductor needs a C++ compiler for the CPU"
    return None


def compiler_threads() -> Container[threading.Thread]:
    """Those of Inductor's pool, which outlasts a compilation."""
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    return compiler.pool()._threads if compiler and compiler.pool.cache_info().currsize else ()


def failure_of_backend(error: BaseException) -> BaseException | None:
    """Without Dynamo's wrapping. None if it is the traced code that Dynamo objects to."""
    return getattr(
        error, "inner_exception", None if isinstance(error, _torch._dynamo.exc.TorchDynamoException) else error
    )


def _entry(device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return None
    return function(*args, **kwargs), torch.empty(0, device=device)  # so that there always is a graph


class _Interruption(BaseException):
    """Dynamo cleans up after it as after Ctrl-C, and does not take it for a fault of the traced code."""


@contextlib.contextmanager
def tracing_only_while(may_go_on: Callable[[], bool], error: type[Exception]) -> Iterator[None]:
    """Dynamo asks before each op that it traces on this thread. If the answer is no, `error` is raised here."""
    from torch._dynamo.output_graph import SubgraphTracer

    tracer: Any = SubgraphTracer
    create_node, thread = tracer.create_node, threading.get_ident()

    def ask_first(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread and not may_go_on():
            raise _Interruption
        return create_node(*args, **kwargs)

    tracer.create_node = ask_first
    try:
        yield
    except _Interruption:
        raise error from None
    finally:
        tracer.create_node = create_node


@contextlib.contextmanager
def _comparing_tensors_with_strings() -> Iterator[None]:
    """They are never equal, but the Dynamo of torch 2.11 ends its graph there. Wan's VAE marks its cache with one."""
    from torch._dynamo.variables import ConstantVariable, TensorVariable

    tensor: Any = TensorVariable
    call_method = tensor.call_method

    def compare_first(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_with_constant = name == "__eq__" and self.class_type is Tensor and args[0].is_python_constant()
        if is_with_constant and type(args[0].as_python_constant()) is str:
            return ConstantVariable.create(False)
        return call_method(self, tx, name, args, kwargs)

    tensor.call_method = compare_first
    try:
        yield
    finally:
        tensor.call_method = call_method


class PrivateEntry:
    """A way into Dynamo that shares nothing with the program's own use of it.

    Dynamo keeps compiled code and its limits by code object, and what it learns of sizes by the code's name. This has
    both of its own, and the function is traced as a part of it. Neither method ever runs the function eagerly.
    """

    _numbers = itertools.count()

    def __init__(self, backend: Callable[..., Any], device: torch.device, any_size: bool) -> None:
        """Without `any_size`, the first code is for exact sizes. Later code leaves open those that have changed."""
        code = _entry.__code__.replace(co_name=f"amdtune_entry_{next(self._numbers)}")
        self._function = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__, "torch": torch})
        self._backend, self._device, self._dynamic = backend, device, any_size or None
        self.look_up: Callable[..., tuple[Any, ...] | None] = lambda *_: None  # runs compiled code, if any fits

    def compile(self, function: Callable[..., Any], args: Any, kwargs: Any) -> object:
        """As one graph, and then run that."""
        stand_ins = {id(each): each.detach() for each in (*args, *kwargs.values()) if _is_a_plain_view(each)}
        args = tuple(stand_ins.get(id(each), each) for each in args)
        kwargs = {name: stand_ins.get(id(each), each) for name, each in kwargs.items()}
        self.look_up = functools.partial(_torch._dynamo.run(self._function), self._device)
        with (
            _torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, specialize_float=True, suppress_errors=False),
            _torch.fx.experimental._config.patch(use_duck_shape=False),  # or code for a square image needs squares
            _comparing_tensors_with_strings(),
        ):
            compiled = torch.compile(self._function, backend=self._backend, fullgraph=True, dynamic=self._dynamic)
            return compiled(self._device, function, args, kwargs)


def _is_a_plain_view(value: Any) -> bool:
    """Code that is compiled for one has guards on its base, and serves no tensor that is not a view."""
    return type(value) is Tensor and value._base is not None and not (value.requires_grad or vars(value))


# The nodes of a graph. Dynamo and AOTAutograd keep a node's example under different names.


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def is_plain_example(value: Any) -> bool:
    """Whether it stands for a dense tensor of no subclass, whose sizes do not depend on data."""
    if type(value) is not _torch._subclasses.FakeTensor or value.layout != torch.strided or value.is_nested:
        return False
    return None not in map(_hint, (*value.shape, *value.stride()))


def with_example_sizes(value: Tensor) -> Tensor:
    """A meta tensor with the sizes that a symbolic one has in this call. Asking adds no guard."""
    shape, strides = list(map(_hint, value.shape)), list(map(_hint, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


def constant_of(arg: Any) -> float | None:
    """The number that a node's argument is. With dynamic shapes a model's floats are symbols, and this guards one."""
    value = value_of(arg) if isinstance(arg, fx.Node) else arg
    if isinstance(value, torch.SymFloat) and value.node.has_hint() and arg.target == "item":
        return float(value)
    return value if type(value) in (int, float) else None


def is_always(claim: Any) -> bool:
    """Of symbolic sizes. Asking adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(claim)


def memory_of(value: Tensor) -> int:
    """The same for all the views of one example."""
    return int(value.untyped_storage()._cdata)


def writes_to(value: Tensor) -> int:
    """How often the whole graph changes an example, through any view. One made in inference mode does not tell."""
    return 2**31 if value.is_inference() else value._version


def emit(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, with its example."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    update_example(node)
    return node


def update_example(node: fx.Node) -> None:
    """From those of its arguments."""
    from torch._dispatch.python import enable_python_dispatcher

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    source = node.all_input_nodes[0]
    fake_mode = value_of(source).fake_mode  # Dynamo gives a backend another than it traced with
    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        node.meta["example_value" if "example_value" in source.meta else "val"] = function(*args, **kwargs)


def names_in(graph: fx.GraphModule) -> set[str]:
    """Of the functions and methods that it calls, without leading underscores."""
    targets = (node.target for node in graph.graph.nodes if node.op.startswith("call_"))
    return {getattr(target, "__name__", str(target)).lstrip("_") for target in targets}


def needs_gradients(graph: fx.GraphModule) -> bool:
    """Whether anything that it computes does."""
    values = [value_of(node) for node in graph.graph.nodes if node.op.startswith("call_")]
    tensors = [each for each in _torch.utils._pytree.tree_leaves(values) if isinstance(each, Tensor)]
    return any(tensor.grad_fn is not None for tensor in tensors)


def written_inputs(graph: fx.GraphModule) -> set[int]:
    """The places of those that Dynamo saw change, through any view. It misses batch norm's running statistics."""
    tensors = {node: value for node in graph.graph.nodes if is_plain_example(value := value_of(node))}
    written = {
        tensor.untyped_storage()._cdata for tensor in tensors.values() if not tensor.is_inference() and tensor._version
    }
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return {place for place, node in inputs if node in tensors and tensors[node].untyped_storage()._cdata in written}


def copy_of_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """Inductor changes the one that it is given."""
    return fx.GraphModule(graph, copy.deepcopy(graph.graph))
