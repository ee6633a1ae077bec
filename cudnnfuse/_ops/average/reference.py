"""The average pool in torch operations: for CPU tensors, fp64 and higher derivatives."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..._runtime import BuildOptions, Plan
from ..._torch_private import is_plain_tensor
from ..formulas import widened
from ..samples import Sampler
from .problem import AverageBackward, AverageForward, AverageProblem, Pool


def forward(problem: AverageForward, options: BuildOptions) -> Plan[Pool]:
    return Plan(partial(_pool, problem))


def backward(problem: AverageBackward, options: BuildOptions) -> Plan[Pool]:
    return Plan(partial(gradient, problem))


def _pool(problem: AverageForward, input: Tensor) -> Tensor:
    pooled = F.avg_pool2d(widened(input), *problem.window)
    return new_tensor(problem, problem.output_shape).copy_(pooled)


def gradient(problem: AverageBackward, grad: Tensor) -> Tensor:
    like = torch.zeros((), dtype=problem.compute_dtype, device=problem.device).expand(problem.shape)
    wide = widened(grad).contiguous()
    spread: Tensor = torch.ops.aten.avg_pool2d_backward(wide, like, *problem.window, None)
    if not is_plain_tensor(spread):  # a batch of gradients
        return spread.to(problem.dtype)
    return new_tensor(problem, problem.shape).copy_(spread)


def sample(problem: AverageProblem) -> tuple[Any, ...]:
    is_forward = problem.direction == "forward"
    return (Sampler(problem).data(problem.shape if is_forward else problem.output_shape),)
