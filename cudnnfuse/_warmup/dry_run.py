"""Lets a small batch on the CPU stand in for a large one on a GPU."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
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
    "MIN_LOAD_BYTES",
    "MIN_LATER_NORM_BYTES",
    "MIN_MOMENTS_BYTES",
    "MIN_LAYOUT_BYTES",
    "MIN_DILATED_PIXELS",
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


# Where CUDA's autocast differs from the CPU's, among the operators that are common on feature maps.
_WIDENED_ON_A_GPU = (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *(
        f"{name}{rank}d"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("group_norm", "layer_norm", "softmax.int", "log_softmax.int", "sum.dim_IntList"),
    *("pow.Tensor_Scalar", "exp", "log", "rsqrt"),
)
_WIDENED_ON_THE_CPU = (
    *("reflection_pad1d", "reflection_pad2d", *(f"replication_pad{rank}d" for rank in "123")),
    *("max_pool3d", "avg_pool3d", "adaptive_max_pool3d", "adaptive_avg_pool3d"),
)


@contextmanager
def with_cuda_s_autocast() -> Iterator[None]:
    """In the block, the CPU's autocast gives the dtypes that CUDA's would, in the whole process."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns that a kernel is overridden.
            for name in _WIDENED_ON_A_GPU:
                library.impl(name, partial(_in_fp32, name), "AutocastCPU")
            for name in _WIDENED_ON_THE_CPU:
                library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        yield
    finally:
        del library  # That takes its kernels out again.


def _in_fp32(name: str, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    wide = (x.float() if isinstance(x, Tensor) and _is_16_bit(x) else x for x in args)
    with torch.autocast("cpu", enabled=False):
        return getattr(getattr(torch.ops.aten, packet), overload or "default")(*wide, **kwargs)


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)
