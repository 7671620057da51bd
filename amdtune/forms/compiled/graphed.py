"""Compiled code, replayed as a graph."""

from collections.abc import Iterator

import torch

from amdtune.forms.compiled.form import Compiled, CompiledBlocks
from amdtune.forms.form import Form
from amdtune.forms.graph.form import Graph, has_graphs
from amdtune.intercept.stay import Owner, Stay


class CompiledGraph(Graph):
    rank, compiles = 4, True

    @classmethod
    def entrants(cls, scope: Owner, first: Stay, device: torch.device) -> Iterator[Form]:
        for kind in (Compiled, CompiledBlocks) if scope.policy.graph and has_graphs(device) else ():
            for code in kind.entrants(scope, first, device):
                if isinstance(code, Compiled):
                    yield cls(device, code.channels_last, code)
