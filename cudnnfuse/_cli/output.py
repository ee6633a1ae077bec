"""What commands hand back. Data goes to stdout; progress, warnings and errors go to stderr."""

import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

UNWRAPPED = 1000  # columns, so that a log keeps one row a line


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_GPU = 3
    INTERRUPTED = 130


class NoGpu(RuntimeError):
    pass


class Report(NamedTuple):
    data: dict[str, Any]  # for --json
    display: Sequence[RenderableType]
    errors: Sequence[str] = ()


def stdout_console() -> Console:
    width = None if sys.stdout.isatty() else UNWRAPPED
    return Console(width=width, markup=False, highlight=False, emoji=False)


def complain(kind: str, message: object) -> None:
    print(f"cudnnfuse: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that starts with ">" aligns its column to the right."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold")
        for name in headings
    ]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
