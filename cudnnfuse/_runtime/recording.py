"""Tells a launch list's recorder, or precompilation, of the work that bypasses the dispatcher."""

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from struct import Struct
from typing import Any, Protocol

from torch import Tensor

from .._torch_private import current_own_mode


class Launcher(Protocol):
    gpu: Any
    packer: Struct  # of the kernel's operands, which begin with the workspace
    workspace_bytes: int

    def bound_to(self, operands: "array[int]") -> Sequence[Callable[[], tuple[Any]]]:
        """Calls that launch on the present stream, with what the array then holds.

        Each needs the GPU's context to be current, and returns the driver's status.
        """


class Recorder(Protocol):
    """Is told of each allocation and launch afterwards, also if the launch was skipped."""

    skips_launches: bool

    def paused(self) -> AbstractContextManager[object]:
        """In the block, operators run as if there were no recorder."""

    def note_allocation(self, tensor: Tensor) -> None: ...

    def note_launch(self, launcher: Any, operands: Sequence[Any]) -> None: ...

    def note_call(self, function: Callable[..., object], *args: Any) -> None:
        """For a library's function that writes its results to some of its arguments.

        A recorder that skips launches is not told of these.
        """


current_recorder: Callable[[], Recorder | None] = current_own_mode


class _Building(threading.local):
    skips_launches = False


_building = _Building()


@contextmanager
def building_a_plan() -> Iterator[None]:
    """A plan outlives the call that builds it, so its constants must be computed for real."""
    if (recorder := current_recorder()) is None:
        yield
        return
    _building.skips_launches = recorder.skips_launches
    try:
        with recorder.paused():
            yield
    finally:
        _building.skips_launches = False


def may_compile_in_background() -> bool:
    return _building.skips_launches or are_launches_skipped()


def are_launches_skipped() -> bool:
    return (recorder := current_recorder()) is not None and recorder.skips_launches
