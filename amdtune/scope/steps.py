"""Generators and coroutines, which are in their scope while they run and out of it while they are suspended."""

import asyncio
import contextlib
import itertools
import types
from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Any

from amdtune.forms import modules
from amdtune.forms.block import stay_for_block
from amdtune.intercept import stack
from amdtune.intercept.enter import enter, leave
from amdtune.intercept.stay import CURRENT, Owner, Stay, first_open


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Steps:
    """The scope of one run of a generator or coroutine."""

    def __init__(self, scope: Owner, is_async: bool) -> None:
        self._scope, self._is_async = scope, is_async
        self._stays: list[Stay] = []  # ours, and those of `with` blocks that span the suspension
        self._lent = False  # tasks that it started need the mode while it waits

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        outside = CURRENT.get()
        if not self._stays:
            self._stays = [enter(stay_for_block(self._scope, id(self._scope)), alone=not self._is_async)]
            modules.watch(self._stays[0], frame=0)
        elif not self._lent:
            for stay in self._stays:
                stack.hold(stay)
        CURRENT.set(self._stays[-1])
        tasks = asyncio.all_tasks() if self._is_async and not self._lent and in_event_loop() else None
        try:
            yield
        finally:
            self._lent = self._lent or (tasks is not None and not asyncio.all_tasks() <= tasks)
            self._suspend()
            CURRENT.set(outside)

    def _suspend(self) -> None:
        own, innermost = self._stays[0], first_open(CURRENT.get())
        inner = itertools.takewhile(lambda stay: stay is not own, innermost.chain() if innermost else ())
        self._stays = [own, *reversed([stay for stay in inner if own in stay.chain()])]
        if self._lent:
            return
        if len(self._stays) == 1:
            self.close()  # the next step enters afresh, within the scopes of whoever resumes it
        for stay in reversed(self._stays):
            stack.release(stay)

    def close(self) -> None:
        if self._stays:
            leave(self._stays[0])
            self._stays = []

    @types.coroutine
    def drive(self, steppable: Any) -> Generator[Any, Any, Any]:
        """`yield from steppable`, with each step in the scope."""
        resume, value = steppable.send, None
        while True:
            try:
                with self.step():
                    yielded = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = steppable.send, (yield yielded)
            except GeneratorExit:
                with self.step():
                    steppable.close()
                raise
            except BaseException as error:
                resume, value = steppable.throw, error


def run_generator(scope: Owner, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    with contextlib.closing(Steps(scope, is_async=False)) as steps:
        return (yield from steps.drive(generator))


async def run_coroutine(scope: Owner, coroutine: Any) -> Any:
    with contextlib.closing(Steps(scope, is_async=True)) as steps:
        return await steps.drive(coroutine)


def async_generator_function(scope: Owner, function: Any) -> Any:
    async def run(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        with contextlib.closing(Steps(scope, is_async=True)) as steps:
            resume, value = generator.asend, None
            while True:
                try:
                    yielded = await steps.drive(resume(value))
                except StopAsyncIteration:
                    return
                try:
                    resume, value = generator.asend, (yield yielded)
                except GeneratorExit:
                    await steps.drive(generator.aclose())
                    raise
                except BaseException as error:
                    resume, value = generator.athrow, error

    return run
