"""The squeeze in torch operations: for CPU tensors, fp64 and higher derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from .. import formulas, running
from ..formulas import widened
from ..maps.affine import Affine, sample_table
from ..op import Tensors
from ..operands import Norm
from ..samples import Sampler
from .problem import Squeeze, SqueezeBackward, SqueezeForward, SqueezeGradient


def forward(problem: SqueezeForward, options: BuildOptions) -> Plan[Squeeze]:
    return Plan(partial(_squeeze, problem))


def backward(problem: SqueezeBackward, options: BuildOptions) -> Plan[SqueezeGradient]:
    return Plan(partial(gradients, problem))


def _squeeze(problem: SqueezeForward, input: Tensor, moments: Tensor | None, norm: Norm) -> Tensors:
    affine = Affine.of(norm, None if moments is None else moments[1:])
    value = affine.apply(input)
    derivative = problem.activation.gradient(torch.ones_like(value), value)
    terms = problem.activation.apply(value), derivative, derivative * affine.centred(input)
    averages = torch.stack([term.mean((2, 3)) for term in terms])
    means, table = averages[0].to(problem.dtype, copy=True), torch.stack(affine)
    if moments is not None:
        running.update(norm, moments[1], moments[2], problem.per_channel)
    return means, averages, table


def gradients(
    problem: SqueezeBackward,
    means_grad: Tensor,
    product_grad: Tensor | None,
    gate_sums: Any,
    input: Tensor,
    averages: Tensor,
    table: Tensor,
    norm: Norm | None = None,
) -> Tensors:
    """Given forward's `norm`, its results can be differentiated again."""
    affine = Affine.restored(table, input, norm)
    grad = (widened(means_grad) / problem.pixels)[:, :, None, None].expand(problem.shape)
    if product_grad is not None:
        grad = grad + product_grad * gate_sums[0, :, :, None, None]
    grad = problem.activation.gradient(grad, affine.apply(input))
    input_grad, *vectors = affine.gradients(grad, input, problem.source)
    if not is_plain_tensor(input_grad):  # a batch of gradients
        return input_grad.to(problem.dtype), *vectors
    return new_tensor(problem, problem.shape).copy_(input_grad), *vectors


def sample(problem: SqueezeForward | SqueezeBackward) -> tuple[Any, ...]:
    sampler, batch = Sampler(problem), problem.shape[0]
    input = sampler.data(problem.shape)
    if isinstance(problem, SqueezeForward):
        moments = formulas.moments(input) if problem.source == "batch" else None
        return input, moments, sampler.norm(problem.source)
    means_grad, table = sampler.vector(batch).to(problem.dtype), sample_table(sampler)
    averages = _squeeze(
        SqueezeForward(**problem.values()),
        input,
        None,
        Norm("running", table[2], table[3], table[0], table[1] ** -2),
    )[1]
    return means_grad, None, None, input, averages, table
