"""Lets a small batch on the CPU stand in for a large one on an H100."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from .._ops.conv import rules

_SIZE_THRESHOLDS = (
    "MIN_OUTPUT_BYTES",
    "MIN_BYTES_PER_CHANNEL",
    "MIN_STEM_PIXELS",
    "MIN_PASS_BYTES",
)


@contextmanager
def as_on_hopper(growth: Fraction) -> Iterator[None]:
    """In the block, fusions are chosen as on an H100, for a batch that many times as large.

    This holds for the whole process, which the command line has to itself.
    """
    scaled: dict[str, Any] = {x: math.ceil(getattr(rules, x) / growth) for x in _SIZE_THRESHOLDS}
    with patch.multiple(rules, capability=lambda device: (9, 0), **scaled):
        yield


def _in_fp32(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convolution(input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
        if not torch.is_autocast_enabled("cpu") or weight.dtype != torch.float32:
            return convolve(input, weight, bias, **settings)
        with torch.autocast("cpu", enabled=False):
            output = convolve(
                input.float(), weight, bias if bias is None else bias.float(), **settings
            )
        return output.to(torch.get_autocast_dtype("cpu"))

    return convolution


QUICK_CONVOLUTIONS = {each: _in_fp32(each) for each in (torch.conv1d, torch.conv2d, torch.conv3d)}
"""These compute in fp32, because most CPUs emulate 16-bit convolutions ten times more slowly."""
