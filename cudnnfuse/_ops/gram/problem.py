"""The Gram route's two problems."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..conv.problem import GemmProblem
from ..operands import Norm

Measure = Callable[[Tensor, Tensor, Norm], Tensor]
"""From the input, the weight and the norm, whose buffers it moves, to the reserve."""

Gradients = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]
"""From the gradient of the norm's output, the input, the weight and the reserve, to the gradients
of the input, the weight, and the norm's weight and bias."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GramProblem(GemmProblem[Run]):
    op, pattern = "gram", "gram"

    filters: int

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.filters, *self.shape[2:]

    @property
    def reserve_sizes(self) -> tuple[int, ...]:
        """In fp32, as `Reserve` in kernels/algebra.cuh has them: four vectors over the filters,
        three over the channels, and the covariance of each filter's output with each channel."""
        return *[self.filters] * 4, *[self.channels] * 3, self.filters * self.channels

    @property
    def reserve_bytes(self) -> int:
        return 4 * sum(self.reserve_sizes)

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN has no graph for the Gram route")

    def own_fields(self) -> Fields:
        return {"filters": self.filters}


@dataclass(frozen=True, eq=False, kw_only=True)
class GramForward(GramProblem[Measure]):
    def backward(self) -> "GramBackward":
        return GramBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class GramBackward(GramProblem[Gradients]):
    direction = "backward"
