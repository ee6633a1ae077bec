"""The sum in torch operations: for CPU tensors, fp64 and higher derivatives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import strides_of
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from ..formulas import widened
from ..piece.reference import gathered
from ..samples import Sampler
from .problem import Add, LevelsBackward, LevelsForward, LevelsProblem, Share, Term


def forward(problem: LevelsForward, options: BuildOptions) -> Plan[Add]:
    return Plan(partial(_add, problem))


def backward(problem: LevelsBackward, options: BuildOptions) -> Plan[Share]:
    return Plan(partial(gradient, problem))


def new_maps(problem: LevelsProblem[Any], term: Term) -> Tensor:
    shape, dtype = problem.shape_of(term), problem.dtype_of(term)
    return torch.empty_strided(
        shape, strides_of(problem, shape), dtype=dtype, device=problem.device
    )


def _add(problem: LevelsForward, maps: Sequence[Tensor]) -> Tensor:
    first, *others = (
        widened(tensor).repeat_interleave(term.down, 2).repeat_interleave(term.across, 3)
        for tensor, term in zip(maps, problem.terms, strict=True)
    )
    total = sum(others, first)
    return new_maps(problem, problem.result).copy_(total.relu() if problem.relu else total)


def gradient(problem: LevelsBackward, grad: Tensor, output: Tensor | None) -> Tensor:
    (term,), grad = problem.terms, widened(grad)
    share = gathered(grad if output is None else torch.where(output <= 0, 0.0, grad), term[:2])
    if not is_plain_tensor(share):  # a batch of gradients
        return share.to(problem.dtype_of(term))
    return new_maps(problem, term).copy_(share)


def sample(problem: LevelsProblem[Any]) -> tuple[Any, ...]:
    sampler = Sampler(problem)

    def maps(term: Term) -> Tensor:
        return new_maps(problem, term).copy_(sampler.data(problem.shape_of(term)))

    if problem.direction == "forward":
        return ([maps(term) for term in problem.terms],)
    return maps(problem.result), maps(problem.result).relu_() if problem.relu else None
