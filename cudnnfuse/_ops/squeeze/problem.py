"""The squeeze's two problems, and the signatures of their plans.

Each map's sums let backward find the norm's own without another pass. Both kinds are (3, N, C):

- *Averages*, from forward: of the activation, of its derivative, and of that times the centred
  input.
- *Gate sums*, from the backward of the excitation: the gate, then the sums of the gradient that
  passed it and the activation, and of that times the centred input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._runtime.plan import Run
from ..maps.affine import TABLE_ROWS
from ..maps.problem import NormedProblem
from ..op import Tensors
from ..operands import Norm

SUMS = 3

Squeeze = Callable[[Tensor, Tensor | None, Norm], Tensors]
"""From the input, its (3, C) moments unless the norm is frozen, and the norm, to the (N, C) means,
the averages and the table."""

SqueezeGradient = Callable[[Tensor, Tensor | None, Tensor | None, Tensor, Tensor, Tensor], Tensors]
"""From the gradients of the means and of any gate's product, its gate sums, the input, the averages
and the table, to the gradients of the input, the weight and the bias."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SqueezeProblem(NormedProblem[Run]):
    op = "squeeze"

    @property
    def pattern(self) -> str:
        return "+".join([*self.norm_words, "mean"])

    @property
    def sums_shape(self) -> tuple[int, ...]:
        return SUMS, *self.shape[:2]

    @property
    def reserve_bytes(self) -> int:
        return (TABLE_ROWS + SUMS * self.shape[0]) * self.channels * self.compute_dtype.itemsize


@dataclass(frozen=True, eq=False, kw_only=True)
class SqueezeForward(SqueezeProblem[Squeeze]):
    @cached_property
    def backward(self) -> "SqueezeBackward":
        return SqueezeBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SqueezeBackward(SqueezeProblem[SqueezeGradient]):
    direction = "backward"
