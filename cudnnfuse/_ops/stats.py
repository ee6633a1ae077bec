"""`bn_stats`: each channel's mean and variance. Its plans are the halves of the norm's forward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels.layout import fitted, fitted_vector, is_channels_last, new_tensor, new_vector
from .._kernels.structs import NO_NORM
from .._planning import Problem, Settings, prepare
from .._runtime.cudnn import engines
from .._runtime.cudnn.builder import Builder
from .._runtime.plan import BuildOptions, Plan, Run
from .common import formulas
from .common.memo import problem_for
from .common.op import Op, Tensors
from .common.operands import Norm
from .norm import cuda as norm_kernels
from .norm.copies import copying_slices, copying_slices_on_a_miss, unpitched
from .norm.problem import Normalize, NormForward

Moments = Callable[[Tensor], Tensor]
"""From the input to (3, C): count, mean and biased variance."""


@dataclass(frozen=True, eq=False)
class _StatsProblem(Problem[Run]):
    op, pattern, is_tunable = "bn_stats", "stats", True


class StatsForward(_StatsProblem[Moments]):
    def as_norm(self) -> NormForward:
        return NormForward(**self.values(), stage="sums")

    def backend(self, name: str) -> Any:
        if name == "cudnn":
            return SimpleNamespace(
                forward=_on_cudnn,
                graph=_graph,
                candidates=lambda _, options: engines.candidates(_graph(unpitched(self)), options),
            )
        norm = self.as_norm()
        if name == "cuda":
            return SimpleNamespace(
                forward=_on_the_kernel,
                candidates=lambda _, options: norm_kernels.candidates(norm, options),
            )
        return SimpleNamespace(
            forward=lambda *_: Plan(formulas.moments),
            sample=lambda _: norm.backend(name).sample(norm)[:1],
        )


class StatsBackward(_StatsProblem[Normalize]):
    direction = "backward"

    def as_norm(self) -> NormForward:
        """The input's gradient is affine in the input, so the norm's forward computes it."""
        return NormForward(**self.values(), source="given")

    def backend(self, name: str) -> Any:
        norm = self.as_norm()
        own = norm.backend(name)
        return SimpleNamespace(
            backward=lambda _, options: own.forward(norm, options),
            candidates=lambda _, options: own.candidates(norm, options),
            graph=lambda _: own.graph(norm),
            sample=lambda _: own.sample(norm),
        )


@copying_slices_on_a_miss
def _on_the_kernel(problem: StatsForward, options: BuildOptions) -> Plan[Moments]:
    kernel = norm_kernels.Launchable(problem.as_norm(), options)
    rest = (0, *NO_NORM, *NO_NORM, *norm_kernels.image_of(problem.as_norm()))

    def run(input: Tensor) -> Tensor:
        moments = kernel.gpu.empty((3, problem.channels), (problem.channels, 1), torch.float32)
        gaps = norm_kernels.gaps_of(input if problem.pitched else None, None, None)
        kernel.launch(input.data_ptr(), 0, moments.data_ptr(), *rest, *gaps)
        return moments

    return kernel.plan(run)


def _add_nodes(b: Builder) -> None:
    """The sums are taken about a centre, because raw ones lose the variance of offset data."""
    centred = b.graph.sub(b.tensor("input"), b.vector("centre"))
    b.sum_result("sum", centred)
    b.sum_result("squares", b.graph.mul(centred, centred))


def _graph(problem: StatsForward) -> engines.Graph:
    return engines.Graph(problem, _add_nodes, has_reductions=True)


@copying_slices
def _on_cudnn(problem: StatsForward, options: BuildOptions) -> Plan[Moments]:
    engine, count = engines.Engine(_graph(problem), options), problem.per_channel

    def run(input: Tensor) -> Tensor:
        """It sums about each channel's first value to find the mean, and then about the mean."""
        mean = new_vector(problem).copy_(input.as_strided((problem.channels,), (input.stride(1),)))
        for _ in range(2):
            total, squares = new_vector(problem).zero_(), new_vector(problem).zero_()
            engine({"input": input, "centre": mean, "sum": total, "squares": squares})
            offset = total / count
            mean = mean + offset
        var = (squares / count - offset * offset).clamp_(min=0)
        return torch.stack([new_vector(problem).fill_(count), mean, var])

    return Plan(run, engine.workspace_bytes, engine.from_disk)


def run_moments(input: Tensor, channels_last: bool, settings: Settings) -> Tensor:
    problem, input = problem_for(StatsForward, input, channels_last)
    return prepare(problem, settings).run(input)


class StatsOp(Op):
    """The one operand is the input, which may be fake. The outputs are its mean and variance."""

    def __init__(self, input: Tensor, settings: Settings, channels_last: bool) -> None:
        self.problem = StatsForward(tuple(input.shape), input.dtype, input.device, channels_last)
        self.settings = settings

    def forward(self, operands: Tensors) -> list[Tensor]:
        moments = run_moments(operands[0], self.problem.channels_last, self.settings)
        _, mean, var = moments
        return [mean.clone(), var.clone(), moments]  # users may overwrite the first two

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return results[0], results[1]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results[2], operands[0]

    def _as_norm(self, grads: Sequence[Tensor], mean: Tensor) -> Norm:
        count = max(self.problem.per_channel, 1)
        scale, bias = grads[1] * (2 / count), grads[0] / count
        return Norm("given", scale.contiguous(), bias.contiguous(), mean)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        (_, mean, _), input = saved
        mean, input = (
            fitted_vector("mean", mean, self.problem),
            fitted("input", input, self.problem),
        )
        problem, input = problem_for(StatsBackward, input, self.problem.channels_last)
        return [prepare(problem, self.settings).run(input, None, (self._as_norm(grads, mean),))[0]]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        input = fitted("input", saved[1], self.problem)
        mean = formulas.mean_and_var(input)[0]
        grad = formulas.normalized(input, self._as_norm(grads, mean), mean, torch.ones_like(mean))
        return [grad.to(input.dtype)]


class PureStats(NamedTuple):
    channels_last: bool

    @classmethod
    def of(cls, input: Tensor) -> "PureStats":
        return cls(is_channels_last(input))

    def forward(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        return StatsOp(tensors[0], settings, *self).forward(tensors)

    def empty_forward(self, tensors: Tensors) -> list[Tensor]:
        problem = StatsOp(tensors[0], Settings(), *self).problem
        return [new_vector(problem, *rows) for rows in ((), (), (3,))]

    def backward(self, grads: Tensors, saved: Tensors, settings: Settings) -> list[Tensor]:
        return StatsOp(saved[1], settings, *self).backward(grads, saved)

    def empty_backward(self, grads: Tensors, saved: Tensors) -> list[Tensor]:
        return [new_tensor(StatsOp(saved[1], Settings(), *self).problem, saved[1].shape)]
