"""Every private name of torch and Triton that amdtune relies on, and their differences by version."""

# ruff: noqa: F403
from amdtune._private.calls import *
from amdtune._private.causal_bias import *
from amdtune._private.compiler import *
from amdtune._private.graphs import *
from amdtune._private.guards import *
from amdtune._private.launch import *
from amdtune._private.modes import *
from amdtune._private.modules import *
from amdtune._private.operators import *
from amdtune._private.switches import *
