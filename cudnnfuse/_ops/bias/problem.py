"""The bias's two problems, and the signatures of their plans."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..._runtime.plan import Run
from ..maps.problem import MapProblem

Add = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From dense maps, a bias of the same dtype and `out`, which may be the maps, to `out`."""

Sum = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""From a gradient that is dense in either format, to the same channels-last, in any `out`, and the
bias's.

A loss decides the format, which no manifest can know. So one plan serves both.
"""


@dataclass(frozen=True, eq=False, kw_only=True)
class BiasProblem(MapProblem[Run]):
    op, pattern = "bias", "bias"


class BiasForward(BiasProblem[Add]):
    pass


class BiasBackward(BiasProblem[Sum]):
    direction = "backward"
