"""The excitation's two problems, and the signatures of their plans.

It computes `outer(activation(norm(input)) * gate + residual)`, with the table of a squeeze.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._planning.encoding import Fields
from ..._runtime.plan import Run
from ..epilogue import IDENTITY, Activation, Epilogue
from ..maps.problem import NormedProblem
from ..op import Tensors

Excite = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""From the input, the table, the (N, C) gate and any residual, to the output."""

ExciteGradient = Callable[[Tensors, Tensor, Tensor, Tensor, Tensor | None], Tensors]
"""From the output's gradients and the same four, to the product's gradient, which is also the
residual's, the gate's gradient, and the gate sums that the squeeze's backward goes on with.

There is one incoming gradient or, after an outer activation, perhaps two to add up.
"""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExciteProblem(NormedProblem[Run]):
    op = "excite"

    adds: bool = False
    outer: Activation = IDENTITY

    @property
    def _ending(self) -> Epilogue:
        return Epilogue("plain" if self.adds else None, self.outer)

    @property
    def pattern(self) -> str:
        return "+".join([*self.norm_words, "gate", *self._ending.words()])

    @property
    def keeps_residual(self) -> bool:
        return self.adds and self.outer != IDENTITY

    def own_fields(self) -> Fields:
        is_bare = self._ending == Epilogue()
        return super().own_fields() | ({} if is_bare else {"after_gate": self._ending.fields()})


@dataclass(frozen=True, eq=False, kw_only=True)
class ExciteForward(ExciteProblem[Excite]):
    @cached_property
    def backward(self) -> "ExciteBackward":
        return ExciteBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class ExciteBackward(ExciteProblem[ExciteGradient]):
    direction = "backward"
