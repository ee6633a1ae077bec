"""Concatenations that are filled in place, and that upsample their inputs or add their biases."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._api import concat
from ..._kernels.layout import empty_channels_last
from ..._ops import Window
from ..._ops.norm.outputs import Span
from ..._ops.resize import UNCHANGED
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from .biases import movable_bias, take_bias
from .convolutions import dtype_read_by_convolutions, is_large
from .driver import require
from .resizing import Term, expansion_of, is_readable, upsampling_of


def takes_upsampling(cat: Node, input: Node) -> Term | None:
    """The upsampling that made an input, if the concatenation can do it while it copies."""
    term = (upsampling_of(input) or expansion_of(input)) if len(input.users) == 1 else None
    return term if term and not effects.obstacle(input, cat, effects.reading(term.input)) else None


def fuse_cat(node: Node, op: ops.Cat) -> None:
    """Opens the concatenation to its producers. `finish` undoes that if nothing comes of it."""
    if not nodes.has_fixed_channels(node) or all(map(expansion_of, op.inputs)):
        return
    taken = {each: found for each in op.inputs if (found := takes_upsampling(node, each))}
    terms = [taken.get(each) or Term(each) for each in op.inputs]
    require(all(map(is_readable, terms)), "an input is not channels-last")
    # Autocast widens an upsampling, and so the concatenation, which convolutions round again.
    allowed = example(node).dtype, dtype_read_by_convolutions(node)
    dtypes = {example(x.input).dtype for x in terms if not x.is_broadcast} or {allowed[0]}
    require(
        len(dtypes) == 1 and dtypes.issubset(allowed),
        "its inputs have another dtype than its result",
    )
    set_example(node, nodes.as_dtype(node, dtype := dtypes.pop()))
    inputs = tuple(
        input if example(input).dtype == dtype else nodes.compute(node, _cast, input, dtype)
        for input, _ in terms
    )
    nodes.rewrite(node, ops.Concatenate(inputs, tuple(term.upsampling for term in terms)), taken)


def _cast(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    return vectors.to(dtype)


def keep_channels_last(node: Node, op: ops.Cat) -> None:
    """Torch's own call would make sequences channels-first, and the op's lowering does not."""
    if example(node).dim() == 3 and nodes.is_image(node):
        nodes.rewrite(node, op)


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
        inputs, upsamplings = list(op.inputs), list(op.upsamplings)
        inputs[self.inputs], upsamplings[self.inputs] = [result], [UNCHANGED]
        nodes.update(self.cat, inputs=tuple(inputs), upsamplings=tuple(upsamplings))


def new_buffer(like: Tensor, window: Window | None, channels: int, dtype: torch.dtype) -> Tensor:
    """For images of this one's batch and sides, or of those that a convolution would give it."""
    batch, _, *sides = like.shape if window is None else window.output_shape(like.shape)
    return empty_channels_last((batch, channels, *sides), dtype, like.device)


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
        for at, (input, own) in enumerate(zip(op.inputs, op.upsamplings, strict=True)):
            first, count = views[input] if input in views and own == UNCHANGED else (-1, 0)
            if first == 0:
                start, covered = at, 0
            covered = covered + count if first == covered else 0
            if covered == example(producer).shape[1]:
                return Slot(reader, slice(start, at + 1))
    return None


def _is_sum_of_convolutions(node: Node) -> bool:
    """Its gradient goes on unchanged, and each convolution would make a dense copy of a slice."""
    add = nodes.match(node, ops.Add) if len(node.users) == 1 else None
    return add is not None and any(nodes.match(each, ops.Convolution) for each in add.args)


def finish(node: Node, op: ops.Concatenate) -> None:
    """Takes in the biases of the convolutions that only the concatenation reads."""
    upsampled = {x for x, own in zip(op.inputs, op.upsamplings, strict=True) if own != UNCHANGED}
    convolutions = {
        each
        for each in set(op.inputs) - upsampled
        if len(each.users) == 1 and (own := nodes.match(each, ops.Convolution)) and not own.proxy
    }
    biased = [each for each in convolutions if movable_bias(each, node)]
    sums = {each for each in set(op.inputs) - upsampled if _is_sum_of_convolutions(each)}
    if op.buffer is None and not upsampled and not any(map(is_large, (*biased, *sums))):
        nodes.rewrite(node, ops.Cat(op.inputs))  # Torch's single launch is then the fastest.
        return
    biases = {each: take_bias(each) for each in biased}
    wants_dense_gradient = tuple(each in convolutions | sums for each in op.inputs)
    args = op.inputs, tuple(map(biases.get, op.inputs)), op.upsamplings, wants_dense_gradient
    nodes.rewrite(node, ops.Call(concat.concatenate, (*args, op.buffer)))
