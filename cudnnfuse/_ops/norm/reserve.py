"""Reserve space: the one byte tensor that forward hands to backward."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from ..._planning.problem import VECTOR_BYTES, Problem
from ..common.operands import Norm

GradientFrom = Literal["nothing", "input", "mask", "output"]
"""What backward derives the activation's gradient from. With "input" it recomputes the norm."""


def _aligned(size: int) -> int:
    return -(-size // VECTOR_BYTES) * VECTOR_BYTES


class ReserveLayout:
    """Where things lie in a problem's reserve, in this order:

    - the mean and the inverse standard deviation of each norm, each padded to 16 bytes;
    - if backward recomputes the preactivation, each norm's bias, which may be updated before then;
    - for a group or instance norm, where those vectors are (N, C), one more: the first norm's
      input's mean over each channel's pixels, less the saved mean. The shifts' gradient needs it;
    - with a mask, one bit per element in memory order, least significant bit first;
    - with a max-pool, the input value behind each maximum, then a byte for its tap in the window.
      Where backward reads the whole input anyway, only the taps.

    The saved mean is the one to subtract from the input as it is stored, so it excludes any shifts.
    """

    def __init__(
        self,
        problem: Problem[Any],
        norms: int,
        gradient_from: GradientFrom,
        pools: bool,
        has_winners: bool = True,
        per_sample: bool = False,
    ) -> None:
        self._problem, self._norms, self._has_biases = problem, norms, gradient_from == "input"
        self._shape = problem.shape[:2] if per_sample else problem.shape[1:2]
        vector_bytes = _aligned(math.prod(self._shape) * problem.compute_dtype.itemsize)
        self._vector_bytes = vector_bytes
        self.statistics_bytes = 2 * norms * vector_bytes
        self._biases_end = (2 + self._has_biases) * norms * vector_bytes
        self.vectors_bytes = self._biases_end + (vector_bytes if per_sample else 0)
        mask_bytes = problem.numel // 8 if gradient_from == "mask" else 0
        windows = math.prod(problem.output_shape) if pools else 0
        winners_bytes = windows * problem.dtype.itemsize if has_winners else 0
        self.taps_offset = self.vectors_bytes + winners_bytes
        self.total_bytes = self.taps_offset + windows + mask_bytes

    def allocate(self) -> Tensor:
        return torch.empty(self.total_bytes, dtype=torch.uint8, device=self._problem.device)

    def _vectors(self, part: Tensor, *rows: int) -> Tensor:
        values = part.view(self._problem.compute_dtype)
        padded = values.view(*rows, len(values) // math.prod(rows))
        return padded[..., : math.prod(self._shape)].view(*rows, *self._shape)

    def statistics(self, reserve: Tensor) -> Tensor:
        """(norms, 2, C): the means and inverse standard deviations."""
        return self._vectors(reserve[: self.statistics_bytes], self._norms, 2)

    def invstd_offset(self, norm: int) -> int:
        """In bytes. A kernel takes that, which spares the host the views of `statistics`."""
        return (2 * norm + 1) * self._vector_bytes

    def biases(self, reserve: Tensor) -> Tensor:
        """(norms, C), if backward recomputes the preactivation."""
        return self._vectors(reserve[self.statistics_bytes : self._biases_end], self._norms)

    def centred_means(self, reserve: Tensor) -> Tensor:
        """(N, C), for a group or instance norm."""
        return self._vectors(reserve[self._biases_end : self.vectors_bytes])

    def keep_biases(self, reserve: Tensor, norms: tuple[Norm, ...]) -> None:
        if self._has_biases:
            for row, norm in zip(self.biases(reserve), norms, strict=True):
                row.zero_() if norm.bias is None else row.copy_(norm.bias)

    def mask(self, reserve: Tensor) -> Tensor:
        return reserve[self.vectors_bytes :]

    def winners(self, reserve: Tensor) -> Tensor:
        values = reserve[self.vectors_bytes : self.taps_offset]
        return self._as_pooled(values.view(self._problem.dtype))

    def taps(self, reserve: Tensor) -> Tensor:
        return self._as_pooled(reserve[self.taps_offset :])

    def _as_pooled(self, flat: Tensor) -> Tensor:
        batch, channels, height, width = self._problem.output_shape
        return flat.view(batch, height, width, channels).movedim(-1, 1)
