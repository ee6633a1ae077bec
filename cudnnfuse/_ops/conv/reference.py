"""Torch's convolution."""

from typing import Any

from ..._runtime import BuildOptions, Plan
from ..samples import Sampler
from .problem import ConvForward, Convolve


def forward(problem: ConvForward, options: BuildOptions) -> Plan[Convolve]:
    return Plan(problem.window.convolve)


def sample(problem: ConvForward) -> tuple[Any, ...]:
    sampler = Sampler(problem)
    return sampler.data(problem.shape), sampler.data(problem.weight_shape).clone(), None
