"""A concatenation, as a captured graph calls it. Users cannot ask for this."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._ops import is_channels_last
from .._ops.concat import ConcatenateOp, Entry, joined_shape
from .._planning import current_settings
from . import routing


def _fits(room: Tensor, piece: Tensor, shape: Sequence[int]) -> bool:
    return (room.shape, room.dtype, room.device) == (shape, piece.dtype, piece.device)


def concatenate(
    pieces: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    entries: Sequence[Entry],
    room: Tensor | None,
) -> Tensor:
    """`torch.cat` of the pieces' channels, each with its bias or enlarged.

    Those already in the room stay as they are.
    """
    shape, first = joined_shape(pieces, entries), pieces[0]
    are_alike = all(
        is_channels_last(piece) and (piece.dtype, piece.device) == (first.dtype, first.device)
        for piece in pieces
    )
    if shape is None or not are_alike or routing.route(*pieces, *biases) != "plans":
        return torch.cat(list(map(_completed, pieces, biases, entries)), 1)
    if room is not None and not _fits(room, first, shape):
        room = None
    return run(ConcatenateOp(shape, entries, current_settings()), (*pieces, *biases, room))[0]


def _completed(piece: Tensor, bias: Tensor | None, entry: Entry) -> Tensor:
    if bias is not None:
        return (piece + bias[:, None, None]).to(piece.dtype)
    return _enlarged(piece, entry[:2])


def _enlarged(maps: Tensor, factors: tuple[int, int]) -> Tensor:
    return maps if factors == (1, 1) else F.interpolate(maps, scale_factor=factors)
