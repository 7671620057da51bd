"""Filter, check, time, choose."""

from amdtune.tuning.budget import Budget
from amdtune.tuning.choose import Limits
from amdtune.tuning.tuner import Job

__all__ = ["Budget", "Job", "Limits"]
