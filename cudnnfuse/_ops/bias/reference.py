"""The bias in torch operations."""

from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import as_dense
from ..._runtime import BuildOptions, Plan
from ..formulas import channel_sum, per_channel, widened
from ..samples import Sampler
from .problem import Add, BiasBackward, BiasForward, Sum


def forward(problem: BiasForward, options: BuildOptions) -> Plan[Add]:
    return Plan(lambda maps, bias, out: torch.add(maps, per_channel(bias, maps), out=out))


def backward(problem: BiasBackward, options: BuildOptions) -> Plan[Sum]:
    def run(grad: Tensor, out: Tensor | None) -> tuple[Tensor, Tensor]:
        dense = as_dense(grad, channels_last=True) if out is None else out.copy_(grad)
        return dense, channel_sum(widened(grad)).to(grad.dtype)

    return Plan(run)


def sample(problem: BiasForward | BiasBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    maps = sampler.data(problem.shape)
    if isinstance(problem, BiasBackward):
        return maps, None
    return maps, sampler.vector().to(maps.dtype), maps
