"""Version-1 rows of the ops that hold a convolution."""

from collections.abc import Callable
from typing import Any

from ..table import Table

MIGRATIONS: dict[str, Callable[[Table, str], list[dict[str, Any]]]] = {}
