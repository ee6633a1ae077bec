"""An fp32 tensor as its high part, which is its rounding to bf16, and a 16-bit low part.

Convolutions read the high part anyway, so an fp32 residual stream moves a sixth fewer bytes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._ir import Operator
from ..._kernels.gemm.epilogue import LOW_PART


def _bits(values: Tensor) -> Tensor:
    return values.detach().float().view(torch.int32)


def low_part(values: Tensor) -> Tensor:
    """A tie that was rounded down would need 0x8000, and so loses its last bit."""
    return (_bits(values) - _bits(values.bfloat16())).clamp(max=0x7FFF).to(LOW_PART)


def _join(high: Tensor, low: Tensor) -> Tensor:
    return (_bits(high) + low).view(torch.float32)


join = Operator("join_parts", _join, "__uint_as_float(__float_as_uint({}) + __float_as_uint({}))")


class SplitResidual(NamedTuple):
    """One op's fp32 result on its way to the next, which adds it."""

    proxy: Tensor  # has the result's shape, dtype and autograd history, but no values
    high: Tensor
    low: Tensor

    def joined(self) -> Tensor:
        result = self.proxy.clone(memory_format=torch.channels_last)
        result.detach().copy_(_join(self.high, self.low))
        return result
