"""Tells a launch list's recorder, or a dry run, of the work that bypasses torch's dispatcher."""

from array import array
from collections.abc import Callable, Sequence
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
    """Each method is called after the work has been done, or in a dry run in its place."""

    is_dry: bool

    def note_allocation(self, tensor: Tensor) -> None: ...

    def note_launch(self, launcher: Any, operands: Sequence[Any]) -> None: ...

    def note_call(self, function: Callable[..., None], *args: Any) -> None:
        """For a library's function that writes its results to some of its arguments."""


current_recorder: Callable[[], Recorder | None] = current_observer


def is_dry_run() -> bool:
    return (recorder := current_recorder()) is not None and recorder.is_dry
