"""The problem of a lateral's backward, and the signature of its plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import VECTOR_BYTES
from ..conv_norm.problem import Width
from ..maps.problem import MapProblem

FACTOR = 2  # each of the coarser level's pixels is repeated so often, down and across

Split = Callable[[Sequence[Tensor]], tuple[Tensor, Tensor, Tensor]]
"""From the result's gradients to those of the convolution, the coarser level and the bias."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LateralBackward(MapProblem[Split]):
    """The shape is the result's, and the dtype the convolution's."""

    op, direction, pattern = "lateral", "backward", "conv+add"

    gradients: tuple[Width, ...]  # one for each of the unit's outputs that got one
    coarser: Width

    @cached_property
    def lanes(self) -> int:
        return VECTOR_BYTES // (4 if "wide" in (*self.gradients, self.coarser) else 2)

    @property
    def coarser_shape(self) -> tuple[int, ...]:
        return *self.shape[:2], *(side // FACTOR for side in self.shape[2:])

    @property
    def passes_through(self) -> bool:
        """The convolution takes the one gradient as it is."""
        return self.gradients == ("narrow",)

    def dtype_of(self, width: Width) -> torch.dtype:
        return torch.float32 if width == "wide" else self.dtype

    def own_fields(self) -> Fields:
        return {"gradients": list(self.gradients), "coarser": self.coarser}

    def remarks(self) -> list[str]:
        return [f"from {' and '.join(self.gradients)} to {self.coarser}", *super().remarks()]
