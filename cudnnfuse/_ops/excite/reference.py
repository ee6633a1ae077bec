"""The excitation in torch operations: for CPU tensors, fp64 and higher derivatives."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..epilogue import IDENTITY
from ..formulas import widened
from ..maps.affine import Affine, sample_table
from ..op import Tensors
from ..samples import Sampler
from .problem import Excite, ExciteBackward, ExciteForward, ExciteGradient


def forward(problem: ExciteForward, options: BuildOptions) -> Plan[Excite]:
    return Plan(partial(_excite, problem))


def backward(problem: ExciteBackward, options: BuildOptions) -> Plan[ExciteGradient]:
    return Plan(partial(_sums, problem))


def _gated_sum(activated: Tensor, gate: Tensor, residual: Tensor | None) -> Tensor:
    product = activated * gate[:, :, None, None]
    return product if residual is None else product + residual


def _excite(
    problem: ExciteForward, input: Tensor, table: Tensor, gate: Tensor, residual: Tensor | None
) -> Tensor:
    activated = problem.activation.apply(Affine(*table).apply(input))
    output = problem.outer.apply(_gated_sum(activated, gate, residual))
    return new_tensor(problem, problem.shape).copy_(output)


def gradients(
    problem: ExciteBackward,
    grads: Tensors,
    input: Tensor,
    affine: Affine,
    gate: Tensor,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the product, the gate and the norm's result, not yet rounded."""
    value = affine.apply(input)
    activated = problem.activation.apply(value)
    grad = sum(map(widened, grads[1:]), widened(grads[0]))
    grad = problem.outer.gradient(grad, _gated_sum(activated, gate, residual))
    value_grad = problem.activation.gradient(grad * gate[:, :, None, None], value)
    return grad, (grad * activated).sum((2, 3)), value_grad


def _sums(
    problem: ExciteBackward,
    grads: Tensors,
    input: Tensor,
    table: Tensor,
    gate: Tensor,
    residual: Tensor | None,
) -> Tensors:
    affine = Affine(*table)
    product_grad, gate_grad, value_grad = gradients(problem, grads, input, affine, gate, residual)
    sums = [term.sum((2, 3)) for term in (value_grad, value_grad * affine.centred(input))]
    grad = grads[0]
    if problem.outer != IDENTITY:
        grad = new_tensor(problem, problem.shape).copy_(product_grad)
    return grad, gate_grad.to(problem.dtype), torch.stack([widened(gate), *sums])


def sample(problem: ExciteForward | ExciteBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    gate = sampler.vector(problem.shape[0]).to(problem.dtype)
    gating = sampler.data(problem.shape), sample_table(sampler), gate
    if isinstance(problem, ExciteForward):
        return *gating, sampler.data(problem.shape) if problem.adds else None
    residual = sampler.data(problem.shape) if problem.keeps_residual else None
    return [sampler.data(problem.shape)], *gating, residual
