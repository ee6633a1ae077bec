"""cuBLAS's matrix products on channels-last images, for a convolution that runs as GEMMs."""

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import ELEMENTS
from ..._kernels.layout import empty_channels_last, fits_both_formats, is_channels_last
from ..._planning import Settings
from ..common.epilogue import Window
from . import choice


def serves(input: Tensor, window: Window, settings: Settings) -> bool:
    """For an input that autocast has cast. It depends on no earlier call, so results repeat."""
    return (
        input.dtype in ELEMENTS
        and settings.backend == "auto"
        and is_channels_last(input)
        and not fits_both_formats(input.shape)
        and torch.backends.cudnn.enabled
        and settings_allow_cublas(input.dtype)
        and not choice.may_plan(input.shape, input.device, window, settings)
    )


def settings_allow_cublas(dtype: torch.dtype) -> bool:
    # A convolution sums in fp32 under this flag too. cuBLAS would not, and refuses an fp32 result.
    sums_in_fp16 = dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    # In deterministic mode some versions of torch refuse cuBLAS without an environment variable.
    return not (sums_in_fp16 or torch.are_deterministic_algorithms_enabled())


def rows(images: Tensor) -> Tensor:
    """A row for each pixel. It is a view of channels-last images, or of a slice of those."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def multiply(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """`out` has the operands' dtype, or is fp32. Autocast leaves a call with `out` alone."""
    if not out.is_cuda:  # A CPU has no fp32 result for 16-bit operands, and is slow on them.
        total = torch.empty_like(out, dtype=torch.float32)
        return out.copy_(torch.mm(a.float(), b.float(), out=total))
    if out.dtype == a.dtype:
        return torch.mm(a, b, out=out)
    return torch.mm(a, b, out_dtype=torch.float32, out=out)


def product(images: Tensor, matrix: Tensor) -> Tensor:
    batch, _, height, width = images.shape
    shape = batch, matrix.shape[1], height, width
    result = empty_channels_last(shape, images.dtype, images.device)
    multiply(rows(images), matrix, rows(result))
    return result


def sum_over_pixels(grad: Tensor, input: Tensor) -> Tensor:
    """A weight's gradient, as a matrix in fp32.

    cuBLAS splits this long sum among blocks, and may round the parts to the result's dtype.
    """
    total = torch.empty((grad.shape[1], input.shape[1]), dtype=torch.float32, device=grad.device)
    return multiply(rows(grad).t(), rows(input), total)
