"""The mathematics of batch norm, as differentiable torch operations."""

import torch
from torch import Tensor

from .operands import Norm


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(vector.shape[0], *[1] * (like.dim() - 2))


def channel_sum(tensor: Tensor) -> Tensor:
    return tensor.sum([0, *range(2, tensor.dim())])


def mean_and_var(input: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance; zeros for an empty batch."""
    input = widened(input)
    if input.numel() == 0:
        return channel_sum(input), channel_sum(input)
    var, mean = torch.var_mean(input, [0, *range(2, input.dim())], correction=0)
    return mean, var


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
