"""The two problems of a concatenation's piece, and the signatures of their plans."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..._planning import Problem
from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run

FACTORS = (1, 2, 4, 8)
"""Torch finds the nearest pixel with a float's reciprocal, which is exact for these."""

Spread = Callable[[Tensor, Tensor], Tensor]
"""Writes a piece to its slice, each pixel repeated down and across. Returns the slice."""

Gather = Callable[[Tensor], Tensor]
"""From the slice's gradient to the piece's, which is dense."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PieceProblem(Problem[Run]):
    """The shape is the piece's. All tensors are channels-last images."""

    op = "cat"

    factors: tuple[int, int] = (1, 1)

    @property
    def pattern(self) -> str:
        return "cat" if self.factors == (1, 1) else "upsample+cat"

    @property
    def output_shape(self) -> tuple[int, ...]:
        (batch, channels, height, width), (down, across) = self.shape, self.factors
        return batch, channels, height * down, width * across

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN has no graph for it")

    def own_fields(self) -> Fields:
        return {} if self.factors == (1, 1) else {"upsample": list(self.factors)}

    def remarks(self) -> list[str]:
        enlarged = ["by {}x{}".format(*self.factors)] * (self.factors != (1, 1))
        return enlarged + super().remarks()


class PieceForward(PieceProblem[Spread]):
    pass


class PieceBackward(PieceProblem[Gather]):
    direction = "backward"
