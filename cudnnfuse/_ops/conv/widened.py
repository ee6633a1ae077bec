"""A CPU convolution under autocast, computed in fp32. Dry runs use it to be quick."""

from typing import Any

import torch
from torch import Tensor


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    convolve = getattr(torch, f"conv{weight.dim() - 2}d")
    bias = None if bias is None else bias.float()
    with torch.autocast("cpu", enabled=False):
        output: Tensor = convolve(input.float(), weight.float(), bias, *settings)
    return output.to(torch.get_autocast_dtype("cpu"))


# An operator, because a captured graph that left autocast would be fused in another way.
_library = torch.library.Library("cudnnfuse", "FRAGMENT")
_library.define(
    "wide_convolution(Tensor input, Tensor weight, Tensor? bias, "
    "int[] stride, int[] padding, int[] dilation, int groups) -> Tensor"
)
_library.impl("wide_convolution", _convolve, "CompositeImplicitAutograd")
wide_convolution = torch.ops.cudnnfuse.wide_convolution
