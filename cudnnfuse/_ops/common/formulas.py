"""The mathematics of the norms, as differentiable torch operations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .operands import Norm


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    """A (C,) or (N, C) vector, shaped to broadcast over the pixels."""
    return vector.view(*vector.shape, *[1] * (like.dim() - 2))


def channel_sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def mean_and_var(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance; zeros for an empty batch."""
    input = widened(input)
    if input.numel() == 0:
        return channel_sum(input), channel_sum(input)
    var, mean = torch.var_mean(input, [0, *range(2, input.dim())], correction=0)
    return mean, var


def pixel_sum(tensor: Tensor) -> Tensor:
    """(N, C)."""
    return tensor.sum(list(range(2, tensor.dim()))) if tensor.dim() > 2 else tensor


def shifted(input: Tensor, shifts: Sequence[Tensor]) -> Tensor:
    """The input plus some (C,) or (N, C) vectors, not rounded to the input's dtype."""
    total = widened(input)
    for shift in shifts:
        total = total + per_channel(shift.to(total.dtype), total)
    return total


def _for_each_channel(of_groups: Tensor, channels: int) -> Tensor:
    batch, groups, _ = of_groups.shape
    return of_groups.expand(batch, groups, channels // groups).reshape(batch, channels)


def group_mean(vectors: Tensor, groups: int) -> Tensor:
    """(N, C) to (N, C): each entry is replaced by the mean over its group."""
    batch, channels = vectors.shape
    grouped = vectors.reshape(batch, groups, channels // groups)
    return _for_each_channel(grouped.mean(2, keepdim=True), channels)


def group_mean_and_var(input: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Each (N, C): the mean and biased variance of the channel's group; zeros if it is empty."""
    if input.numel() == 0:
        return pixel_sum(input), pixel_sum(input)
    batch, channels = input.shape[:2]
    grouped = input.reshape(batch, groups, channels // groups * math.prod(input.shape[2:]))
    var, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    return _for_each_channel(mean, channels), _for_each_channel(var, channels)


def moments(input: Tensor) -> Tensor:
    """(3, C): count, mean and biased variance."""
    mean, var = mean_and_var(input)
    return torch.stack([torch.full_like(mean, input.numel() // input.shape[1]), mean, var])


def merge_moments(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Count, mean and biased variance of a batch, from those of its parts: (parts, 3, C)."""
    counts, means, variances = moments.unbind(1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    # Centred on the largest part, so that equal means merge exactly.
    centre = means.gather(0, counts.argmax(0, keepdim=True))[0]
    mean = centre + (shares * (means - centre)).sum(0)
    return count, mean, (shares * variances + (shares.sqrt() * (means - mean)).square()).sum(0)


def scale_of(norm: Norm, invstd: Tensor) -> Tensor:
    return invstd if norm.weight is None else invstd * norm.weight.to(invstd.dtype)


def normalized(input: Tensor, norm: Norm, mean: Tensor, invstd: Tensor) -> Tensor:
    centred = widened(input) - per_channel(mean, input)
    scaled = centred * per_channel(scale_of(norm, invstd), input)
    return scaled if norm.bias is None else scaled + per_channel(norm.bias.to(mean.dtype), input)
