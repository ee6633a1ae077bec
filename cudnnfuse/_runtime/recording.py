"""Tells a launch list's recorder, or a dry run, of the work that bypasses torch's dispatcher."""

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from struct import Struct
from typing import Any, Protocol

from torch import Tensor

from .._torch_private import current_observer


class Launcher(Protocol):
    gpu: Any
    packer: Struct  # of the kernel's operands, which begin with the workspace
    workspace_bytes: int

    def bound_to(self, operands: "array[int]") -> Sequence[Callable[[], tuple[Any]]]:
        """Calls that launch on the present stream, with what the array then holds.

        Each needs the GPU's context to be current, and returns the driver's status.
        """


class Recorder(Protocol):
    """Is told of each allocation and launch afterwards. If `is_dry`, the launch was skipped."""

    is_dry: bool

    def paused(self) -> AbstractContextManager[object]:
        """In the block, operators run as if there were no recorder."""

    def note_allocation(self, tensor: Tensor) -> None: ...

    def note_launch(self, launcher: Any, operands: Sequence[Any]) -> None: ...

    def note_call(self, function: Callable[..., None], *args: Any) -> None:
        """For a library's function that writes its results to some of its arguments."""


current_recorder: Callable[[], Recorder | None] = current_observer


class _Building(threading.local):
    is_for_dry_run = False


_building = _Building()


@contextmanager
def building_a_plan() -> Iterator[None]:
    """A plan outlives the call that builds it, so its constants must be computed for real."""
    if (recorder := current_recorder()) is None:
        yield
        return
    _building.is_for_dry_run = recorder.is_dry
    try:
        with recorder.paused():
            yield
    finally:
        _building.is_for_dry_run = False


def may_compile_in_background() -> bool:
    return _building.is_for_dry_run or is_dry_run()


def is_dry_run() -> bool:
    return (recorder := current_recorder()) is not None and recorder.is_dry
