"""A 1x1 convolution as cuBLAS's matrix products, for images whose size keeps changing.

cuDNN takes a millisecond or two to plan each pass for a new size, and cuBLAS takes microseconds.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import ELEMENTS
from ..._kernels.layout import empty_channels_last, fits_both_formats, is_channels_last
from ..._planning import Settings
from .. import bias as biases
from ..common.epilogue import Window
from ..common.op import Tensors
from . import choice
from .passes import ConvolutionOp


def serves(input: Tensor, window: Window, settings: Settings) -> bool:
    """For an input that autocast has cast. It depends on no earlier call, so results repeat."""
    return (
        input.dtype in ELEMENTS
        and settings.backend == "auto"
        and is_channels_last(input)
        and not fits_both_formats(input.shape)
        and torch.backends.cudnn.enabled
        and _settings_allow_cublas(input.dtype)
        and not choice.may_plan(input.shape, input.device, window, settings)
    )


def _settings_allow_cublas(dtype: torch.dtype) -> bool:
    # A convolution sums in fp32 under this flag too. cuBLAS would not, and refuses an fp32 result.
    sums_in_fp16 = dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    # In deterministic mode some versions of torch refuse cuBLAS without an environment variable.
    return not (sums_in_fp16 or torch.are_deterministic_algorithms_enabled())


def _rows(images: Tensor) -> Tensor:
    """A row for each pixel. It is a view of channels-last images, or of a slice of those."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _product(images: Tensor, matrix: Tensor) -> Tensor:
    batch, _, height, width = images.shape
    shape = batch, matrix.shape[1], height, width
    result = empty_channels_last(shape, images.dtype, images.device)
    torch.mm(_rows(images), matrix, out=_rows(result))  # Autocast leaves a call with `out` alone.
    return result


def _weight_gradient(grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """cuBLAS splits this long sum among blocks, and may round the parts to the result's dtype."""
    a, b = _rows(grad).t(), _rows(input)
    total = torch.empty(weight.shape[:2], dtype=torch.float32, device=weight.device)
    if total.is_cuda:
        torch.mm(a, b, out_dtype=torch.float32, out=total)
    else:
        torch.mm(a.float(), b.float(), out=total)
    return torch.empty_like(weight).copy_(total.view(weight.shape))


class MatmulOp(ConvolutionOp):
    """All products run on the main stream, because the side stream has no cuBLAS workspace."""

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        (input, weight, bias, *_), own = operands, self.conv_gradients
        output = _product(input, weight.flatten(1).t())
        if own.plans_bias:
            return [biases.add(output, bias, own.settings, out=output)]
        return [output if bias is None else output.add_(bias.view(-1, 1, 1))]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        (grad,), (input, weight), own = grads, saved, self.conv_gradients
        # Hooks, and assigning to `.data`, may have changed the saved tensors.
        fits = weight.shape == (grad.shape[1], input.shape[1], 1, 1) and input.dim() == 4
        if not (fits and _settings_allow_cublas(grad.dtype)):
            return super().backward(grads, saved)
        (for_input, for_weight, for_bias), bias_grad = own.needs, None
        if for_bias and own.plans_bias:
            grad, bias_grad = biases.gradient(grad, own.settings)
        if for_bias and bias_grad is None:
            bias_grad = grad.sum((0, 2, 3))
        return (
            _product(grad, weight.flatten(1)) if for_input else None,
            _weight_gradient(grad, input, weight) if for_weight else None,
            bias_grad,
        )
