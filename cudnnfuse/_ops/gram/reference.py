"""What the Gram route computes, the direct way: from the convolution's output, in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import as_images, as_matrix
from ..._runtime import BuildOptions, Plan
from .. import running
from ..formulas import scale_of
from ..operands import Norm
from ..samples import Sampler
from .problem import Gradients, GramBackward, GramForward, Measure


def _times(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


def _centred(input: Tensor) -> Tensor:
    """As a matrix. The second step removes what rounding left of a large mean."""
    rows = as_matrix(input)
    rows = rows - rows.mean(0)
    return rows - rows.mean(0)


def centred_output(input: Tensor, weight: Tensor) -> Tensor:
    """As a matrix."""
    return _times(_centred(input), weight.float().flatten(1).T)


def forward(problem: GramForward, options: BuildOptions) -> Plan[Measure]:
    def run(input: Tensor, weight: Tensor, norm: Norm) -> Tensor:
        rows, output = as_matrix(input), centred_output(input, weight)
        means, var = rows.mean(0), output.square().mean(0)
        mean, invstd = (weight.flatten(1) * means).sum(1), (var + norm.eps).rsqrt()
        scale = scale_of(norm, invstd)
        shift = (0 if norm.bias is None else norm.bias) - mean * scale
        running.update(norm, mean, var, len(rows))
        covariances = _times(output.T, rows - means) / len(rows)
        of_channels = means, torch.zeros_like(means), means  # no channel gets a centre
        return torch.cat([scale, shift, invstd, scale, *of_channels, covariances.flatten()])

    return Plan(run)


def gradients(
    grad: Tensor, input: Tensor, weight: Tensor, scale: Tensor, invstd: Tensor
) -> Sequence[Tensor]:
    """Differentiable."""
    rows, normalized = as_matrix(grad), centred_output(input, weight) * invstd
    gain_grad, bias_grad = (rows * normalized).sum(0), rows.sum(0)
    output_grad = scale * (rows - (bias_grad + normalized * gain_grad) / rows.shape[0])
    input_grad = as_images(_times(output_grad, weight.float().flatten(1)), input)
    # The output's gradient sums to zero, so the input's mean would only magnify its rounding.
    weight_grad = _times(output_grad.T, _centred(input)).view(weight.shape)
    return input_grad.to(input.dtype), weight_grad.to(weight.dtype), gain_grad, bias_grad


def backward(problem: GramBackward, options: BuildOptions) -> Plan[Gradients]:
    def run(grad: Tensor, input: Tensor, weight: Tensor, reserve: Tensor) -> Sequence[Tensor]:
        _, _, invstd, scale, *_ = reserve.split(list(problem.reserve_sizes))
        return gradients(grad, input, weight, scale, invstd)

    return Plan(run)


def sample(problem: GramForward | GramBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    operands = sampler.data(problem.shape), sampler.data((problem.filters, problem.channels, 1, 1))
    if isinstance(problem, GramForward):
        return *operands, sampler.norm("batch")
    measure = forward(GramForward(**problem.values()), BuildOptions()).run
    return sampler.data(problem.output_shape), *operands, measure(*operands, sampler.norm("batch"))
