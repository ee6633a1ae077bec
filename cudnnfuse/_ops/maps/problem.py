"""What the problems of these ops have in common."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from ..._planning import Problem
from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import BuildOptions, Refusal, Run
from ..epilogue import IDENTITY, Activation, Epilogue
from ..operands import Source

MAX_ROWS = 2**31 - 1  # the kernels count pixels, and channels of maps, in 32 bits


@dataclass(frozen=True, eq=False, kw_only=True)
class MapProblem(Problem[Run]):
    """Channels-last, of rank 4 and not empty. Any operand may be a slice of a wider tensor."""

    @cached_property
    def lanes(self) -> int:
        """The elements that a thread moves at once."""
        return math.gcd(self.alignment // self.dtype.itemsize, self.channels)

    @property
    def pixels(self) -> int:
        return self.shape[2] * self.shape[3]

    def rule(self) -> Choice:
        return Choice("cuda", "only the kernels fuse this pattern")


@dataclass(frozen=True, eq=False, kw_only=True)
class NormedProblem(MapProblem[Run]):
    """It begins with a norm and an activation."""

    source: Source = "batch"
    activation: Activation = IDENTITY

    @property
    def norm_words(self) -> list[str]:
        return ["bn", *Epilogue(activation=self.activation).words()]

    def own_fields(self) -> Fields:
        frozen = {"statistics": "running"} if self.source == "running" else {}
        return Epilogue(activation=self.activation).fields() | frozen

    def remarks(self) -> list[str]:
        return ["frozen"] * (self.source == "running") + super().remarks()


def refuse(problem: Problem[Any], options: BuildOptions) -> NoReturn:
    """All that cuDNN has to say."""
    raise Refusal(f"it has no graph for {problem.pattern}")
