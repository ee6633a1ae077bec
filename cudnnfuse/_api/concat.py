"""A concatenation, as a captured graph calls it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._ops import is_channels_last
from .._ops.concat import ConcatenateOp, Entry, joined_shape
from .._planning import current_settings
from . import routing


def _fits(buffer: Tensor, input: Tensor, shape: Sequence[int]) -> bool:
    return (buffer.shape, buffer.dtype, buffer.device) == (shape, input.dtype, input.device)


def concatenate(
    inputs: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    entries: Sequence[Entry],
    buffer: Tensor | None,
) -> Tensor:
    """`torch.cat` of the inputs' channels, each with its bias or upsampled.

    Those already in the buffer stay as they are.
    """
    shape, first = joined_shape(inputs, entries), inputs[0]
    are_alike = all(
        is_channels_last(input) and (input.dtype, input.device) == (first.dtype, first.device)
        for input in inputs
    )
    if shape is None or not are_alike or routing.route(*inputs, *biases) != "plans":
        return torch.cat(list(map(_completed, inputs, biases, entries)), 1)
    if buffer is not None and not _fits(buffer, first, shape):
        buffer = None
    return run(ConcatenateOp(shape, entries, current_settings()), (*inputs, *biases, buffer))[0]


def _completed(input: Tensor, bias: Tensor | None, entry: Entry) -> Tensor:
    if bias is not None:
        return (input + bias[:, None, None]).to(input.dtype)
    return _upsampled(input, entry[:2])


def _upsampled(images: Tensor, factors: tuple[int, int]) -> Tensor:
    return images if factors == (1, 1) else F.interpolate(images, scale_factor=factors)
