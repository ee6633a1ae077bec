"""How tensors lie in memory.

Plans see tensors that share their input's format. Each is dense or, channels-last, *pitched*: a
slice of the channels of a wider tensor, with a gap after each pixel.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._planning.problem import VECTOR_BYTES, Problem

P = TypeVar("P", bound=Problem[Any])

MAX_REMEMBERED = 4096
_MAX_GAP = 2**30 - 1  # the kernels hold it in 32 bits, as bytes


def is_dense_channels_last(tensor: Tensor) -> bool:
    if isinstance(tensor.numel(), torch.SymInt):
        # Torch 2.11 may deny it for symbolic sizes, and takes milliseconds to make a view of them.
        shape, strides, expected = tensor.shape, tensor.stride(), 1
        for axis in _fastest_first(len(shape), channels_last=True):
            if shape[axis] != 1 and strides[axis] != expected:
                return bool(tensor.numel() == 0)
            expected *= shape[axis]
        return True
    if tensor.dim() == 4:
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).is_contiguous()


def is_channels_last(tensor: Tensor) -> bool:
    """Whether channels vary fastest. Strides of size-1 dimensions say nothing and are ignored."""
    if is_dense_channels_last(tensor):
        return True
    if tensor.is_contiguous():
        return False
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape[1] > 1 and 0 < tensor.stride(1) == min(strides)


def is_sliced(tensor: Tensor) -> bool:
    """Channels-last but not dense, so a plan may read it in place where torch would copy it."""
    return not is_dense_channels_last(tensor) and is_channels_last(tensor)


def has_odd_size_1_stride(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True if the stride of a size-1 axis keeps torch from seeing channels-last data as such."""
    if all(size != 1 for size in shape):
        return False
    axes = _fastest_first(len(shape), channels_last=True)
    return any(strides[outer] < strides[inner] * shape[inner] for inner, outer in pairwise(axes))


def as_dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor itself if it is dense in that format, else a differentiable copy that is."""
    if not channels_last:
        return tensor.contiguous()
    if is_dense_channels_last(tensor):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def empty_channels_last(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Torch has no memory format for a batch of sequences."""
    if len(shape) == 4:
        return torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
    return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype, device=device)


def copy_pixels(target: Tensor, source: Tensor) -> Tensor:
    """Between images of one dtype. Over gaps torch moves single elements, so it gets wide ones."""
    rows = [each.movedim(1, -1) for each in (target, source)]
    if (target.data_ptr() | source.data_ptr()) % VECTOR_BYTES == 0:
        with suppress(RuntimeError):  # the channels do not lie in whole vectors
            rows = [each.view(torch.complex128) for each in rows]
    rows[0].copy_(rows[1])
    return target


def _fastest_first(rank: int, channels_last: bool) -> tuple[int, ...]:
    sides = range(rank - 1, 1, -1)
    return (1, *sides, 0) if channels_last else (*sides, 1, 0)


@lru_cache(MAX_REMEMBERED)
def gap_of(shape: Sequence[int], strides: Sequence[int], channels_last: bool = True) -> int | None:
    """The elements between one pixel and the next: 0 if dense, None if no plan can read it."""
    axes = [axis for axis in _fastest_first(len(shape), channels_last) if shape[axis] != 1]
    has_rows = channels_last and len(axes) > 1 and axes[0] == 1
    gap, step = strides[axes[1]] - shape[1] if has_rows else 0, 1
    if 0 in shape:
        return 0
    for axis in axes:
        if strides[axis] != step:
            return None
        step = step * shape[axis] + gap * (axis == 1)
    return gap if 0 <= gap <= _MAX_GAP else None


def readable(tensor: Tensor, channels_last: bool) -> Tensor:
    """The tensor itself if a plan can read it in place, else a differentiable copy."""
    in_place = gap_of(tensor.shape, tensor.stride(), channels_last) is not None
    return tensor if in_place else as_dense(tensor, channels_last)


def placed(problem: P, *tensors: Tensor | None) -> P:
    """The problem, with the alignment and the pitch of its tensors, a plan's `out` among them."""
    kinds = [
        (shape, problem.dtype, problem.device) for shape in (problem.shape, problem.output_shape)
    ]
    address_bits, pitched = VECTOR_BYTES, False
    for tensor in tensors:
        if tensor is not None:
            gap = gap_of(tensor.shape, tensor.stride(), problem.channels_last)
            if gap is None or (tensor.shape, tensor.dtype, tensor.device) not in kinds:
                facts = f"{tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()}"
                raise ValueError(f"{facts} on {tensor.device} does not fit {problem}")
            address_bits |= tensor.data_ptr() | gap * tensor.itemsize
            pitched |= gap > 0
    return problem.replace(alignment=address_bits & -address_bits, pitched=pitched)


def check_operand(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    """Assigning to `.data`, or a saved-tensor hook, can change a tensor behind every guard."""
    if tensor.shape != shape or tensor.device != device:
        raise RuntimeError(
            f"{name} has changed: it has shape {tuple(tensor.shape)} on {tensor.device}, "
            f"expected {tuple(shape)} on {device}"
        )


def fitted(name: str, tensor: Any, problem: Problem[Any], shape: Sequence[int] = ()) -> Any:
    """The tensor, if there is one, as the problem's plans can read it. Differentiable."""
    if tensor is None:
        return None
    check_operand(name, tensor, shape or problem.shape, problem.device)
    return readable(tensor.to(problem.dtype), problem.channels_last)


def fitted_vector(name: str, vector: Any, problem: Problem[Any]) -> Any:
    """The same for one value per channel."""
    if vector is None:
        return None
    check_operand(name, vector, (problem.channels,), problem.device)
    return vector.to(problem.compute_dtype).contiguous()


def fits_both_formats(shape: Sequence[int]) -> bool:
    return shape[1] == 1 or math.prod(shape[2:]) == 1


def strides_of(problem: Problem[Any], shape: Sequence[int]) -> tuple[int, ...]:
    """Of a new result. Where the input fits both formats, torch's ops give contiguous ones."""
    channels_last = problem.channels_last and not fits_both_formats(problem.shape)
    strides: list[Any] = [0] * len(shape)
    step: Any = 1
    for axis in _fastest_first(len(shape), channels_last):
        size, strides[axis] = shape[axis], step
        step = step * (max(size, 1) if type(size) is int else torch.sym_max(size, 1))
    return tuple(strides)


def new_tensor(problem: Problem[Any], shape: Sequence[int]) -> Tensor:
    strides = strides_of(problem, shape)
    return torch.empty_strided(shape, strides, dtype=problem.dtype, device=problem.device)


def new_vector(problem: Problem[Any], *rows: int) -> Tensor:
    shape = *rows, problem.output_shape[1]
    return torch.empty(shape, dtype=problem.compute_dtype, device=problem.device)
