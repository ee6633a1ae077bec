"""What `explain` returns."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.console import Group

Cells = Sequence[Sequence[str]]  # the rows of a table, with its titles first

_MAX_COLUMN_WIDTH = 64
_LEFTOVERS_PRINTED = 5


class Row(NamedTuple):
    """One norm. Its pattern and backend are empty if it was left alone."""

    name: str
    pattern: str
    backend: str
    reason: str  # for the backend, or for leaving the norm alone


class Region(NamedTuple):
    """A stretch of the program that was captured, or a function that could not be."""

    name: str  # the module, and its function
    norms: int  # 0 for a head, and for a function that runs as written, which has an ending
    ending: str  # why it ends before its function does; empty if it does not
    replay_obstacle: str  # why it is never replayed; empty if it may be
    replay_cuts: tuple[str, ...] = ()  # the operators that run eagerly between its CUDA graphs


class Refused(NamedTuple):
    """A rule that found its pattern and did not fuse it."""

    rule: str
    reason: str
    times: int


class Conversion(NamedTuple):
    """A copy between stock's layout and channels-last. Backward makes the opposite one."""

    tensor: str  # its dtype and shape; all the weights share a row
    to: str
    reason: str
    times: int


class Leftover(NamedTuple):
    """An operation that torch still runs, summed over all runs of its line."""

    operator: str
    where: str  # a file and a line in it; empty if only torch's own code led to it
    code: str  # the text of that line
    bytes: int  # read and written, in forward
    times: int
    help: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` does with each norm of a model. Print it for a table."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...]
    regions: tuple[Region, ...] = ()
    stops: dict[str, str] = field(default_factory=dict, hash=False)  # why each pattern ends
    refusals: tuple[Refused, ...] = ()
    conversions: tuple[Conversion, ...] = ()
    traffic_bytes: int = 0  # of stock's forward in the regions, outside convolutions and GEMMs
    leftovers: tuple[Leftover, ...] = ()  # largest first

    @property
    def total(self) -> int:
        return len(self.rows)

    @property
    def fused(self) -> int:
        """How many of the norms cudnnfuse runs, bare ones included."""
        return sum(bool(row.pattern) for row in self.rows)

    @property
    def bare(self) -> int:
        """How many of those took nothing with them."""
        return sum(bool(row.pattern) and "+" not in row.pattern for row in self.rows)

    @property
    def fused_share(self) -> float:
        """How much of that traffic belongs to operations that cudnnfuse runs, from 0 to 1."""
        left = sum(each.bytes for each in self.leftovers)
        return 1 - left / self.traffic_bytes if self.traffic_bytes else 0.0

    def _tables(self) -> list[Cells]:
        norms = [("norm", "pattern", "ends because", "backend", "reason")] + [
            (name, pattern or "left alone", self.stops.get(name, ""), backend, reason)
            for name, pattern, backend, reason in self.rows
        ]
        regions = [("region", "norms", "ends at", "replay")] + [
            (each.name, str(each.norms), each.ending or "its return", _replay_cell(each))
            if each.norms or not each.ending
            else (each.name, "runs as written", each.ending, "")
            for each in self.regions
        ]
        refusals = [("not fused", "times", "because")] + [
            (rule, str(times), reason) for rule, reason, times in self.refusals
        ]
        conversions = [("converted", "to", "times", "because")] + [
            (tensor, to, str(times), reason) for tensor, to, reason, times in self.conversions
        ]
        leftovers = [("left to torch", "traffic", "times", "where", "what would help")] + [
            (x.operator, f"{x.bytes / self.traffic_bytes:.1%}", str(x.times), _where(x), x.help)
            for x in self.leftovers[:_LEFTOVERS_PRINTED]
        ]
        others = refusals, conversions, regions, leftovers
        return [norms, *(table for table in others if table[1:])]

    def _closing_lines(self) -> tuple[str, ...]:
        summary = (
            f"{self.fused} of {self.total} norms run through cudnnfuse: "
            f"{self.fused - self.bare} with other operations, {self.bare} bare."
        )
        if not self.traffic_bytes:
            return summary, *self.notes
        share = (
            f"{self.fused_share:.1%} of the memory traffic outside convolutions and matrix "
            "products is fused."
        )
        if any(region.ending for region in self.regions):
            share += " That does not count the code outside the regions."
        return summary, share, *self.notes

    def __rich__(self) -> "Group":
        # Only rich calls this, so `fuse` and `explain` also work where it is not installed.
        from rich.console import Group
        from rich.table import Column, Table
        from rich.text import Text

        parts: list[Table | Text] = []
        for titles, *rows in self._tables():
            columns = (Column(title, overflow="fold") for title in titles)
            table = Table(*columns, box=None, pad_edge=False)
            for row in rows:
                table.add_row(*map(Text, row))
            parts += [table, Text()]
        return Group(*parts, *map(Text, self._closing_lines()))

    def __repr__(self) -> str:
        return "\n\n".join([*map(aligned, self._tables()), "\n".join(self._closing_lines())])


def _where(leftover: Leftover) -> str:
    return f"{PurePath(leftover.where).name}: {leftover.code}".strip(": ")


def _replay_cell(region: Region) -> str:
    cuts = ", ".join(f"`{name}`" for name in region.replay_cuts)
    return region.replay_obstacle or (f"possible, cut at {cuts}" if cuts else "possible")


def aligned(table: Cells) -> str:
    """Long cells wrap inside their column."""
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        wrapped = (textwrap.wrap(cell, _MAX_COLUMN_WIDTH) for cell in row)
        for cells in zip_longest(*wrapped, fillvalue=""):
            lines.append("  ".join(map(str.ljust, cells, widths)).rstrip())
    return "\n".join(lines)
