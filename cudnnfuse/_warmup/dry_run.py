"""Lets a small batch on the CPU stand in for a large one on a GPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .._api import convert
from .._ops.conv import rules

_SIZE_THRESHOLDS = (
    "MIN_OUTPUT_BYTES",
    "MIN_BYTES_PER_CHANNEL",
    "MIN_STEM_PIXELS",
    "MIN_PASS_BYTES",
    "MIN_LAYOUT_BYTES",
)


@contextmanager
def as_on(capability: tuple[int, int], growth: Fraction) -> Iterator[None]:
    """In the block, fusions are chosen as on such a GPU, for a batch that many times as large.

    This holds for the whole process, which the command line has to itself.
    """
    scaled: dict[str, Any] = {x: math.ceil(getattr(rules, x) / growth) for x in _SIZE_THRESHOLDS}
    with patch.multiple(rules, capability=lambda device: capability, **scaled):
        yield


def _as_on_a_gpu(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
        is_cast = torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64
        with torch.autocast("cpu", enabled=False):
            operands = (
                x.float() if is_cast and x is not None else x for x in (input, weight, bias)
            )
            output = convolve(*operands, **settings)
        if output.dim() == 5 and any(each.stride(1) < each.stride(4) for each in (input, weight)):
            output = output.contiguous(memory_format=torch.channels_last_3d)
        return output.to(torch.get_autocast_dtype("cpu")) if is_cast else output

    return convolution


_CONVOLUTIONS = (
    *(torch.conv1d, torch.conv2d, torch.conv3d, convert.conv1d),
    *(torch.conv_transpose2d, torch.conv_transpose3d),
)
QUICK_CONVOLUTIONS = {each: _as_on_a_gpu(each) for each in _CONVOLUTIONS}
"""These compute in fp32, because most CPUs emulate 16-bit convolutions ten times more slowly. And
they keep volumes channels-last, as cuDNN does and some of the CPU's kernels do not."""
