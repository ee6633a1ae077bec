"""An fp32 result as two 16-bit tensors: itself rounded to bf16, and what that leaves of its bits.

Convolutions need the first anyway, so a residual stream in fp32 moves a sixth fewer bytes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_MOST = torch.iinfo(torch.int16).max  # a tie that was rounded down leaves one more


class Halves(NamedTuple):
    rounded: Tensor
    remainder: Tensor

    @classmethod
    def of(cls, wide: Tensor) -> "Halves":
        rounded = wide.bfloat16()
        return cls(rounded, (_bits(wide) - _bits(rounded)).clamp(max=_MOST).short())

    def joined(self) -> Tensor:
        return (_bits(self.rounded) + self.remainder).view(torch.float32)


class Carried(NamedTuple):
    """A residual on its way from one unit to the next."""

    stand_in: Tensor  # has the shape, the dtype and the history, but no values
    halves: Halves

    def whole(self) -> Tensor:
        result = self.stand_in.clone(memory_format=torch.channels_last)
        result.detach().copy_(self.halves.joined())
        return result


def _bits(values: Tensor) -> Tensor:
    return values.detach().float().view(torch.int32)
