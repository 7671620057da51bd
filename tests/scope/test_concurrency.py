"""Scopes across threads, tasks and generators."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import amdtune
from amdtune import _private
from tests.fakes import only_row

x, w = torch.randn(4, 8), torch.randn(6, 8)


@pytest.fixture
def serving(fakes):
    """Returns the backend that serves a call made now."""
    served = []
    for backend, cost in [("fast", 0.2), ("slow", 0.5)]:
        fakes.add(fn=lambda *args, name=backend: served.append(name) or F.linear(*args), backend=backend, cost=cost)

    def probe():
        F.linear(x, w)
        served.clear()
        F.linear(x, w)
        return served.pop() if served else "stock"

    return probe


def test_sixteen_threads_that_miss_one_key_tune_it_once(fakes, intercept):
    fakes.add()
    with amdtune.tuned(persist=False, backends=["fake"]):
        F.linear(torch.randn(3 + (intercept == "dispatch"), 5), torch.randn(7, 5))
    one_race, barrier, scope = fakes.timings, threading.Barrier(16), amdtune.tuned(intercept=intercept)

    def work(_):
        with scope:
            barrier.wait()
            return F.linear(x, w)

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(work, range(16)))
    assert fakes.timings == 2 * one_race
    assert (only_row(scope).calls, only_row(scope).backend) == (16, "fake")
    assert all(torch.equal(result, F.linear(x, w)) for result in results)
    assert not is_in_torch_dispatch_mode()


def test_a_new_thread_is_outside_but_a_decorator_enters_on_it(serving):
    with amdtune.tuned(backends=["slow"]), ThreadPoolExecutor(1) as pool:
        assert pool.submit(serving).result() == "stock"
        assert pool.submit(amdtune.tuned(serving)).result() == "fast"


def test_tasks_interleave_and_leave_in_any_order(serving):
    async def task(policy, pauses):
        seen = set()
        with contextlib.ExitStack() as stack:
            if policy is not None:
                stack.enter_context(amdtune.tuned(**policy))
            for _ in range(pauses):
                await asyncio.sleep(0)
                seen.add(serving())
                assert len(_private.function_modes()) <= 1
        return seen

    async def main():
        policies = [{}, {"backends": ["slow"]}, {"backends": ["stock"]}, None, {"intercept": "dispatch"}]
        return await asyncio.gather(*(task(policy, 2 + n % 3) for n, policy in enumerate(policies)))

    assert asyncio.run(main()) == [{"fast"}, {"slow"}, {"stock"}, {"stock"}, {"fast"}]


def test_a_task_is_in_its_scope_until_that_exits(serving):
    async def child(seen):
        for _ in range(2):
            seen.append(serving())
            await asyncio.sleep(0)

    async def main():
        seen = []
        with amdtune.tuned(backends=["slow"]):
            task = asyncio.create_task(child(seen))
            with amdtune.tuned(enabled=False):
                await asyncio.sleep(0)
        with amdtune.tuned():
            await task
        return seen

    assert asyncio.run(main()) == ["slow", "stock"]


def test_a_generator_leaves_its_scope_at_each_yield(serving):
    @amdtune.tuned
    def generator():
        sent = yield serving()
        with amdtune.tuned(backends=["slow"]):
            try:
                yield serving(), sent
            except KeyError:
                yield serving()
        yield serving()
        return "done"

    steps = generator()
    assert (next(steps), serving()) == ("fast", "stock")
    assert (steps.send(7), serving(), _private.function_modes()) == (("slow", 7), "stock", [])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(steps.throw, KeyError()).result() == "slow"
    assert next(steps) == "fast"
    with pytest.raises(StopIteration, match="done"):
        next(steps)
    with amdtune.tuned(backends=["stock"]):
        assert next(generator()) == "stock"


def test_an_abandoned_generator_leaves_nothing_behind(serving):
    @amdtune.tuned
    def generator():
        with amdtune.tuned(intercept="dispatch"):
            yield

    steps = generator()
    next(steps)
    with amdtune.tuned(backends=["slow"]):
        del steps
        assert serving() == "slow"


def test_coroutines_and_async_generators(serving):
    @amdtune.tuned(backends=["slow"])
    async def coroutine():
        await asyncio.sleep(0)
        return serving()

    @amdtune.tuned
    async def stream():
        yield serving()
        await asyncio.sleep(0)
        yield await asyncio.create_task(in_a_task())

    async def in_a_task():
        return serving()

    async def bystander():
        return _private.function_modes()

    async def main():
        first = await asyncio.gather(coroutine(), bystander())
        return first, [(item, serving()) async for item in stream()]

    assert asyncio.iscoroutinefunction(coroutine)
    assert asyncio.run(main()) == (["slow", []], [("fast", "stock")] * 2)
