"""What users can learn about the plans that serve their calls."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from .._problem import Problem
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
    _problem: Problem = field(repr=False)


recordings: Scopes[list[PlanInfo]] = Scopes()


def record() -> AbstractContextManager[list[PlanInfo]]:
    """Collect a PlanInfo for every plan run in the block, on any thread, backward included."""
    return recordings.holding([])
