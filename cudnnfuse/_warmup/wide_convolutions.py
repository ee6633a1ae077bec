"""Makes a dry run quick. Most CPUs emulate 16-bit convolutions, ten times more slowly."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.conv.widened import wide_convolution


def _in_fp32(conv: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if not torch.is_autocast_enabled("cpu") or weight.dtype != torch.float32:
        return type(conv)._conv_forward(conv, input, weight, bias)
    settings = conv.stride, conv.padding, conv.dilation, conv.groups
    return wide_convolution(input, weight, bias, *settings)


@contextmanager
def wide_convolutions(model: nn.Module) -> Iterator[None]:
    """This model's stock convolutions compute in fp32 under autocast, and keep their dtype."""
    convolutions = [
        module
        for module in model.modules()
        if type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    ]
    for conv in convolutions:
        vars(conv)["_conv_forward"] = MethodType(_in_fp32, conv)
    try:
        yield
    finally:
        for conv in convolutions:
            del vars(conv)["_conv_forward"]
