"""The passes of `bn_stats` over plans, with no autograd in them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._kernels import layout
from ..._kernels.layout import is_channels_last
from ..._planning import Settings, prepare
from .. import formulas
from ..memo import problem_for
from ..op import Op, Tensors
from ..operands import Norm
from .problem import StatsBackward, StatsForward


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
        return [
            moments[1].clone(),
            moments[2].clone(),
            moments,
        ]  # users may overwrite the first two

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return results[0], results[1]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return results[2], operands[0]

    def _as_norm(self, grads: Sequence[Tensor], mean: Tensor) -> Norm:
        count = max(self.problem.per_channel, 1)
        scale, bias = grads[1] * (2 / count), grads[0] / count
        return Norm("given", scale.contiguous(), bias.contiguous(), mean)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        mean = layout.fitted_vector("mean", saved[0][1], self.problem)
        input = layout.fitted("input", saved[1], self.problem)
        problem, input = problem_for(StatsBackward, input, self.problem.channels_last)
        return [prepare(problem, self.settings).run(input, None, (self._as_norm(grads, mean),))[0]]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        input = layout.fitted("input", saved[1], self.problem)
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
        return [layout.new_vector(problem, *rows) for rows in ((), (), (3,))]

    def backward(self, grads: Tensors, saved: Tensors, settings: Settings) -> list[Tensor]:
        return StatsOp(saved[1], settings, *self).backward(grads, saved)

    def empty_backward(self, grads: Tensors, saved: Tensors) -> list[Tensor]:
        return [layout.new_tensor(StatsOp(saved[1], Settings(), *self).problem, saved[1].shape)]
