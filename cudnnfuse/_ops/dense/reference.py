"""The dense layer in torch operations: for CPU tensors, fp64 and higher derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from .. import formulas, running
from ..formulas import per_channel, widened
from ..maps.affine import Affine, sample_table
from ..op import Tensors
from ..operands import Norm
from ..samples import Sampler
from .problem import DenseBackward, DenseForward, Layer, LayerGradient


def forward(problem: DenseForward, options: BuildOptions) -> Plan[Layer]:
    return Plan(partial(_layer, problem))


def backward(problem: DenseBackward, options: BuildOptions) -> Plan[LayerGradient]:
    return Plan(partial(_accumulate, problem))


def _layer(
    problem: DenseForward,
    joined: Tensor,
    feature: Tensor,
    earlier_moments: Tensor | None,
    feature_moments: Tensor | None,
    norm: Norm,
) -> Tensors:
    problem.feature_of(joined).copy_(feature)
    moments = None
    if feature_moments is not None:
        moments = feature_moments.new_empty(2, problem.channels)
        problem.feature_of(moments).copy_(feature_moments[1:])
        if earlier_moments is not None:
            problem.earlier_of(moments).copy_(earlier_moments)
    affine = Affine.of(norm, moments)
    output = new_tensor(problem, problem.shape)
    output.copy_(problem.activation.apply(affine.apply(joined)))
    table = torch.stack(affine)
    if moments is not None:
        running.update(norm, moments[0], moments[1], problem.per_channel)
    return output, moments, table


def gradients(
    problem: DenseBackward,
    grad: Tensor | None,
    joined_grad: Tensor | None,
    moments_grad: Tensor | None,
    joined: Tensor,
    affine: Affine,
) -> list[Any]:
    """The whole of joined's gradient, then the weight's and the bias's."""
    shares = [] if joined_grad is None else [widened(joined_grad)]
    if moments_grad is not None:
        mean_grad, var_grad = (per_channel(row, joined) for row in moments_grad)
        shares.append((mean_grad + 2 * var_grad * affine.centred(joined)) / problem.per_channel)
    vectors: list[Any] = [None, None]
    if grad is not None:
        gated = problem.activation.gradient(widened(grad), affine.apply(joined))
        own, *vectors = affine.gradients(gated, joined, problem.source)
        shares.append(own)
    return [sum(shares[1:], shares[0]).to(problem.dtype), *vectors]


def _accumulate(
    problem: DenseBackward,
    grad: Tensor,
    joined_grad: Tensor | None,
    moments_grad: Tensor | None,
    joined: Tensor,
    table: Tensor,
    total: Tensor,
) -> Tensors:
    whole, *vectors = gradients(problem, grad, joined_grad, moments_grad, joined, Affine(*table))
    total.copy_(whole)
    feature_grad = new_tensor(problem, problem.feature_shape).copy_(problem.feature_of(whole))
    return None, feature_grad, *vectors


def sample(problem: DenseForward | DenseBackward) -> tuple[Any, ...]:
    sampler, has_moments = Sampler(problem), problem.source == "batch"
    joined = sampler.data(problem.shape)
    if isinstance(problem, DenseBackward):
        grad, so_far, total = (sampler.data(problem.shape) for _ in range(3))
        moments_grad = sampler.vector(2) if has_moments else None
        return grad, so_far, moments_grad, joined, sample_table(sampler), total
    feature, norm = sampler.data(problem.feature_shape), sampler.norm(problem.source)
    if not has_moments:
        return joined, feature, None, None, norm
    earlier = problem.earlier_of(formulas.moments(joined)[1:]).contiguous()
    return joined, feature, earlier if problem.earlier else None, formulas.moments(feature), norm
