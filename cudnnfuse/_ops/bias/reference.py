"""The bias in torch operations."""

from typing import Any

from torch import Tensor

from ..._runtime import BuildOptions, Plan
from ..formulas import channel_sum, per_channel, widened
from ..layout import as_dense
from ..samples import Sampler
from .problem import Add, BiasBackward, BiasForward, Sum


def forward(problem: BiasForward, options: BuildOptions) -> Plan[Add]:
    return Plan(lambda maps, bias: maps.add_(per_channel(bias, maps)))


def backward(problem: BiasBackward, options: BuildOptions) -> Plan[Sum]:
    def run(grad: Tensor) -> tuple[Tensor, Tensor]:
        return as_dense(grad, channels_last=True), channel_sum(widened(grad)).to(grad.dtype)

    return Plan(run)


def sample(problem: BiasForward | BiasBackward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    maps = sampler.data(problem.shape)
    return (maps,) if isinstance(problem, BiasBackward) else (maps, sampler.vector().to(maps.dtype))
