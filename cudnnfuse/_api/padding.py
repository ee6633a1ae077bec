"""Runs convolutions and norms of a captured graph on channels that are padded with zeros."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._kernels.layout import MAX_REMEMBERED
from .._kernels.stream import PaddedGroups
from .._kernels.stream.groups import unpadded_shape
from .._ops import Activation, Norm, Window
from .._ops.common import running
from .._ops.pad_groups import PadGroupsOp
from .._ops.padded_norm import PaddedNorm, PaddedNormOp
from .._planning import current_settings
from . import routing
from .conv_norm import as_autocast, convolve_if_planned
from .streaming import is_supported

# A problem works out its passes once, so the same object must serve every call.
_padded_norm = lru_cache(MAX_REMEMBERED)(PaddedNorm)


def padded_filters(
    weight: Tensor, more_filters: int, more_channels: int, groups: int = 1
) -> Tensor:
    """A channels-last copy, with so many zero filters and zero channels after each group's own."""
    grouped = weight.movedim(1, -1).unflatten(0, (groups, -1))
    margins = 0, more_channels, *[0, 0] * (weight.dim() - 2), 0, more_filters
    return F.pad(grouped, margins).contiguous().flatten(0, 1).movedim(-1, 1)


def convolve_in_padded_groups(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    groups: PaddedGroups,
    is_input_padded: bool,
    is_output_padded: bool,
) -> Tensor:
    """`torch.conv2d`, for groups that have as many filters as channels.

    A side that is not padded gets a copy into the padded groups, or out of them.
    """
    input, weight, bias = as_autocast(input, weight, bias)
    (own, wide), count, settings = groups, window.groups, current_settings()
    padded_window = window._replace(filters=count * wide)
    if not is_supported(input, weight, bias):
        output = window.convolve(groups.unpadded(input) if is_input_padded else input, weight, bias)
        return groups.padded(output) if is_output_padded else output
    if bias is not None:
        bias = F.pad(bias.unflatten(0, (count, own)), (0, wide - own)).flatten()
    if not is_input_padded:
        (input,) = run(PadGroupsOp(count, own, wide, settings), (input,))
    weight = padded_filters(weight, wide - own, wide - own, count)
    output = convolve_if_planned(input, weight, bias, padded_window)
    return (
        output if is_output_padded else run(PadGroupsOp(count, wide, own, settings), (output,))[0]
    )


def normalize_in_padded_groups(
    input: Tensor,
    norm: Norm,
    activation: Activation,
    padded_input: PaddedGroups | None,
    padded_output: PaddedGroups | None,
) -> Tensor:
    if not is_supported(input, norm.weight):
        input = padded_input.unpadded(input) if padded_input else input
        output: Tensor = routing.normalize(input, None, (norm,), activation)
        return padded_output.padded(output) if padded_output else output
    data = unpadded_shape(input, padded_input), input.dtype, input.device
    sides = {"padded_input": padded_input, "padded_output": padded_output}
    problem = _padded_norm(*data, source=norm.source, activation=activation, **sides)
    return run(PaddedNormOp(problem, current_settings(), norm), (input, norm.weight, norm.bias))[0]


def normalize_padded(input: Tensor, norm: Norm, activation: Activation, padding: int) -> Tensor:
    """For an input whose last channels are zeros that the norm has no parameters for."""
    weight, bias = _padded(norm.weight, norm.bias, padding)
    mean, var = _padded(norm.mean, norm.var, padding)
    own = norm._replace(weight=weight, bias=bias, mean=mean, var=var)
    output: Tensor = routing.normalize(input, None, (own,), activation)
    if norm.source == "batch":
        for buffer, moved in (norm.mean, mean), (norm.var, var):
            if buffer is not None and moved is not None:
                running.writable(buffer).copy_(moved[:-padding])
    return output


def _padded(first: Tensor | None, second: Tensor | None, padding: int) -> list[Tensor | None]:
    if first is not None and second is not None and first.dtype == second.dtype:
        return list(F.pad(torch.stack([first, second]), (0, padding)))  # in fewer launches
    return [None if each is None else F.pad(each, (0, padding)) for each in (first, second)]
