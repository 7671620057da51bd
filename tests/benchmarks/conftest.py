"""Benchmarks report ratios within one run: each form is timed in alternation with its baseline."""

import random
import statistics
import time
from collections import defaultdict
from operator import truediv

import pytest
import torch
from tabulate import tabulate

_figures = defaultdict(lambda: defaultdict(dict))


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@pytest.fixture
def versus(benchmark):
    """`versus(run, baseline)` benchmarks `run`, and returns the seconds of both.

    The baseline's are its median. A host's speed drifts, so `run`'s follow from the median ratio within a round.
    """

    def measure(run, baseline, rounds=15):
        baseline_seconds = []

        def time_baseline():
            synchronize()
            began = time.perf_counter()
            baseline()
            synchronize()
            baseline_seconds.append(time.perf_counter() - began)

        def target():
            run()
            synchronize()

        benchmark.pedantic(target, setup=time_baseline, rounds=rounds, warmup_rounds=1)
        theirs = statistics.median(baseline_seconds[1:])
        return theirs * statistics.median(map(truediv, benchmark.stats.stats.data, baseline_seconds[1:])), theirs

    return measure


@pytest.fixture
def in_turn(benchmark):
    """`in_turn(sides, rounds)` runs each side once a round, in a changing order. A side returns its own seconds.

    It gives `speed(side, over)`, which is the median ratio within a round.
    """

    def measure(sides, rounds):
        seconds, order = defaultdict(list), random.Random(0)

        def one_round():
            for name in order.sample(list(sides), len(sides)):
                seconds[name].append(sides[name]())

        benchmark.pedantic(one_round, rounds=rounds)
        return lambda side, over: statistics.median(map(truediv, seconds[over], seconds[side]))

    return measure


@pytest.fixture
def figures(benchmark):
    """`figures(table, row, column=value)` goes into the summary, and into pytest-benchmark's JSON."""

    def add(table, row, **columns):
        benchmark.group = table
        benchmark.extra_info.update(row=row, **columns)
        _figures[table][row].update(columns)
        print(table, row, columns)  # a long run may be cut short

    return add


def machine():
    return f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["gpu"] = machine()


def pytest_terminal_summary(terminalreporter):
    for table, rows in _figures.items():
        terminalreporter.section(f"{table} ({machine()})")
        cells = [{"": row, **columns} for row, columns in rows.items()]
        terminalreporter.write_line(tabulate(cells, headers="keys", floatfmt=".3g"))
