"""A concatenation along the channels, into a buffer that may already hold some of its inputs.

Each other input is copied to its slice, and is upsampled or given its bias on the way.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.layout import MAX_REMEMBERED, copy_pixels, gap_of, is_sliced, readable
from .._kernels.stream import MAX_PIXELS, Arguments, image, per_channel, upsample
from .._planning import Settings, prepare_if_allowed
from .._planning.problem import VECTOR_BYTES
from .common.op import Op, Tensors
from .pointwise import Pointwise


class Entry(NamedTuple):
    """How an input enters a concatenation."""

    down: int = 1
    across: int = 1
    wants_dense_gradient: bool = False  # Its producer would copy a slice, and more slowly.

    @property
    def scale_factors(self) -> tuple[int, int]:
        return self.down, self.across


def joined_shape(inputs: Sequence[Tensor], entries: Sequence[Entry]) -> tuple[int, ...] | None:
    """None unless the inputs are images that fit together, and have several channels each."""
    if any(each.dim() != 4 or each.shape[1] < 2 for each in inputs):
        return None
    (batch, height, width), *others = {
        (each.shape[0], each.shape[2] * entry.down, each.shape[3] * entry.across)
        for each, entry in zip(inputs, entries, strict=True)
    }
    channels = sum(each.shape[1] for each in inputs)
    is_served = height * width > 1 and 0 < batch * height * width <= MAX_PIXELS
    return (batch, channels, height, width) if is_served and not others else None


@lru_cache(MAX_REMEMBERED)
def _copy_problem(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    alignment: int,
    scale_factors: tuple[int, int],
    adds_bias: bool,
) -> Pointwise:
    value = upsample(image("a"), *scale_factors)
    if adds_bias:
        value += per_channel("b", "float32" if dtype.itemsize == 2 else "data")
    return Pointwise(tuple(shape), dtype, device, True, alignment, op="cat", expression=value)


def _problem(entry: Entry, adds_bias: bool, slice: Tensor, *others: Tensor) -> Pointwise:
    """A slice may start at any channel, so its kernel takes the alignment that it finds."""
    bits = VECTOR_BYTES
    for each in (slice, *others):
        bits |= each.data_ptr() | (gap_of(each.shape, each.stride()) or 0) * each.itemsize
    data = slice.shape, slice.dtype, slice.device
    return _copy_problem(*data, bits & -bits, entry.scale_factors, adds_bias)


def dense_copy(images: Tensor, settings: Settings) -> Tensor:
    """Copies a slice of a channels-last tensor faster than torch. Others are returned as is."""
    if not is_sliced(images):
        return images
    is_served = gap_of(images.shape, images.stride()) and joined_shape([images], [Entry()])
    if plan := is_served and prepare_if_allowed(
        _problem(Entry(), False, images).backward, settings
    ):
        copy: Tensor = plan.run({"grad0": images})["a_grad"]
        return copy
    return copy_pixels(torch.empty_like(images, memory_format=torch.channels_last), images)


class ConcatenateOp(Op):
    """Operands: the inputs, any bias of each, and then any buffer."""

    def __init__(self, shape: Sequence[int], entries: Sequence[Entry], settings: Settings) -> None:
        self.shape, self.entries, self.settings = shape, entries, settings

    def forward(self, operands: Tensors) -> list[Tensor]:
        count = len(self.entries)
        inputs, biases, buffer = operands[:count], operands[count:-1], operands[-1]
        if buffer is None:
            kind = {"dtype": inputs[0].dtype, "device": inputs[0].device}
            buffer = torch.empty(self.shape, memory_format=torch.channels_last, **kind)
        self.channels = [each.shape[1] for each in inputs]
        needs = [operand is not None and operand.requires_grad for operand in operands]
        self.needs_gradient = list(zip(needs[:count], needs[count:-1], strict=True))
        slices = self._slices(buffer)
        for input, bias, entry, slice in zip(inputs, biases, self.entries, slices, strict=True):
            if input.data_ptr() != slice.data_ptr():
                input = readable(input, channels_last=True)
                problem = _problem(entry, bias is not None, slice, input)
                problem.run(self.settings, {"a": input, "b": bias, "output": slice})
        return [buffer.data]

    def _slices(self, whole: Tensor) -> Iterator[Tensor]:
        first = 0
        for count in self.channels:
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
        for own, entry, (for_input, for_bias) in zip(
            self._slices(grad), self.entries, self.needs_gradient, strict=True
        ):
            found: Arguments = {"a_grad": own}
            if for_bias or (for_input and entry != Entry()):
                found = self._gathered(own, entry, for_bias, is_planned)
            input_grads.append(found["a_grad"] if for_input else None)
            bias_grads.append(found["b_grad"] if for_bias else None)
        return *input_grads, *bias_grads, None

    def _gathered(self, grad: Tensor, entry: Entry, for_bias: bool, is_planned: bool) -> Arguments:
        if is_planned:
            grad = readable(grad, channels_last=True)
            return _problem(entry, for_bias, grad).backward.run(self.settings, {"grad0": grad})
        data = grad.shape, grad.dtype, grad.device, VECTOR_BYTES
        problem = _copy_problem(*data, entry.scale_factors, for_bias)
        return problem.backward.run_in_torch({"grad0": grad})
