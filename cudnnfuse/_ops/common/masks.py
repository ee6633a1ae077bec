"""What an epilogue keeps for backward, in torch operations: bit masks and argmax positions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .epilogue import Window


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def pack_mask(passes: Tensor) -> Tensor:
    octets = passes.movedim(1, -1).reshape(-1, 8)
    return (octets * _bit_values(passes.device)).sum(1, dtype=torch.uint8)


def unpack_mask(mask: Tensor, like: Tensor) -> Tensor:
    passes = (mask[:, None] & _bit_values(mask.device)) != 0
    return passes.view(like.movedim(1, -1).shape).movedim(-1, 1)


def _corners(window: Window, pooled: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column at which each window starts."""
    top, left = (
        torch.arange(count, device=pooled.device) * stride - padding
        for count, stride, padding in zip(
            pooled.shape[2:], window.stride, window.padding, strict=True
        )
    )
    return top[:, None], left


def max_pool(
    activated: Tensor, input: Tensor, window: Window, ceil_mode: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each window's maximum, the input value that gave it, and its tap in the window."""
    # Channels-last on a GPU, torch names the image's first pixel for a window that is all -inf.
    pooled, index = F.max_pool2d(
        activated.contiguous(),
        window.size,
        window.stride,
        window.padding,
        ceil_mode=ceil_mode,
        return_indices=True,
    )
    winners = input.flatten(2).gather(2, index.flatten(2)).view(index.shape)
    top, left = _corners(window, pooled)
    width = input.shape[3]
    return pooled, winners, (index // width - top) * window.size[1] + index % width - left


def unpool(grad: Tensor, taps: Tensor, like: Tensor, window: Window) -> Tensor:
    """Send each window's gradient to the element that won it."""
    top, left = _corners(window, grad)
    taps = taps.long()
    index = (top + taps // window.size[1]) * like.shape[3] + left + taps % window.size[1]
    index = index.flatten(2)  # a batch of gradients cannot be flattened, only reshaped
    spread = grad.new_zeros(like.flatten(2).shape).scatter_add(2, index, grad.reshape(index.shape))
    return spread.view(like.shape)
