"""A TOML table whose keys are taken one by one, so that none is silently ignored."""

from collections.abc import Callable
from typing import Any, TypeVar

from .spelling import InputError, Vocabulary, folded, shown

T = TypeVar("T")

REQUIRED: Any = object()


class Table:
    """Keys may be spelled loosely. If `keys` is given, any other key is an error."""

    def __init__(self, table: object, keys: Vocabulary[str] | None = None) -> None:
        if not isinstance(table, dict):
            raise InputError(f"expected a table of keys, got {shown(table)}")
        self._items: dict[str, tuple[str, object]] = {}
        for spelling, value in table.items():
            key = keys(spelling) if keys else spelling
            if earlier := self._items.get(folded(key)):
                raise InputError(f"{earlier[0]} is given twice, once as {shown(spelling)}")
            self._items[folded(key)] = key, value

    def peek(self, key: str, parse: Callable[[object], T], default: T = REQUIRED) -> T:
        if (item := self._items.get(folded(key))) is None:
            if default is REQUIRED:
                raise InputError(f"{key} is missing")
            return default
        try:
            return parse(item[1])
        except InputError as error:
            raise InputError(f"{key}: {error}") from None

    def take(self, key: str, parse: Callable[[object], T], default: T = REQUIRED) -> T:
        value = self.peek(key, parse, default)
        self._items.pop(folded(key), None)
        return value

    def rest(self) -> dict[str, object]:
        """The keys that have not been taken, with their values as they were written."""
        return dict(self._items.values())

    def check_all_taken(self, owner: str) -> None:
        if self._items:
            raise InputError(f"{next(iter(self.rest()))} does not apply to {owner}")
