"""The dense layer's two problems, and the signatures of their plans.

*Joined* is the concatenation so far, a slice of the block's buffer. *Moments* are its mean and
biased variance, (2, C); a layer on running statistics has none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._planning.encoding import Fields
from ..._runtime.plan import Run
from ..maps.affine import TABLE_ROWS
from ..maps.problem import NormedProblem
from ..op import Tensors
from ..operands import Norm

Layer = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Norm], Tensors]
"""From joined, the feature to write into it, the earlier channels' moments, the feature's
(3, added) as `bn_stats` finds them, and the norm, to the output, the moments and the table."""

LayerGradient = Callable[[Tensor, Tensor | None, Tensor | None, Tensor, Tensor, Tensor], Tensors]
"""From the gradients of the output, joined and the moments, then joined, the table and `total`, to
the gradients of the earlier moments, the feature, the weight and the bias.

The earlier channels' gradient is left in `total`, which may be joined's gradient itself. A plan
may fold the moments' share into it, and return None for them.
"""


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseProblem(NormedProblem[Run]):
    """Its shape is joined's, with the feature."""

    op = "dense_layer"

    added: int  # the feature's channels
    prepends: bool = False

    @property
    def pattern(self) -> str:
        return "+".join(["cat", *self.norm_words])

    @cached_property
    def lanes(self) -> int:
        return math.gcd(self.alignment // self.dtype.itemsize, self.channels, self.added)

    @property
    def earlier(self) -> int:
        return self.channels - self.added

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.added, *self.shape[2:]

    @property
    def feature_start(self) -> int:
        return 0 if self.prepends else self.earlier

    def feature_of(self, joined: Tensor) -> Tensor:
        return joined.narrow(1, self.feature_start, self.added)

    def earlier_of(self, joined: Tensor) -> Tensor:
        return joined.narrow(1, self.added if self.prepends else 0, self.earlier)

    @property
    def reserve_bytes(self) -> int:
        return TABLE_ROWS * self.channels * self.compute_dtype.itemsize

    def own_fields(self) -> Fields:
        side = {"prepends": True} if self.prepends else {}
        return super().own_fields() | {"added": self.added} | side

    def remarks(self) -> list[str]:
        return [f"{self.added} added" + " in front" * self.prepends, *super().remarks()]


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseForward(DenseProblem[Layer]):
    @cached_property
    def backward(self) -> "DenseBackward":
        return DenseBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseBackward(DenseProblem[LayerGradient]):
    direction = "backward"
