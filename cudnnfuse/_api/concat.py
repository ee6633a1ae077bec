"""A concatenation, as a captured graph calls it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._autograd import run
from .._ops import is_channels_last
from .._ops.common.formulas import per_channel
from .._ops.concat import ConcatenateOp, concatenated_shape
from .._ops.resize import Upsampling, with_whole_factors
from .._planning import current_settings
from . import routing


def _fits(buffer: Tensor, input: Tensor, shape: Sequence[int]) -> bool:
    return (buffer.shape, buffer.dtype, buffer.device) == (shape, input.dtype, input.device)


def concatenate(
    inputs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    upsamplings: Sequence[Upsampling],
    wants_dense_gradient: Sequence[bool],
    buffer: Tensor | None,
) -> Tensor:
    """`torch.cat` of the inputs' channels, each with its bias or upsampled.

    Those already in the buffer stay as they are.
    """
    inputs, upsamplings = with_whole_factors(inputs, upsamplings)
    first = inputs[0]
    are_alike = all(
        is_channels_last(input) and (input.dtype, input.device) == (first.dtype, first.device)
        for input in inputs
    )
    can_plan = are_alike and routing.route(*inputs, *biases) == "plans"
    if not (shape := can_plan and concatenated_shape(inputs, upsamplings)):
        return _in_torch(inputs, biases, upsamplings)
    if buffer is not None and not _fits(buffer, first, shape):
        buffer = None
    op = ConcatenateOp(shape, upsamplings, wants_dense_gradient, current_settings())
    return run(op, (*inputs, *biases, buffer))[0]


def _in_torch(
    inputs: Sequence[Tensor], biases: Sequence[Tensor | None], upsamplings: Sequence[Upsampling]
) -> Tensor:
    known = (own.sides(input.shape[2:]) for input, own in zip(inputs, upsamplings, strict=True))
    sides = next(filter(None, known))
    parts = [
        own.in_torch(input, sides)
        if bias is None
        else (input + per_channel(bias, input)).to(input.dtype)
        for input, bias, own in zip(inputs, biases, upsamplings, strict=True)
    ]
    return channels_last_cat(parts)


def channels_last_cat(inputs: Sequence[Tensor]) -> Tensor:
    """Torch's concatenation along the channels. Its own makes sequences channels-first."""
    if inputs[0].dim() != 3:
        return torch.cat(list(inputs), 1)
    return torch.cat([each.mT for each in inputs], 2).mT
