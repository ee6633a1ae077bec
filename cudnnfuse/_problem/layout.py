"""Memory formats. Backends see only dense tensors that share their input's format."""

import torch
from torch import Tensor

VECTOR_BYTES = 16


def _is_dense_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() == 4:
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).is_contiguous()


def is_channels_last(tensor: Tensor) -> bool:
    """Whether channels vary fastest. Strides of size-1 dimensions say nothing and are ignored."""
    if _is_dense_channels_last(tensor):
        return True
    if tensor.is_contiguous():
        return False
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape[1] > 1 and 0 < tensor.stride(1) == min(strides)


def as_dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor itself if it is dense in that format, else a differentiable copy that is."""
    if not channels_last:
        return tensor.contiguous()
    if _is_dense_channels_last(tensor):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def alignment_of(*tensors: Tensor | None) -> int:
    """The widest access, in bytes, on which all the tensors start."""
    address_bits = VECTOR_BYTES
    for tensor in tensors:
        if tensor is not None:
            address_bits |= tensor.data_ptr()
    return address_bits & -address_bits
