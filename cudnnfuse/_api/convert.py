"""What a graph calls once the layout pass has run: conversions, and channels-last sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd import run
from .._kernels.copies import strides_of_clone
from .._ops.convert import ConvertOp, Order, converted_in_torch, known_strides
from .._runtime.copy_epilogues import set_strides_of_copy
from .._runtime.side_stream import SideStream
from .._torch_private import is_plain_tensor


def convert(tensor: Tensor, order: Order, dtype: torch.dtype | None, copy: bool) -> Tensor:
    """The tensor, dense in that order of its axes. Without `copy`, the two may share memory."""
    strides, dtype = known_strides(order, tensor.shape), dtype or tensor.dtype
    if not copy and tensor.dtype == dtype and tensor.stride() == strides:
        return tensor
    if not is_plain_tensor(tensor):
        return converted_in_torch(tensor, strides, dtype)
    return run(ConvertOp(tensor, strides, dtype, copy), (tensor,))[0]


def convert_result(tensor: Tensor, order: Order) -> Tensor:
    """`convert`, for a result of the region that nothing in it reads."""
    if not SideStream.of(tensor) or tensor.stride() != strides_of_clone(tensor):
        return convert(tensor, order, None, copy=True)
    # The graph keeps its own layout. The op converts the gradient of a backward that runs eagerly.
    (result,) = run(ConvertOp(tensor, tensor.stride(), tensor.dtype, copy=False), (tensor,))
    set_strides_of_copy(known_strides(order, tensor.shape), result)
    return result


# Torch makes a 1-D convolution's input contiguous. A 2-D one of height 1 can stay channels-last.


def conv1d(input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
    return _with_height_of_one(torch.conv2d, input, weight, bias, settings)


def conv_transpose1d(input: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any) -> Tensor:
    return _with_height_of_one(torch.conv_transpose2d, input, weight, bias, settings)


_ALONG_HEIGHT = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}


def _with_height_of_one(
    function: Any, input: Tensor, weight: Tensor, bias: Tensor | None, settings: dict[str, Any]
) -> Tensor:
    for name, value in settings.items():
        if name in _ALONG_HEIGHT and not isinstance(value, str):
            settings[name] = _ALONG_HEIGHT[name], value[0] if isinstance(value, Sequence) else value
    output: Tensor = function(input.unsqueeze(2), weight.unsqueeze(2), bias, **settings)
    return output.squeeze_(2)  # A view would make autograd copy for any later in-place operation.
