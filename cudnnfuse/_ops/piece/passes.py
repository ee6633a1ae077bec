"""A concatenation's two passes over its pieces' plans, with no autograd in them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._kernels.layout import copy_pixels, fitted_vector, gap_of, is_sliced, placed, readable
from ..._planning import Settings, prepare, prepare_if_allowed
from ..maps.problem import MAX_ROWS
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
    is_served = height * width > 1 and batch * height * width <= MAX_ROWS
    return (batch, channels, height, width) if is_served and not others else None


_problems: Memo[Any] = Memo()


def _problem(kind: type[Either], entry: Entry, adds_bias: bool, *tensors: Tensor) -> Either:
    """The last of the tensors is the slice."""
    (down, across, _), place = entry, tensors[-1]
    key = kind, place.shape, down, across, adds_bias
    if (problem := _problems.get(key, tensors, ())) is None:
        batch, channels, height, width = place.shape
        shape = batch, channels, height // down, width // across
        dense = kind(shape, place.dtype, place.device, factors=(down, across), adds_bias=adds_bias)
        _problems.put(key, tensors, (), problem := placed(dense, *tensors))
    return problem


def dense_copy(images: Tensor, settings: Settings) -> Tensor:
    """Of channels-last images with gaps, which torch would copy more slowly. Others stay."""
    if not is_sliced(images):
        return images
    is_slice = gap_of(images.shape, images.stride()) and joined_shape([images], [Entry()])
    plan = is_slice and prepare_if_allowed(
        _problem(PieceBackward, Entry(), False, images), settings
    )
    if plan:
        return plan.run(images)[0]
    return copy_pixels(torch.empty_like(images, memory_format=torch.channels_last), images)


class ConcatenateOp(Op):
    """Operands: the pieces, any bias of each, then the room in which some may lie already."""

    def __init__(self, shape: Sequence[int], entries: Sequence[Entry], settings: Settings) -> None:
        self.shape, self.entries, self.settings = shape, entries, settings

    def forward(self, operands: Tensors) -> list[Tensor]:
        count = len(self.entries)
        pieces, biases, room = operands[:count], operands[count:-1], operands[-1]
        if room is None:
            kind = {"dtype": pieces[0].dtype, "device": pieces[0].device}
            room = torch.empty(self.shape, memory_format=torch.channels_last, **kind)
        self.widths = [piece.shape[1] for piece in pieces]
        needs = [operand is not None and operand.requires_grad for operand in operands]
        self.needs_gradient = list(zip(needs[:count], needs[count:-1], strict=True))
        places = self._slices(room)
        for piece, bias, entry, place in zip(pieces, biases, self.entries, places, strict=True):
            if piece.data_ptr() != place.data_ptr():
                piece = readable(piece, channels_last=True)
                problem = _problem(PieceForward, entry, bias is not None, piece, place)
                prepare(problem, self.settings).run(
                    piece, place, fitted_vector("bias", bias, problem)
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
        return self._each(grads[0], self._planned)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._each(grads[0], _in_torch)

    def _each(self, grad: Tensor, gather: Callable[[Tensor, Entry, bool], Tensors]) -> Tensors:
        """`gather` gives a piece's gradient and, if asked, its bias's."""
        piece_grads, bias_grads = [], []
        for own, entry, (for_piece, for_bias) in zip(
            self._slices(grad), self.entries, self.needs_gradient, strict=True
        ):
            results = gather(own, entry, for_bias) if for_piece or for_bias else ()
            piece_grads.append(results[0] if for_piece else None)
            bias_grads.append(results[1] if for_bias else None)
        return *piece_grads, *bias_grads, None

    def _planned(self, grad: Tensor, entry: Entry, for_bias: bool) -> Tensors:
        if entry == Entry() and not for_bias:
            return (grad,)
        grad = readable(grad, channels_last=True)
        return prepare(_problem(PieceBackward, entry, for_bias, grad), self.settings).run(grad)


def _in_torch(grad: Tensor, entry: Entry, for_bias: bool) -> Tensors:
    own = grad if entry[:2] == (1, 1) else reference.gathered(grad, entry[:2])
    return (own, reference.bias_gradient(grad)) if for_bias else (own,)
