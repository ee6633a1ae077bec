"""`status`: what a fused model has done so far."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from .capture.entries import attachment_of
from .capture.journal import TracedRegion
from .model import checked_model
from .report import aligned
from .usage import Usage

_NOT_FUSED = "The model is not fused. A copy of a fused model needs its own call of fuse."
_NOT_TRACED = "Nothing has been traced yet. That happens in the model's first call."


class RegionStatus(NamedTuple):
    name: str  # the module, and its function
    ending: str  # why it ends before its function does; empty if it does not
    traces: int  # 0 if the function runs as written
    calls: int
    captures: int  # of CUDA graphs, summed over its segments
    replays: int  # how many of the calls were replayed, in the segment that was most often
    pool_bytes: int
    why_not_replayed: str  # of its last call; empty if that was replayed


@dataclass(frozen=True, repr=False)
class Status:
    """What each region of a fused model has done. Print it for a table."""

    regions: tuple[RegionStatus, ...] = ()
    pool_bytes: int = 0  # Regions may share memory, so this can be less than their sum.
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        titles = "region", "traces", "calls", "captures", "replays", "pool, MB", "last call"
        table = aligned([titles, *map(_cells, self.regions)])
        return "\n\n".join([table] * bool(self.regions) + list(self.notes))


def _cells(region: RegionStatus) -> tuple[str, ...]:
    if not region.traces:
        return region.name, "0", "", "", "", "", f"ran as written: {region.ending}"
    name = f"{region.name}, until {region.ending}" if region.ending else region.name
    counts = region.traces, region.calls, region.captures, region.replays
    last = f"not replayed: {region.why_not_replayed}" if region.why_not_replayed else "replayed"
    return name, *map(str, counts), f"{region.pool_bytes / 1e6:.0f}", last


def status(model: nn.Module) -> Status:
    """Report how often each region was traced, captured and replayed, and why not, since `fuse`.

    It runs nothing and does not wait for the GPU, so it may be called at any point of training.
    """
    modules = dict(checked_model(model).named_modules())
    names = {id(module): name or type(model).__name__ for name, module in modules.items()}
    members = filter(None, map(attachment_of, modules.values()))
    journals = list(dict.fromkeys(member.fusion.journal for member in members))
    if not journals:
        return Status(notes=(_NOT_FUSED,))
    traced = [x for journal in journals for x in journal.regions if id(x.module()) in names]
    regions = tuple(_summed(each, names[id(each.module())]) for each in traced)
    reasons = dict.fromkeys(reason for journal in journals for reason in list(journal.unfused))
    notes = tuple(f"A call ran unfused: {reason}." for reason in reasons)
    pool_bytes = _pool_bytes(usage for each in traced for usage in each.traces)
    return Status(regions, pool_bytes, notes if notes or regions else (_NOT_TRACED,))


def _summed(region: TracedRegion, module_name: str) -> RegionStatus:
    traces = region.traces
    last = max(traces, key=lambda usage: usage.last_call, default=None)
    return RegionStatus(
        f"{module_name}.{region.function}",
        region.ending,
        traces=len(traces),
        calls=sum(usage.calls for usage in traces),
        captures=sum(tally.captures for usage in traces for tally in usage.tallies),
        replays=sum(max((x.replays for x in usage.tallies), default=0) for usage in traces),
        pool_bytes=_pool_bytes(traces),
        why_not_replayed=last.why_not_replayed() if last else "it runs as written",
    )


def _pool_bytes(traces: Iterable[Usage]) -> int:
    reservations = {each for usage in traces for each in usage.reservations()}
    return sum(block.size for each in reservations for block in (*each.large, *each.small))
