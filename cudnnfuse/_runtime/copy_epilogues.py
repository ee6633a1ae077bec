"""Work that is fused into the copies of a CUDA graph's result (out) and of its gradient (in)."""

from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_epilogues: Any = WeakIdKeyDictionary()
_strides: Any = WeakIdKeyDictionary()


class CopyEpilogue(Protocol):
    tensors: tuple[Tensor, ...]  # those that the epilogue keeps

    def copy_out(self, target: Tensor, result: Tensor, /) -> None: ...

    def copy_in(self, target: Tensor, grad: Tensor, /) -> None:
        """The target is laid out as the result."""


def set_copy_epilogue(epilogue: CopyEpilogue, result: Tensor) -> None:
    """Nothing in the graph may read the result, because only the epilogue completes it."""
    _epilogues[result] = epilogue


def copy_epilogue_of(value: object) -> CopyEpilogue | None:
    epilogue: CopyEpilogue | None = _epilogues.get(value) if isinstance(value, Tensor) else None
    return epilogue


def set_strides_of_copy(strides: tuple[int, ...], result: Tensor) -> None:
    """The copies convert the result to these strides, and its gradient back to the result's."""
    _strides[result] = strides


def strides_of_copy(value: object) -> tuple[int, ...] | None:
    strides: tuple[int, ...] | None = _strides.get(value) if isinstance(value, Tensor) else None
    return strides
