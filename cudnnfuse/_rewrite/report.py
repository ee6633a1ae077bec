"""What `explain` returns."""

import io
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console, Group
from rich.table import Table
from rich.text import Text


class Row(NamedTuple):
    """One batch norm. Its pattern and backend are empty if it was left alone."""

    name: str
    pattern: str
    backend: str
    reason: str  # for the backend, or for leaving the norm alone


@dataclass(frozen=True, repr=False)
class Report:
    """What `fuse` does with each batch norm of a model. Print it for a table."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...]

    @property
    def total(self) -> int:
        return len(self.rows)

    @property
    def fused(self) -> int:
        """How many of the batch norms cudnnfuse runs, bare ones included."""
        return sum(bool(row.pattern) for row in self.rows)

    def __rich__(self) -> Group:
        table = Table(box=None, pad_edge=False)
        for title in ("batch norm", "pattern", "backend", "reason"):
            table.add_column(title, overflow="fold")
        for name, pattern, backend, reason in self.rows:
            table.add_row(*map(Text, (name, pattern or "left alone", backend, reason)))
        summary = f"{self.fused} of {self.total} batch norms run through cudnnfuse."
        return Group(table, *map(Text, (summary, *self.notes)))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=140, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
