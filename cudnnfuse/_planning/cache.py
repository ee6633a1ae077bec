"""A bounded, thread-safe, least-recently-used cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class CacheInfo(NamedTuple):
    """Counts of plans since the process began. Each look-up is a hit, a disk hit or a build."""

    hits: int
    disk_hits: int
    builds: int
    size: int
    max_size: int


class LruCache(Generic[Key, Value]):
    """Unlike `functools.lru_cache`, makes each value once however many threads ask for it."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.hits = 0
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._lock = threading.Lock()
        self._making = threading.RLock()  # a second lock, so that hits never wait for a build

    def __len__(self) -> int:
        return len(self._values)

    def make(self, key: Key, make: Callable[[], Value]) -> Value:
        with self._making:
            value = self.find(key)
            if value is None:
                value = make()
                with self._lock:
                    self._values[key] = value
                    while len(self._values) > self.max_size:
                        self._values.popitem(last=False)
            return value

    def discard(self, is_unwanted: Callable[[Key], bool]) -> None:
        with self._lock:
            for key in filter(is_unwanted, list(self._values)):
                del self._values[key]

    def clear(self) -> None:
        self.discard(lambda key: True)

    def find(self, key: Key) -> Value | None:
        """It takes no lock, because every call of an op comes here."""
        try:
            self._values.move_to_end(key)
            value = self._values[key]
        except KeyError:
            return None
        self.hits += 1
        return value
