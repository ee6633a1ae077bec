"""What a captured graph calls where paths part and meet. Users cannot ask for these."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.layout import fits_both_formats, gap_of
from .._ops import IDENTITY, Activation, Norm, Window, is_channels_last
from .._ops.concat import ConcatenateOp, Entry, joined_shape
from .._ops.epilogue import Steps
from .._ops.norm.call import Call, Position
from .._ops.norm.joined import ONCE, TWICE, Outlets
from .._planning import current_settings
from . import routing


def normalize(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    twin: bool,
    undisturbed: bool,
    steps: Steps,
    outlets: Outlets | None = None,
    room: Tensor | None = None,
    input_activation: Activation = IDENTITY,
) -> Any:
    """`routing.normalize` with further steps. Given `outlets`, it returns a tuple.

    A pool's input is then an output too. An output that cannot be written to its slice of `room`,
    the concat buffer, lies elsewhere, and `concatenate` copies it.
    """
    own = TWICE if twin else ONCE
    if outlets is not None:
        own = outlets._replace(pool_input=True) if pool else outlets
    position: Position = "before_activation"
    if steps.post_add is not None:
        residual, position = steps.post_add, "after_activation"
    arguments = input, residual, norms, activation, pool, own, undisturbed, input_activation
    outputs = routing.run_norm(Call(*arguments, position, steps.sample_scale, steps.slopes, room))
    return outputs[0] if own is ONCE else outputs


def _fits(room: Tensor, piece: Tensor, shape: Sequence[int]) -> bool:
    return (room.shape, room.dtype, room.device) == (shape, piece.dtype, piece.device)


def normalize_sum(
    left: Tensor, right: Tensor, norm: Norm, activation: Activation, twin: bool
) -> tuple[Tensor, Any]:
    """`left + right`, and what `routing.normalize` makes of that.

    The sum gets only its other consumers' gradient, so nobody may hook it.
    """
    runs_on_plans = routing.route(left, right, norm.weight) == "plans" and norm.group is None
    if not (runs_on_plans and _have_one_format(left, right)):
        total = left + right
        return total, routing.normalize(total, None, (norm,), activation, None, twin)
    outlets = TWICE if twin else ONCE
    call = Call(left, right, (norm,), activation, None, outlets, position="before_norm")
    total, *outputs = routing.run_norm_on_plans(call)
    return total, tuple(outputs) if twin else outputs[0]


def _have_one_format(left: Tensor, right: Tensor) -> bool:
    """True if there is no doubt about the memory format that torch would give their sum."""
    if (left.shape, left.dtype, left.device) != (right.shape, right.dtype, right.device):
        return False
    last, is_ambiguous = is_channels_last(left), fits_both_formats(left.shape) or not left.numel()
    return not is_ambiguous and None not in (
        gap_of(x.shape, x.stride(), last) for x in (left, right)
    )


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
