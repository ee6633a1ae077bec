"""Translates rows of version 1 into rows of the current version.

Each family of ops has a module, whose `MIGRATIONS` maps a version-1 `op` to a function of the row
and its direction. The function takes the keys that have changed from the table, and returns the
new keys of each row that replaces it. Those rows inherit `op`, `direction` and every key that was
not taken. The rows of any other op pass unchanged.

A migration imports nothing from the ops, because version 1 stays as it is whatever they become.
"""

from typing import Any

from ..spelling import parse_direction, words
from ..table import Table
from . import convolution, norm, streaming

VERSION = 2

_MIGRATIONS = norm.MIGRATIONS | convolution.MIGRATIONS | streaming.MIGRATIONS
_KNOBS = norm.RENAMED_KNOBS | convolution.RENAMED_KNOBS
_OPS = words("op", *_MIGRATIONS)


def migrate_row(row: object) -> list[dict[str, Any]]:
    """A row in canonical spelling, as in a tuned choice, gives rows in canonical spelling."""
    table = Table(row)
    if not table.peek("op", lambda name: _OPS.get(name) is not None, True):
        return [table.rest()]
    op = table.take("op", _OPS, "batch_norm_act")
    direction = table.take(
        "direction", parse_direction, "forward" if op == "resnet_unit" else "both"
    )
    replacements = _MIGRATIONS[op](table, direction)
    return [{"op": op, "direction": direction, **table.rest(), **keys} for keys in replacements]


def migrate_knobs(knobs: dict[str, Any]) -> dict[str, Any]:
    return {_KNOBS.get(name, name): value for name, value in knobs.items()}
