"""What has become of each attempt to trace a function of a fused model, for `status`."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from ..usage import Usage, usage_of
from .regions import Outcome


class TracedRegion(NamedTuple):
    """A function with graph breaks has several regions, which differ in where they end."""

    module: Callable[[], nn.Module | None]
    function: str
    ending: str
    traces: list[Usage]  # none if the function runs as written


class Journal:
    def __init__(self) -> None:
        self.regions: list[TracedRegion] = []
        self.unfused: dict[str, None] = {}  # why whole calls have run unfused

    def note(self, outcome: Outcome) -> None:
        module, function, graph, ending = outcome
        regions = [each for each in self.regions if each.module() is not None]
        own = (each for each in regions if each.module() is module)
        region = next((x for x in own if (x.function, x.ending) == (function, ending)), None)
        if region is None:
            regions.append(region := TracedRegion(weakref.ref(module), function, ending, []))
        if graph is not None:
            region.traces.append(usage := usage_of(graph))
            usage.name = f"{type(module).__name__}.{function}"
        self.regions = regions
