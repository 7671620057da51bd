"""The registry, and one module or folder for each provider of candidates. Providers are imported on first use."""

from amdtune.backends.candidate import Candidate, Kernel
from amdtune.backends.failures import explain
from amdtune.backends.registry import Registration, backend_names, offers, register

__all__ = ["Candidate", "Kernel", "Registration", "backend_names", "explain", "offers", "register"]
