"""`bn_stats` on cuDNN."""

import torch
from torch import Tensor

from ..._kernels.layout import new_vector
from ..._runtime import BuildOptions, Knobs, Plan
from ..._runtime.cudnn import engines
from ..._runtime.cudnn.builder import Builder
from ..copies import copying_slices, unpitched
from ..norm import cudnn as norm
from ..norm import graphs
from ..norm.problem import Normalize
from .problem import Moments, StatsBackward, StatsForward


def _add_nodes(b: Builder) -> None:
    """Sums about a centre that the caller picks: raw ones lose the variance of offset data."""
    centred = b.graph.sub(b.tensor("input"), b.vector("centre"))
    b.sum_result("sum", centred)
    b.sum_result("squares", b.graph.mul(centred, centred))


def graph(problem: StatsForward | StatsBackward) -> engines.Graph:
    if problem.direction == "backward":
        return graphs.graph(problem.as_norm())
    return engines.Graph(problem, _add_nodes, has_reductions=True)


def candidates(problem: StatsForward, options: BuildOptions) -> list[Knobs]:
    return engines.candidates(graph(unpitched(problem)), options)


@copying_slices
def forward(problem: StatsForward, options: BuildOptions) -> Plan[Moments]:
    engine, count = engines.Engine(graph(problem), options), problem.per_channel

    def run(input: Tensor) -> Tensor:
        """Twice over: about each channel's first value to find the mean, then about the mean."""
        mean = new_vector(problem).copy_(input.as_strided((problem.channels,), (input.stride(1),)))
        for _ in range(2):
            total, squares = new_vector(problem).zero_(), new_vector(problem).zero_()
            engine({"input": input, "centre": mean, "sum": total, "squares": squares})
            offset = total / count
            mean = mean + offset
        var = (squares / count - offset * offset).clamp_(min=0)
        return torch.stack([new_vector(problem).fill_(count), mean, var])

    return Plan(run, engine.workspace_bytes, engine.from_disk)


def backward(problem: StatsBackward, options: BuildOptions) -> Plan[Normalize]:
    return norm.forward(problem.as_norm(), options)
