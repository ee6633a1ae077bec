"""The outputs of a norm whose result has several consumers, or is part of a concatenation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._kernels.layout import new_tensor
from ..common.epilogue import Window
from .problem import ChannelRange, NormForward, aligned_to

Span = tuple[int, int]
"""A first channel, and how many there are."""


class NormOutputs(NamedTuple):
    """The outputs, each of which gets a gradient of its own. Backward adds those as it reads them.

    A hook on one output would see only part of the gradient, so only a captured graph may ask for
    more than one. The first is the whole result, unless that is split.
    """

    spans: tuple[Span, ...] = ()  # a further output for each of these ranges of channels
    # The first full-size output lies in a concat buffer from this channel on. The further outputs
    # are then a dense copy. Backward reads neither, so the concatenation may be overwritten.
    concat_offset: int | None = None
    is_split: bool = False  # the spans split the channels up in order, and are dense
    pool_input: bool = False  # the max-pool's input is the second output
    two_aliases: bool = False  # the second output is an alias of the first

    @property
    def _copied(self) -> Span:
        first = min(first for first, _ in self.spans)
        return first, max(map(sum, self.spans)) - first

    def problem(self, single: NormForward, buffer_channels: int) -> NormForward:
        """From the problem of the same call with one output."""
        concat = self.concat_offset is not None
        if self.is_split:
            edges = list(map(sum, self.spans))
            problem = single.replace(splits=len(self.spans))
        else:
            copies = concat and bool(self.spans)
            edges = [self.concat_offset or 0, buffer_channels, *(self._copied if copies else ())]
            problem = single.replace(
                extra_outputs=int(copies or self.pool_input),
                concat=concat,
                pitched=single.pitched or concat,
            )
        return aligned_to(problem, [edge * problem.dtype.itemsize for edge in edges])

    def destinations(
        self, problem: NormForward, buffer: Any
    ) -> tuple[Tensor | None, tuple[ChannelRange, ...]]:
        """Where the plan writes its output, if not to a new tensor, and the ranges of channels."""

        def new_range(span: Span) -> ChannelRange:
            return ChannelRange(new_tensor(problem, problem.shape_with(span[1])), span[0])

        if self.is_split:
            ranges = tuple(map(new_range, self.spans))
            return ranges[0].tensor, ranges
        # With `.data` it is not a view to autograd, so each slice has its own history and version.
        offset = self.concat_offset
        own = None if offset is None else buffer.narrow(1, offset, problem.channels).data
        if self.pool_input:
            return None, (new_range((0, problem.channels)) if own is None else ChannelRange(own),)
        return own, (new_range(self._copied),) if problem.extra_outputs else ()

    def from_results(self, output: Tensor, written: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """From the plan's output, and the tensors of the ranges that it has written."""
        if self.is_split:
            return tuple(written)
        if self.pool_input:
            return output, written[-1]
        if self.concat_offset is None or not self.spans:
            return output, *(output.detach() for _ in range(len(self.spans) + self.two_aliases))
        copy, start = written[-1], self._copied[0]
        return output, *(copy.narrow(1, first - start, count).data for first, count in self.spans)

    def from_output(self, output: Tensor, pool: Window | None) -> tuple[Tensor, ...]:
        """The same in torch operations, from a full-size result. Nothing lies in the buffer."""
        result = output
        if pool is not None:
            result = F.max_pool2d(output, pool.size, pool.stride, pool.padding, pool.dilation)
        if self.pool_input or self.two_aliases:
            return result, output if self.pool_input else result
        views = [
            result if count == result.shape[1] else result.narrow(1, first, count)
            for first, count in self.spans
        ]
        return tuple(views) if self.is_split else (result, *views)

    def gradient_ranges(self, channels: int) -> tuple[Span, ...]:
        """Of the last gradients. One or two full ones come first, in either memory format."""
        if self.pool_input:
            return ((0, channels),)
        return () if self.spans == ((0, channels),) else self.spans


ONE_OUTPUT, TWO_ALIASES = NormOutputs(), NormOutputs(two_aliases=True)
