"""What a replayer remembers of the calls with each shape, to tell which are worth a capture."""

from collections import deque
from typing import NamedTuple

from .instance import GraphInstance
from .sampling import Sample
from .signature import Key

MAX_PATIENCE = 256
WINDOW = 3 * MAX_PATIENCE  # A shape that is rarer than a few times in so many calls is forgotten.
MAX_STEADY_KEYS = 3  # among a shape's recent calls


class Entry(NamedTuple):
    key: Key
    instance: GraphInstance
    watches: object  # while these are kept, the weights' death releases the instance
    kind: int  # of the call that it was captured in
    sample: Sample


class Call(NamedTuple):
    time: int  # counted in the replayer's calls
    kind: int  # a hash of its key and its thread
    is_miss: bool


class Shape:
    def __init__(self, elements: int) -> None:
        self.elements = elements  # of the arguments
        self.entries: list[Entry] = []  # least recently used first
        self.calls: deque[Call] = deque(maxlen=WINDOW)
        self.samples: dict[int, Sample] = {}  # by the kind of call
        self.host_share: float | None = None
        self.paused_until = 0
        self.setback = ""  # why it was last denied a capture, or lost one

    def _recent(self, count: int, now: int) -> list[Call]:
        calls = (self.calls[-1 - back] for back in range(min(count, len(self.calls))))
        return [call for call in calls if now - call.time < WINDOW]

    def is_in_use(self, now: int) -> bool:
        return bool(self._recent(1, now))

    def has_missed_enough(self, kind: int, patience: int, now: int) -> bool:
        """False while the addresses or the settings keep changing."""
        recent = self._recent(3 * patience, now)
        is_steady = len({call.kind for call in recent[: 2 * patience]}) <= MAX_STEADY_KEYS
        misses = sum(call.is_miss and call.kind == kind for call in recent)
        return is_steady and misses >= patience and now >= self.paused_until

    def forgive(self, kind: int) -> None:
        """Start counting the misses of this kind anew."""
        calls = (each._replace(is_miss=each.is_miss and each.kind != kind) for each in self.calls)
        self.calls = deque(calls, WINDOW)

    def take_outgrown(self, kind: int) -> Sample | None:
        """Removes an entry whose memory went to a larger shape, and returns its sample."""
        for entry in self.entries:
            if entry.kind == kind and entry.instance.reservation.is_outgrown:
                self.entries.remove(entry)
                return entry.sample
        return None

    def kinds_lately(self, count: int, now: int) -> set[int]:
        return {call.kind for call in self._recent(count, now)}
