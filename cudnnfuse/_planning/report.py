"""What users can learn about the plans that serve their calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from .problem import Problem
from .scopes import Scopes


@dataclass(frozen=True)
class PlanInfo:
    """One plan: what it computes, who runs it and why, and the memory it takes."""

    op: str
    direction: str
    pattern: str
    backend: str
    reason: str
    workspace_bytes: int
    reserve_bytes: int
    _problem: Problem[Any] = field(repr=False)
    replayed: bool = field(default=False, compare=False)  # as part of a CUDA graph of `fuse`'s


recordings: Scopes[list[PlanInfo]] = Scopes()
_captures: Scopes[tuple[list[PlanInfo], Callable[[], bool]]] = Scopes()


def record() -> AbstractContextManager[list[PlanInfo]]:
    """Collect a PlanInfo for every plan run in the block, on any thread, backward included."""
    return recordings.holding([])


def note(plans: Sequence[PlanInfo]) -> None:
    """Record that these plans have run. Callers skip this while no recording is open."""
    captures = [own for own, is_captured in _captures.open if is_captured()]
    for recording in captures or recordings.open:
        recording += plans


@contextmanager
def diverted(is_captured: Callable[[], bool]) -> Iterator[list[PlanInfo]]:
    """Collect the plans that a CUDA graph captures. They do not run, so `record` omits them."""
    plans: list[PlanInfo] = []
    with _captures.holding((plans, is_captured)), record():  # `record` makes callers `note`
        yield plans
