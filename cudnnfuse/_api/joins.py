"""What a captured graph calls where paths part and meet. Users cannot ask for these."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats, gap_of
from .._ops import IDENTITY, RELU, Activation, Epilogue, Norm, Window, is_channels_last, running
from .._ops.concat import ConcatenateOp, Entry, joined_shape
from .._ops.epilogue import Steps
from .._ops.norm import reference
from .._ops.norm.joined import NO_OUTLETS, JoinedOp, Outlets, joined_problem, step_vectors
from .._ops.norm.parted import PartedOp
from .._ops.norm.passes import describe
from .._ops.norm.summed import SummedOp
from .._ops.pool import Pooling
from .._ops.upsample_add import upsample_add
from .._planning import current_settings
from . import registered, routing, streaming

_joined_problem = lru_cache(MAX_REMEMBERED)(joined_problem)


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
) -> Any:
    """`routing.normalize` with further steps. A pool's input is a result too.

    Given `outlets`, it returns a tuple. A result that cannot be written to its place in the room
    lies elsewhere, and `concatenate` copies it.
    """
    if outlets is None:
        outlets = Outlets(((0, input.shape[1]),) * twin)
        results = _results(input, residual, norms, activation, pool, undisturbed, steps, outlets)
        return results if twin else results[0]
    call = input, residual, norms, activation
    if _can_branch(input, norms[0], pool, room):
        return _results(*call, pool, undisturbed, steps, outlets, room)
    return _branched(_results(*call, None, False, steps, NO_OUTLETS)[0], pool, outlets)


def _can_branch(input: Tensor, norm: Norm, pool: Window | None, room: Tensor | None) -> bool:
    """A captured graph has only predicted the format, and may not know the sizes."""
    if fits_both_formats(input.shape) or not (input.numel() and is_channels_last(input)):
        return False
    if pool and not (routing.can_fuse_pool(input, None, norm, pool) and pool.tiles(input.shape)):
        return False
    return room is None or _fits(room, input, (len(input), room.shape[1], *input.shape[2:]))


def _fits(room: Tensor, piece: Tensor, shape: Sequence[int]) -> bool:
    return (room.shape, room.dtype, room.device) == (shape, piece.dtype, piece.device)


def _branched(output: Tensor, pool: Window | None, outlets: Outlets) -> tuple[Tensor, ...]:
    if pool:
        return F.max_pool2d(output, *pool[:3]), output
    views = tuple(
        output if count == output.shape[1] else output.narrow(1, first, count)
        for first, count in outlets.readers
    )
    return views if outlets.is_parted else (output, *views)


def _results(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    activation: Activation,
    pool: Window | None,
    undisturbed: bool,
    steps: Steps,
    outlets: Outlets,
    room: Tensor | None = None,
) -> tuple[Tensor, ...]:
    addend = residual if steps.post_add is None else steps.post_add
    route = routing.route(input, residual, norms[0].weight, norms[-1].weight, *steps)
    if route == "torch operations" or (addend is not None and addend.dtype != input.dtype):
        scale, slopes = step_vectors(steps, input)
        steps = Steps(scale, steps.post_add, slopes)
        output = reference.composite(input, residual, norms, activation, None, steps)
        return _branched(output, pool, outlets)
    if route == "registered ops":
        results = registered.joined_norm(input, residual, norms, activation, pool, steps)
        return results if pool else _branched(results[0], None, outlets)
    plain, is_plain, input, addend = describe(input, addend, norms, activation, pool)
    if plain.sources == ("batch", "running") and running.share_memory(norms):
        assert residual is not None  # its norm reads what the first has written
        first = normalize(input, None, norms[:1], IDENTITY, None, False, False, steps)
        return _branched(routing.normalize(residual, first, norms[1:], activation), None, outlets)
    source = None if residual is None else plain.epilogue.residual
    epilogue = Epilogue(source, activation, pool).with_steps(steps)
    problem = _joined_problem(plain, epilogue, outlets, 0 if room is None else room.shape[1])
    kind = PartedOp if outlets.is_parted else JoinedOp
    op = kind(problem, current_settings(), norms, outlets, undisturbed, is_plain)
    return run(op, (*op.operands(input, addend), *step_vectors(steps, input), room))


def normalize_sum(
    left: Tensor, right: Tensor, norm: Norm, activation: Activation, twin: bool
) -> tuple[Tensor, Any]:
    """`left + right`, and what `routing.normalize` makes of that. See `SummedOp`."""
    if routing.route(left, right, norm.weight) != "plans" or not _lie_alike(left, right):
        total = left + right
        return total, routing.normalize(total, None, (norm,), activation, None, twin)
    problem, is_plain, *addends = describe(left, right, (norm,), activation)
    op = SummedOp(problem, current_settings(), norm, twin, is_plain)
    total, *outputs = run(op, (*addends, norm.weight, norm.bias))
    return total, tuple(outputs) if twin else outputs[0]


def _lie_alike(left: Tensor, right: Tensor) -> bool:
    """So that there is no doubt about the format of their sum."""
    if not _fits(left, right, right.shape) or fits_both_formats(left.shape) or not left.numel():
        return False
    last = is_channels_last(left)
    return None not in (gap_of(x.shape, x.stride(), last) for x in (left, right))


def new_room(like: Tensor, channels: int) -> Tensor:
    """For a concatenation of images that differ from this one only in their channels."""
    shape, last = (like.shape[0], channels, *like.shape[2:]), torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=last)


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


narrow_of = streaming.data_dtype


def add_levels(
    maps: Sequence[Tensor], factors: Sequence[tuple[int, int]], relu: bool, dtype: torch.dtype
) -> Tensor:
    """The sum of the upsampled feature maps, rounded once to `dtype`."""
    expression = upsample_add(tuple(factors), RELU if relu else IDENTITY)
    return streaming.apply(expression, maps, dtype, "upsample_add")


def max_pool(input: Tensor, window: Window, ceil_mode: bool) -> Tensor:
    return streaming.max_pool(input, Pooling(window.size, window.stride, window.padding, ceil_mode))
