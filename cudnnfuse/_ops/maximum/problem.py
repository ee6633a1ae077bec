"""The max-pool's two problems, and the signatures of their plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..average.problem import Averaging
from ..epilogue import Window
from ..maps.problem import MapProblem

Select = Callable[[Tensor], Sequence[Tensor]]
"""The maxima, and their *places* in their windows: bytes, contiguous, of shape (N, H, W, C)."""

Scatter = Callable[[Tensor, Tensor], Tensor]
"""From the maxima's gradient and their places to the input's gradient."""


@dataclass(frozen=True, eq=False, kw_only=True)
class MaximumProblem(MapProblem[Run]):
    op, pattern = "max_pool", "maxpool"

    window: Window
    ceil_mode: bool = False

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return Averaging(*self.window[:3], self.ceil_mode).output_shape(self.shape)

    @cached_property
    def places_shape(self) -> tuple[int, ...]:
        batch, channels, *sides = self.output_shape
        return batch, *sides, channels

    def rule(self) -> Choice:
        return Choice("cuda", "the kernel keeps a byte for each maximum, where torch's keeps eight")

    def own_fields(self) -> Fields:
        return {"max_pool": self.window.fields()} | ({"ceil_mode": True} if self.ceil_mode else {})


@dataclass(frozen=True, eq=False, kw_only=True)
class MaximumForward(MaximumProblem[Select]):
    @cached_property
    def backward(self) -> "MaximumBackward":
        return MaximumBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class MaximumBackward(MaximumProblem[Scatter]):
    direction = "backward"
