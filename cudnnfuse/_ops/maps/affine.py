"""A norm whose statistics are known, in torch operations.

Forward leaves a *table* of shape (4, C) for backward: mean, inverse deviation, weight and bias.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import formulas
from ..formulas import channel_sum, per_channel, widened
from ..operands import Norm, Source
from ..samples import Sampler

TABLE_ROWS = 4


class Affine(NamedTuple):
    mean: Tensor
    invstd: Tensor
    weight: Tensor
    bias: Tensor

    @classmethod
    def of(cls, norm: Norm, moments: Tensor | None) -> "Affine":
        """From the batch's mean and variance, or else from the running ones."""
        statistics: Any = (norm.mean, norm.var) if moments is None else moments
        mean, var = statistics
        weight = torch.ones_like(mean) if norm.weight is None else norm.weight
        bias = torch.zeros_like(mean) if norm.bias is None else norm.bias
        return cls(mean, (var + norm.eps).rsqrt(), weight, bias)

    @classmethod
    def restored(cls, table: Tensor, input: Tensor, norm: Norm | None = None) -> "Affine":
        """Given forward's norm, it is again a function of the input and the parameters."""
        mean, invstd, weight, bias = table.detach()
        if norm is None or not torch.is_grad_enabled():
            return cls(mean, invstd, weight, bias)
        if norm.source == "batch":
            mean, var = formulas.mean_and_var(input)
            invstd = (var + norm.eps).rsqrt()
        return cls(mean, invstd, _tied(weight, norm.weight), _tied(bias, norm.bias))

    def centred(self, input: Tensor) -> Tensor:
        return widened(input) - per_channel(self.mean, input)

    def apply(self, input: Tensor) -> Tensor:
        scale = per_channel(self.weight * self.invstd, input)
        return self.centred(input) * scale + per_channel(self.bias, input)

    def gradients(self, grad: Tensor, input: Tensor, source: Source) -> list[Tensor]:
        """Those of the input, the weight and the bias, from that of `apply`'s result."""
        unit = self.centred(input) * per_channel(self.invstd, input)
        weight_grad, bias_grad = channel_sum(grad * unit), channel_sum(grad)
        if source == "batch":
            shared = per_channel(bias_grad, input) + unit * per_channel(weight_grad, input)
            grad = grad - shared / (input.numel() // input.shape[1])
        return [grad * per_channel(self.weight * self.invstd, input), weight_grad, bias_grad]


def _tied(value: Tensor, parameter: Tensor | None) -> Tensor:
    """The value that forward saw, with the parameter's derivative."""
    if parameter is None or not parameter.requires_grad:
        return value
    return value + (parameter - parameter.detach())


def sample_table(sampler: Sampler) -> Tensor:
    return torch.stack([sampler.positive_vector() for _ in range(TABLE_ROWS)])
