"""The max-pool in torch operations: for CPU tensors, fp64 and higher derivatives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from ..epilogue import reference as encodings
from ..formulas import widened
from ..samples import Sampler
from .problem import MaximumBackward, MaximumForward, MaximumProblem, Scatter, Select


def forward(problem: MaximumForward, options: BuildOptions) -> Plan[Select]:
    return Plan(partial(_select, problem))


def backward(problem: MaximumBackward, options: BuildOptions) -> Plan[Scatter]:
    return Plan(partial(gradient, problem))


def _select(problem: MaximumProblem[Any], input: Tensor) -> Sequence[Tensor]:
    maxima, _, places = encodings.max_pool(input, input, problem.window, problem.ceil_mode)
    output = new_tensor(problem, problem.output_shape).copy_(maxima)
    return output, places.movedim(1, -1).to(torch.uint8).contiguous()


def gradient(problem: MaximumBackward, grad: Tensor, places: Tensor) -> Tensor:
    like = torch.empty(problem.shape, device="meta")
    spread = encodings.unpool(widened(grad), places.movedim(-1, 1), like, problem.window)
    if not is_plain_tensor(spread):  # a batch of gradients
        return spread.to(problem.dtype)
    return new_tensor(problem, problem.shape).copy_(spread)


def sample(problem: MaximumProblem[Any]) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    input = sampler.data(problem.shape)
    if problem.direction == "forward":
        return (input,)
    return sampler.data(problem.output_shape), _select(problem, input)[1]
