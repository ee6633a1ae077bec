"""Runs convolutions and norms of a captured graph on channels that are padded with zeros."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd import run
from .._ops import Activation, Norm, Window
from .._ops.common import running
from .._ops.pad_groups import PadGroupsOp
from .._planning import current_settings
from . import routing
from .conv_norm import as_autocast, can_convolve, convolve_if_planned
from .streaming import is_supported


def padded_filters(
    weight: Tensor, more_filters: int, more_channels: int, groups: int = 1
) -> Tensor:
    """A channels-last copy, with so many zero filters and zero channels after each group's own."""
    grouped = weight.movedim(1, -1).unflatten(0, (groups, -1))
    margins = 0, more_channels, *[0, 0] * (weight.dim() - 2), 0, more_filters
    return F.pad(grouped, margins).contiguous().flatten(0, 1).movedim(-1, 1)


def convolve_in_padded_groups(
    input: Tensor, weight: Tensor, bias: Tensor | None, window: Window, width: int
) -> Tensor:
    """`torch.conv2d`, for groups that have as many filters as channels, and fewer than `width`."""
    input, weight, bias = as_autocast(input, weight, bias)
    groups, own, settings = window.groups, weight.shape[1], current_settings()
    if not (can_convolve(input, weight, bias, window) and is_supported(input, weight, bias)):
        return window.convolve(input, weight, bias)
    if bias is not None:
        bias = F.pad(bias.unflatten(0, (groups, own)), (0, width - own)).flatten()
    (input,) = run(PadGroupsOp(groups, own, width, settings), (input,))
    weight = padded_filters(weight, width - own, width - own, groups)
    output = convolve_if_planned(input, weight, bias, window._replace(filters=groups * width))
    return run(PadGroupsOp(groups, width, own, settings), (output,))[0]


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
