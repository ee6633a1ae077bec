"""Process-wide `with` blocks, which on several threads need not end in the order they began."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Scopes(Generic[T]):
    def __init__(self) -> None:
        self.open: tuple[T, ...] = ()  # oldest first; replaced whole, so readers need no lock
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, value: T) -> Iterator[T]:
        with self._lock:
            self.open += (value,)
        try:
            yield value
        finally:
            with self._lock:
                self.open = tuple(other for other in self.open if other is not value)
