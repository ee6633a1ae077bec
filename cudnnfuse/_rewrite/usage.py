"""What is counted about each traced graph as it runs, for `status`."""

import weakref
from collections.abc import Callable
from itertools import count
from typing import Any

from torch.fx import GraphModule

from .replay import tally
from .replay.pool import Reservation
from .replay.replayer import Replayer

_USAGE = "cudnnfuse_usage"

clock = count(1)
"""Orders the calls of all graphs."""


class Usage:
    """It outlives its graph, and keeps no GPU memory alive."""

    def __init__(self) -> None:
        self.name = "region"
        self.calls = self.last_call = 0
        self.obstacle = ""  # why it is never replayed
        self.tallies: list[tally.Tally] = []
        self._replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()

    def add_segment(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, Replayer):
            self.tallies.append(function.tally)
            self._replayers.add(function)
        return function

    def why_not_replayed(self) -> str:
        """Empty if the last call replayed every segment that is long enough to be replayed."""
        if self.obstacle or not self.tallies:
            return self.obstacle or tally.TOO_SHORT
        reasons = [each.why_not for each in self.tallies if each.why_not]
        text = "; ".join(dict.fromkeys(reasons))
        if 0 < len(reasons) < len(self.tallies):
            return f"in {len(reasons)} of its {len(self.tallies)} segments, {text}"
        return text

    def reservations(self) -> set[Reservation]:
        return {each for replayer in list(self._replayers) for each in replayer.reservations()}


def usage_of(module: GraphModule) -> Usage:
    found: Usage = module.meta.setdefault(_USAGE, Usage())
    return found
