"""The two problems of a concatenation's piece, and the signatures of their plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..maps.problem import MapProblem

FACTORS = (1, 2, 4, 8)
"""Torch finds the nearest pixel with a float's reciprocal, which is exact for these."""

Spread = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Writes a piece to its slice, enlarged or with a bias added. Returns the slice."""

Gather = Callable[[Tensor], Sequence[Tensor]]
"""From the slice's gradient to the piece's, which is dense, and any bias's."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PieceProblem(MapProblem[Run]):
    """The shape is the piece's. All tensors are channels-last images."""

    op = "cat"

    factors: tuple[int, int] = (1, 1)
    adds_bias: bool = False  # only where nothing is enlarged

    @property
    def pattern(self) -> str:
        return "upsample+" * (self.factors != (1, 1)) + "bias+" * self.adds_bias + "cat"

    @property
    def output_shape(self) -> tuple[int, ...]:
        (batch, channels, height, width), (down, across) = self.shape, self.factors
        return batch, channels, height * down, width * across

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN has no graph for it")

    def own_fields(self) -> Fields:
        bias: Fields = {"adds_bias": True} if self.adds_bias else {}
        return bias if self.factors == (1, 1) else {"upsample": list(self.factors)}

    def remarks(self) -> list[str]:
        enlarged = ["by {}x{}".format(*self.factors)] * (self.factors != (1, 1))
        return enlarged + super().remarks()


class PieceForward(PieceProblem[Spread]):
    pass


class PieceBackward(PieceProblem[Gather]):
    direction = "backward"
