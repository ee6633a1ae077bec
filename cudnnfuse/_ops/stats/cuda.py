"""`bn_stats` on the norm's forward kernel."""

import torch
from torch import Tensor

from ..._kernels.structs import NO_NORM
from ..._runtime import BuildOptions, Knobs, Plan
from ..copies import copying_slices_on_a_miss
from ..norm import cuda as norm
from ..norm.problem import Normalize
from .problem import Moments, StatsBackward, StatsForward


def candidates(problem: StatsForward | StatsBackward, options: BuildOptions) -> list[Knobs]:
    return norm.candidates(problem.as_norm(), options)


@copying_slices_on_a_miss
def forward(problem: StatsForward, options: BuildOptions) -> Plan[Moments]:
    kernel = norm.launchable(problem.as_norm(), options)
    rest = (0, *NO_NORM, *NO_NORM, *norm.image_of(problem.as_norm()))

    def run(input: Tensor) -> Tensor:
        moments = kernel.gpu.empty((3, problem.channels), (problem.channels, 1), torch.float32)
        gaps = norm.gaps_of(input if problem.pitched else None, None, None)
        kernel.launch(input.data_ptr(), 0, moments.data_ptr(), *rest, *gaps)
        return moments

    return kernel.plan(run)


def backward(problem: StatsBackward, options: BuildOptions) -> Plan[Normalize]:
    return norm.forward(problem.as_norm(), options)
