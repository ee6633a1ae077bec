"""The sum's problems: one forward, and one backward for each kind of term."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import VECTOR_BYTES
from ..._runtime.plan import Run
from ..maps.problem import MapProblem

MOST_TERMS = 4

Add = Callable[[Sequence[Tensor]], Tensor]
"""From the terms to the result."""

Share = Callable[[Tensor, Tensor | None], Tensor]
"""From the result's gradient, and the result if a ReLU made it, to a term's gradient."""


class Term(NamedTuple):
    """Each of its pixels is repeated down and across. Autocast leaves some terms `wide`: fp32."""

    down: int = 1
    across: int = 1
    wide: bool = False

    def fields(self) -> Fields:
        return {"upsample": [self.down, self.across], "wide": self.wide}


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelsProblem(MapProblem[Run]):
    """The shape is the result's, and the dtype that of whatever is not wide."""

    op = "upsample_add"

    terms: tuple[Term, ...]
    relu: bool = False
    wide: bool = False  # the result

    @property
    def pattern(self) -> str:
        return "upsample+add" + "+relu" * self.relu

    @cached_property
    def lanes(self) -> int:
        has_wide = self.wide or any(term.wide for term in self.terms)
        most = min(self.alignment // self.dtype.itemsize, VECTOR_BYTES // 4 if has_wide else 8)
        return math.gcd(most, self.channels)

    @property
    def result(self) -> Term:
        return Term(wide=self.wide)

    def shape_of(self, term: Term) -> tuple[int, ...]:
        batch, channels, height, width = self.shape
        return batch, channels, height // term.down, width // term.across

    def dtype_of(self, term: Term) -> torch.dtype:
        return torch.float32 if term.wide else self.dtype

    def own_fields(self) -> Fields:
        terms = [term.fields() for term in self.terms]
        return {"terms": terms, "activation": "relu" if self.relu else "none", "wide": self.wide}

    def remarks(self) -> list[str]:
        terms = [f"{down}x{across}" + " wide" * wide for down, across, wide in self.terms]
        return ["of " + " and ".join(terms), *["wide"] * self.wide, *super().remarks()]


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelsForward(LevelsProblem[Add]):
    @cached_property
    def backwards(self) -> dict[Term, "LevelsBackward"]:
        """A term whose gradient is the result's needs none."""
        return {
            term: self.backward(term) for term in self.terms if self.relu or term != self.result
        }

    def backward(self, term: Term) -> "LevelsBackward":
        return LevelsBackward(**self.replace(terms=(term,)).values())


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelsBackward(LevelsProblem[Share]):
    """It has one term."""

    direction = "backward"
