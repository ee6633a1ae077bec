"""A concatenation along the channels, into a buffer that may already hold some of its inputs.

Each other input is copied to its slice, and is upsampled, expanded or given its bias on the way.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.layout import (
    MAX_REMEMBERED,
    copy_pixels,
    empty_channels_last,
    gap_of,
    is_sliced,
    readable,
)
from .._kernels.stream import MAX_PIXELS, RANKS, Arguments, image, per_channel, per_sample_channel
from .._planning import Settings, prepare_if_allowed
from .._planning.problem import VECTOR_BYTES
from .common.op import Op, Tensors
from .concat_slice import ConcatSlice
from .pointwise import obstacle
from .resize import UNCHANGED, Upsampling


def concatenated_shape(
    inputs: Sequence[Tensor], upsamplings: Sequence[Upsampling]
) -> tuple[int, ...] | None:
    """None unless the inputs are images that fit together, and have several channels each."""
    return _concatenated_shape(tuple([each.shape for each in inputs]), tuple(upsamplings))


@lru_cache(MAX_REMEMBERED)
def _concatenated_shape(
    inputs: tuple[torch.Size, ...], upsamplings: tuple[Upsampling, ...]
) -> tuple[int, ...] | None:
    if any(len(each) not in RANKS or each[1] < 2 or 0 in each for each in inputs):
        return None
    sides = {own.sides(each[2:]) for each, own in zip(inputs, upsamplings, strict=True)}
    batches, (first, *others) = {each[0] for each in inputs}, [*filter(None, sides)] or [()]
    pixels = math.prod(first)
    if others or len(batches) > 1 or not 1 < pixels <= MAX_PIXELS // inputs[0][0]:
        return None
    shape = inputs[0][0], sum(each[1] for each in inputs), *first
    are_served = (
        not own.is_linear or _can_load(own, each[2:], shape)
        for each, own in zip(inputs, upsamplings, strict=True)
    )
    return shape if all(are_served) else None


def _can_load(upsampling: Upsampling, source: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    if upsampling.sides(source) is None:
        return upsampling.is_broadcast(source)
    return obstacle(upsampling.load(image("a"), source), shape, has_norm=False) is None


class _Copy(NamedTuple):
    """What happens to an input on the way to its slice."""

    upsampling: Upsampling = UNCHANGED
    source: tuple[int, ...] = ()  # the input's sides
    adds_bias: bool = False

    @property
    def is_broadcast(self) -> bool:
        return self.upsampling.is_broadcast(self.source)


@lru_cache(MAX_REMEMBERED)
def _copy_problem(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, alignment: int, copy: _Copy
) -> ConcatSlice:
    input = per_sample_channel("a") if copy.is_broadcast else image("a")
    value = copy.upsampling.load(input, copy.source)
    if copy.adds_bias:
        value += per_channel("b", "float32" if dtype.itemsize == 2 else "data")
    return ConcatSlice(tuple(shape), dtype, device, True, alignment, expression=value)


def _problem(copy: _Copy, slice: Tensor, *others: Tensor) -> ConcatSlice:
    """A slice may start at any channel, so its kernel takes the alignment that it finds."""
    bits = VECTOR_BYTES
    for each in (slice, *others):
        bits |= each.data_ptr() | (gap_of(each.shape, each.stride()) or 0) * each.itemsize
    return _copy_problem(slice.shape, slice.dtype, slice.device, bits & -bits, copy)


def dense_copy(images: Tensor, settings: Settings) -> Tensor:
    """Copies a slice of a channels-last tensor faster than torch. Others are returned as is."""
    if not is_sliced(images):
        return images
    is_served = gap_of(images.shape, images.stride()) and concatenated_shape([images], [UNCHANGED])
    if plan := is_served and prepare_if_allowed(_problem(_Copy(), images).backward, settings):
        copy: Tensor = plan.run({"grad0": images})["a_grad"]
        return copy
    return copy_pixels(empty_channels_last(images.shape, images.dtype, images.device), images)


class ConcatenateOp(Op):
    """Operands: the inputs, any bias of each, and then any buffer."""

    def __init__(
        self,
        shape: Sequence[int],
        upsamplings: Sequence[Upsampling],
        wants_dense_gradient: Sequence[bool],
        settings: Settings,
    ) -> None:
        """An input wants a dense gradient if its producer would copy a slice, and more slowly."""
        self.shape, self.upsamplings, self.settings = shape, upsamplings, settings
        self.wants_dense_gradient = wants_dense_gradient

    def forward(self, operands: Tensors) -> list[Tensor]:
        count = len(self.upsamplings)
        inputs, biases, buffer = operands[:count], operands[count:-1], operands[-1]
        if buffer is None:
            buffer = empty_channels_last(self.shape, inputs[0].dtype, inputs[0].device)
        self.shapes = [each.shape for each in inputs]
        needs = [operand is not None and operand.requires_grad for operand in operands]
        self.needs_gradient = list(zip(needs[:count], needs[count:-1], strict=True))
        slices = self._slices(buffer)
        for input, bias, own, slice in zip(inputs, biases, self.upsamplings, slices, strict=True):
            if input.data_ptr() != slice.data_ptr():
                copy = _Copy(own, input.shape[2:], bias is not None)
                if copy.is_broadcast:
                    input, problem = input.flatten(1), _problem(copy, slice)
                else:
                    input = readable(input, channels_last=True)
                    problem = _problem(copy, slice, input)
                problem.run(self.settings, {"a": input, "b": bias, "output": slice})
        return [buffer.data]

    def _slices(self, whole: Tensor) -> Iterator[Tensor]:
        first = 0
        for _, count, *_ in self.shapes:
            yield whole.narrow(1, first, count)
            first += count

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._gradients(grads[0], is_planned=True)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._gradients(grads[0], is_planned=False)

    def _gradients(self, grad: Tensor, is_planned: bool) -> Tensors:
        input_grads, bias_grads = [], []
        for at, own in enumerate(self._slices(grad)):
            (for_input, for_bias), shape = self.needs_gradient[at], self.shapes[at]
            copy = _Copy(self.upsamplings[at], shape[2:], for_bias)
            found: Arguments = {"a_grad": own}
            is_copied = copy.upsampling != UNCHANGED or self.wants_dense_gradient[at]
            if for_bias or (for_input and is_copied):
                found = self._gathered(own, copy, is_planned)
                if copy.is_broadcast:
                    found["a_grad"] = found["a_grad"].reshape(shape)
            input_grads.append(found["a_grad"] if for_input else None)
            bias_grads.append(found["b_grad"] if for_bias else None)
        return *input_grads, *bias_grads, None

    def _gathered(self, grad: Tensor, copy: _Copy, is_planned: bool) -> Arguments:
        if is_planned:
            grad = readable(grad, channels_last=True)
            return _problem(copy, grad).backward.run(self.settings, {"grad0": grad})
        problem = _copy_problem(grad.shape, grad.dtype, grad.device, VECTOR_BYTES, copy)
        return problem.backward.run_in_torch({"grad0": grad})
