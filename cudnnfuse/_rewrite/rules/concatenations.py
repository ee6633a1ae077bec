"""Concatenations that are filled in place, and that upsample their inputs or add their biases."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._api import concat
from ..._ops import Window
from ..._ops.concat import Entry
from ..._ops.norm.outputs import Span
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from .convolutions import channel_bias, dtype_read_by_convolutions
from .driver import require

_AS_IT_IS = 1, 1


def takes_upsampling(cat: Node, input: Node) -> ops.Upsample | None:
    """The upsampling that made an input, if the concatenation can do it while it copies."""
    op = nodes.match(input, ops.Upsample) if len(input.users) == 1 else None
    return op if op and not effects.obstacle(input, cat, effects.reading(op.input)) else None


def fuse_cat(node: Node, op: ops.Cat) -> None:
    """Opens the concatenation to its producers. `finish` undoes that if nothing comes of it."""
    if not nodes.has_fixed_channels(node):
        return
    taken = {each: found for each in op.inputs if (found := takes_upsampling(node, each))}
    terms = [taken.get(each) or ops.Upsample(each, _AS_IT_IS) for each in op.inputs]
    inputs = tuple(term.input for term in terms)
    require(all(map(nodes.has_fixed_channels, inputs)), "an input is not channels-last")
    # Autocast widens an upsampling, and so the concatenation, which convolutions round again.
    dtypes = {example(each).dtype for each in inputs}
    require(
        dtypes in ({example(node).dtype}, {dtype_read_by_convolutions(node)}),
        "its inputs have another dtype than its result",
    )
    set_example(node, nodes.as_dtype(node, dtypes.pop()))
    nodes.rewrite(node, ops.Concatenate(inputs, tuple(term.factors for term in terms)), taken)


class Slot(NamedTuple):
    """The neighbouring inputs of a concatenation that one producer can write in place."""

    cat: Node
    inputs: slice

    def serves(self, reader: Node, view: Node) -> bool:
        """True if the reader needs the view for nothing but this slot."""
        others = list(nodes.op_of(self.cat, ops.Concatenate).inputs)
        del others[self.inputs]
        return reader is self.cat and view not in others

    @property
    def offset(self) -> int:
        earlier = nodes.op_of(self.cat, ops.Concatenate).inputs[: self.inputs.start]
        return sum(example(each).shape[1] for each in earlier)

    def buffer(self, producer: Node, like: Node, window: Window | None = None) -> Node:
        """The concat buffer, which is allocated for its first producer. See `new_buffer`."""
        buffer, value = nodes.op_of(self.cat, ops.Concatenate).buffer, example(self.cat)
        if buffer is None:
            allocation = ops.Call(new_buffer, (like, window, value.shape[1], value.dtype))
            nodes.update(self.cat, buffer=(buffer := nodes.insert(producer, allocation)))
        return buffer

    def fill(self, result: Node) -> None:
        op = nodes.op_of(self.cat, ops.Concatenate)
        inputs, factors = list(op.inputs), list(op.factors)
        inputs[self.inputs], factors[self.inputs] = [result], [_AS_IT_IS]
        nodes.update(self.cat, inputs=tuple(inputs), factors=tuple(factors))


def new_buffer(like: Tensor, window: Window | None, channels: int, dtype: torch.dtype) -> Tensor:
    """For images of this one's batch and sides, or of those that a convolution would give it."""
    batch, _, *sides = like.shape if window is None else window.output_shape(like.shape)
    shape, last = (batch, channels, *sides), torch.channels_last
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=last)


def find_slot(producer: Node, views: Mapping[Node, Span]) -> Slot | None:
    """The first run of a concatenation's inputs that has all of the producer's channels in order.

    `views` has the channels of each node by which the producer's result is read.
    """
    readers = sorted({reader for view in views for reader in view.users})
    for reader in readers:
        op = nodes.match(reader, ops.Concatenate)
        if op is None or effects.obstacle(producer, reader, effects.reading()):
            continue
        start = covered = 0
        for at, (input, factors) in enumerate(zip(op.inputs, op.factors, strict=True)):
            first, count = views[input] if input in views and factors == _AS_IT_IS else (-1, 0)
            if first == 0:
                start, covered = at, 0
            covered = covered + count if first == covered else 0
            if covered == example(producer).shape[1]:
                return Slot(reader, slice(start, at + 1))
    return None


def finish(node: Node, op: ops.Concatenate) -> None:
    """Takes in the biases of the convolutions that only the concatenation reads."""
    upsampled = {x for x, each in zip(op.inputs, op.factors, strict=True) if each != _AS_IT_IS}
    if op.buffer is None and not upsampled:  # Torch's single launch is then the fastest.
        nodes.rewrite(node, ops.Cat(op.inputs))
        return
    convolutions = {
        each
        for each in set(op.inputs) - upsampled
        if len(each.users) == 1 and (own := nodes.match(each, ops.Convolution)) and not own.proxy
    }
    biases = {
        each: bias
        for each in convolutions
        if (bias := channel_bias(each)) and not effects.obstacle(each, node, effects.reading(bias))
    }
    for convolution in biases:
        nodes.update(convolution, bias=None)
    entries = tuple(
        Entry(*factors, input in convolutions)
        for input, factors in zip(op.inputs, op.factors, strict=True)
    )
    args = op.inputs, tuple(map(biases.get, op.inputs)), entries, op.buffer
    nodes.rewrite(node, ops.Call(concat.concatenate, args))
