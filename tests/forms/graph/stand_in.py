"""A CPU that records and replays as a GPU does: a replay repeats the operators on the same memory, and no Python."""

import contextlib
import weakref
from typing import Any, NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from amdtune import _private
from amdtune.forms.graph.gpu import Gpu

needs_a_dynamo_that_ignores_it = pytest.mark.skipif(
    not hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals"),
    reason="the stand-in records through a dispatch mode, under which this torch's compiled code fails its guards",
)


class Address(NamedTuple):
    """As a kernel has it. It does not keep the memory alive."""

    storage: tuple[Any, ...]
    dtype: torch.dtype
    layout: tuple[Any, ...]

    @classmethod
    def of(cls, tensor):
        storage, layout = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
        return cls((storage.data_ptr(), tensor.device, storage.nbytes()), tensor.dtype, layout)

    def tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(
            torch._C._construct_storage_from_data_pointer(*self.storage), *self.layout
        )


def tensors_at(addresses):
    def is_address(each):
        return isinstance(each, Address)

    return tree_map(lambda each: each.tensor() if is_address(each) else each, addresses, is_leaf=is_address)


class Recording(_private.QuietDispatchMode):
    """Unlike a GPU, it does the work while it records, and so leaves out the first replay."""

    def __init__(self):
        super().__init__()
        self.launches, self.memory, self.recording = [], [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if self.recording:
            with _private.without_function_modes():
                self.note(func, tree_map_only(torch.Tensor, Address.of, (args, kwargs or {})), (args, kwargs), result)
        return result

    def note(self, func, addresses, arguments, result):
        old = {t.untyped_storage().data_ptr() for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)}
        if func is torch.ops.aten.lift_fresh.default:
            old = set()
        results = {place: t for place, t in enumerate(tree_leaves(result)) if isinstance(t, torch.Tensor)}
        new = {place: t for place, t in results.items() if t.untyped_storage().data_ptr() not in old}
        self.memory += [t.untyped_storage() for t in new.values()]
        if new or func._schema.is_mutable:
            self.launches.append((func, addresses, tree_map(Address.of, new)))

    @contextlib.contextmanager
    def started(self, may_draw):
        self.recording = True
        with self:
            yield

    def is_recording(self):
        return self.recording

    def end(self, replay):
        self.recording = False

    def leave(self):
        pass

    def free(self):
        self.launches, self.memory = [], []

    def replay(self):
        with _private.unobserved():
            for func, addresses, places in self.launches:
                args, kwargs = tensors_at(addresses)
                results = tree_leaves(func(*args, **kwargs))
                for place, address in places.items():
                    address.tensor().copy_(results[place])


class StandIn(Gpu):
    free = 2**30

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.recordings = weakref.WeakSet()
        # As a function of torch's, whose variables are not the program's.
        self.is_capturing = eval("lambda: any(r.recording for r in of.recordings)", {"__name__": "torch", "of": self})

    def follow_last_replay(self):
        pass

    def random_position(self):
        return torch.get_rng_state().tolist()

    def total_memory(self):
        return 2**32

    def reserved_memory(self):
        return sum(storage.nbytes() for recording in self.recordings for storage in recording.memory)

    def make_room(self):
        return self.free

    def new_recording(self):
        self.recordings.add(recording := Recording())
        return recording
