"""Where units are used. The figures behind the thresholds are in docs/performance.md."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import CHUNK, ELEMENTS
from ..._runtime import Refusal
from ..._runtime.cuda import compiler, driver
from ..epilogue import IDENTITY, Activation

# What a block's shared memory holds on an H100.
MAX_GRAM_CHANNELS, MAX_GRAM_FILTERS = 1024, 4096

# On collinear channels the Gram route has up to 6.5 products of the convolution's size, to stock's
# three. With more channels than this, those would outweigh the passes over memory that it saves.
MAX_GRAM_DEPTH = 256
MAX_DEPTH = 512  # of a product that beats torch's convolution and a pass after it
MAX_SHARED_DEPTH = 1024  # of one in a sum of two, which saves another pass
MIN_WIDENING = 2
MIN_OUTPUT_BYTES = 32 << 20
MIN_BYTES_PER_CHANNEL = 384 << 10  # of output, against the algebra on the input's channels
MIN_STEM_PIXELS = 1 << 20  # in a batch; below, the launches cost the host more than the GPU saves
MIN_PASS_BYTES = 2 << 20  # the same for a pass of ours round torch's convolution
MIN_COPY_EPILOGUE_BYTES = 16 << 20  # and for one that leaves a CUDA graph

_AMPERE, _HOPPER = (8, 0), (9, 0)


def capability(device: torch.device) -> tuple[int, int]:
    """Zeros where the kernels cannot run."""
    if device.type != "cuda" or torch.version.hip:
        return 0, 0
    try:
        found = driver.gpu(device).capability
        compiler.architecture_for(found)
    except Refusal:
        return 0, 0
    return found


def has_products(device: torch.device) -> bool:
    return capability(device) >= _AMPERE


def product_pays(device: torch.device, depth: int, most: int = MAX_DEPTH) -> bool:
    """Only Hopper is measured."""
    return depth % CHUNK == 0 and depth <= most and capability(device) == _HOPPER


def stem_pays(device: torch.device, shape: Sequence[int]) -> bool:
    pixels = shape[0] * shape[2] * shape[3]
    return capability(device) == _HOPPER and bool(pixels >= MIN_STEM_PIXELS)


def pass_pays(like: Tensor, shape: Sequence[int]) -> bool:
    """Over channels-last images of that shape."""
    is_served = like.dtype in ELEMENTS and shape[1] % CHUNK == 0 and has_products(like.device)
    return is_served and 2 * math.prod(shape) >= MIN_PASS_BYTES


def can_run_gram(activation: Activation, has_other_terms: bool, has_slopes: bool = False) -> bool:
    """Without a mask, backward computes the product again, and would need those terms too."""
    has_mask = activation.row.passes is not None and not has_slopes
    return activation == IDENTITY or has_mask or not has_other_terms


def gram_pays(device: torch.device, rows: int, channels: Sequence[int], filters: int) -> bool:
    """`channels` has those of each branch."""
    return (
        all(
            type(count) is int and product_pays(device, count, MAX_GRAM_DEPTH) for count in channels
        )
        and MIN_WIDENING * max(channels) <= filters <= MAX_GRAM_FILTERS
        and bool(2 * rows * filters >= max(MIN_OUTPUT_BYTES, MIN_BYTES_PER_CHANNEL * max(channels)))
    )
