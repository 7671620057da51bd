"""Measuring: a queue of described calls and their race, inline or in a worker process."""

from amdtune.tuning.budget import Budget
from amdtune.tuning.queue import Queue

__all__ = ["Budget", "Queue"]
