"""The average pool's two problems. Either plan maps one tensor to another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..maps.problem import MapProblem

MAX_PLACES = 16  # a thread holds its whole window in registers

Pool = Callable[[Tensor], Tensor]


class Averaging(NamedTuple):
    """The arguments of `avg_pool2d`, in its order."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape[2:], self.size, self.stride, self.padding, strict=True)
        return *shape[:2], *(self._windows(*axis) for axis in axes)

    def _windows(self, side: int, size: int, stride: int, padding: int) -> int:
        steps = (side + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        starts_outside = self.ceil_mode and steps * stride >= side + padding
        return steps + (not starts_outside)

    def fields(self) -> Fields:
        items = self._asdict().items()
        return {key: list(value) if isinstance(value, tuple) else value for key, value in items}


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageProblem(MapProblem[Pool]):
    op, pattern = "avg_pool", "avgpool"

    window: Averaging

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return self.window.output_shape(self.shape)

    def rule(self) -> Choice:
        return Choice("cuda", "the kernel moves whole vectors, where torch's moves elements")

    def own_fields(self) -> Fields:
        return {"window": self.window.fields()}


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageForward(AverageProblem):
    @cached_property
    def backward(self) -> "AverageBackward":
        return AverageBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageBackward(AverageProblem):
    direction = "backward"
