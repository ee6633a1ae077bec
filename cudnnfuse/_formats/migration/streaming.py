"""Version-1 rows of the streaming ops: concatenations, biases, pools, upsample-adds and gates."""

from collections.abc import Callable
from typing import Any

from ..table import Table

MIGRATIONS: dict[str, Callable[[Table, str], list[dict[str, Any]]]] = {}
