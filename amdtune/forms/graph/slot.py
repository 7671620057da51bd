"""What the graph form knows of one exact signature."""

from dataclasses import dataclass, field

from amdtune.forms.arguments import Arguments
from amdtune.forms.graph.crosscheck import Crosscheck
from amdtune.forms.graph.footprint import Footprint
from amdtune.forms.graph.gpu import Gpu
from amdtune.forms.graph.replay import Replay
from amdtune.ops import Call

_REPLAYS_THAT_REPAY = 8


@dataclass
class History:
    """Of the calls that differ only in the objects that they are given, such as a cache for each request."""

    wasted: int = 0
    rehearsed: set[Call] = field(default_factory=set)


@dataclass
class Slot:
    gpu: Gpu
    history: History
    addresses: list[int | None]  # of the arguments; None once one has moved
    replay: Replay | None = None
    crosscheck: Crosscheck | None = None
    is_draft: bool = False  # the replay waits to be recorded again, with compiled code
    code_is_warm: bool = False
    changed_state: bool = False  # in the last capture. Once may be a cache that was filled
    # What the last eager call showed.
    warm: bool = False
    draws: bool = False
    footprint: Footprint = field(default_factory=Footprint)

    def drop_graph(self) -> None:
        replay, self.replay, self.crosscheck = self.replay, None, None
        if replay:
            self.history.wasted = self.history.wasted + 1 if replay.replays < _REPLAYS_THAT_REPAY else 0

    def usable_replay(self, arguments: Arguments) -> Replay | None:
        replay = self.replay
        if replay and not replay.is_current(arguments):
            self.drop_graph()
            self.warm = False
        elif replay and not replay.inputs.are_in_place(arguments.tensors):
            self.drop_graph()
        elif replay and not replay.would_miss_a_write(arguments.tensors):
            return replay
        return None
