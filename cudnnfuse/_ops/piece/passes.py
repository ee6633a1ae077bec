"""A concatenation's two passes over its pieces' plans, with no autograd in them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._planning import Settings, prepare
from ..layout import placed, readable
from ..memo import Memo
from ..op import Op, Tensors
from . import reference
from .problem import PieceBackward, PieceForward

Either = TypeVar("Either", PieceForward, PieceBackward)


class Entry(NamedTuple):
    """How a piece enters a concatenation."""

    down: int = 1
    across: int = 1
    wants_dense_gradient: bool = False  # its maker would copy a slice, and more slowly


def joined_shape(pieces: Sequence[Tensor], entries: Sequence[Entry]) -> tuple[int, ...] | None:
    """None unless the pieces are images that fit together, and have several channels each."""
    if any(piece.dim() != 4 or piece.shape[1] < 2 for piece in pieces):
        return None
    (batch, height, width), *others = {
        (piece.shape[0], piece.shape[2] * entry.down, piece.shape[3] * entry.across)
        for piece, entry in zip(pieces, entries, strict=True)
    }
    channels = sum(piece.shape[1] for piece in pieces)
    return None if others or height * width == 1 else (batch, channels, height, width)


_problems: Memo[Any] = Memo()


def _problem(kind: type[Either], entry: Entry, *tensors: Tensor) -> Either:
    """The last of the tensors is the slice."""
    (down, across, _), place = entry, tensors[-1]
    key = kind, place.shape, down, across
    if (problem := _problems.get(key, tensors, ())) is None:
        batch, channels, height, width = place.shape
        shape = batch, channels, height // down, width // across
        dense = kind(shape, place.dtype, place.device, factors=(down, across))
        _problems.put(key, tensors, (), problem := placed(dense, *tensors))
    return problem


class ConcatenateOp(Op):
    """Operands: the pieces, then the room in which some of them may lie already."""

    def __init__(self, shape: Sequence[int], entries: Sequence[Entry], settings: Settings) -> None:
        self.shape, self.entries, self.settings = shape, entries, settings

    def forward(self, operands: Tensors) -> list[Tensor]:
        *pieces, room = operands
        if room is None:
            kind = {"dtype": pieces[0].dtype, "device": pieces[0].device}
            room = torch.empty(self.shape, memory_format=torch.channels_last, **kind)
        self.widths = [piece.shape[1] for piece in pieces]
        self.needs_gradient = [piece.requires_grad for piece in pieces]
        for piece, entry, place in zip(pieces, self.entries, self._slices(room), strict=True):
            if piece.data_ptr() != place.data_ptr():
                piece = readable(piece, channels_last=True)
                prepare(_problem(PieceForward, entry, piece, place), self.settings).run(
                    piece, place
                )
        return [room.data]

    def _slices(self, whole: Tensor) -> Iterator[Tensor]:
        first = 0
        for width in self.widths:
            yield whole.narrow(1, first, width)
            first += width

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        results: list[Tensor | None] = []
        slices = self._slices(grads[0])
        for grad, entry, is_needed in zip(slices, self.entries, self.needs_gradient, strict=True):
            if is_needed and entry != Entry():
                grad = readable(grad, channels_last=True)
                grad = prepare(_problem(PieceBackward, entry, grad), self.settings).run(grad)
            results.append(grad if is_needed else None)
        return *results, None

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return *(
            grad if entry[:2] == (1, 1) else reference.gathered(grad, entry[:2])
            for grad, entry in zip(self._slices(grads[0]), self.entries, strict=True)
        ), None
