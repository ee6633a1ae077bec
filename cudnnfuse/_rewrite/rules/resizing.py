"""Rules for upsampling and padding. concatenations.py has those that fill a concatenation."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from ..._api import streaming
from ..._kernels.layout import fits_both_formats
from ..._ops import IDENTITY, RELU, Activation
from ..._ops.resize import EXPANDED, UNCHANGED, Upsampling
from ..._ops.upsample_add import MAX_TERMS
from ..dynamo import example, set_example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from .convolutions import dtype_read_by_convolutions
from .driver import require
from .streaming import beats_torch


class Term(NamedTuple):
    """An image, and how it is upsampled."""

    input: Node
    upsampling: Upsampling = UNCHANGED

    @property
    def is_broadcast(self) -> bool:
        return self.upsampling.is_linear and _has_one_pixel(self.input)


def _has_one_pixel(node: Node) -> bool:
    return all(str(side) == "1" for side in example(node).shape[2:])


def upsampling_of(node: Node) -> Term | None:
    if nearest := nodes.match(node, ops.Upsample):
        factors = nearest.factors if nearest.size is None else None
        return Term(nearest.input, Upsampling(factors, nearest.size))
    linear = nodes.match(node, ops.Interpolate)
    return Term(linear.input, linear.upsampling) if linear else None


def expansion_of(node: Node) -> Term | None:
    """An `expand` of one pixel for each sample and channel."""
    if not (op := nodes.match(node, ops.Expand)):
        return None
    shape = example(node).shape
    is_vector = nodes.has_shape(op.input, (*shape[:2], *[1] * len(shape[2:])))
    return Term(op.input, EXPANDED) if is_vector else None


def is_readable(term: Term) -> bool:
    """True for channels-last images, and for a single pixel, which has no format."""
    if not term.is_broadcast:
        return nodes.has_fixed_channels(term.input)
    value = example(term.input)
    is_plain = stands_for_plain_tensor(value) and value.is_floating_point()
    return is_plain and type(value.shape[1]) is int


def _rewrite(node: Node, terms: list[Term], activation: Activation, inner: list[Node]) -> None:
    """Autocast widens an upsampling. Convolutions would round it again, so for them it is not."""
    images, upsamplings = zip(*terms, strict=True)
    dtype = dtype_read_by_convolutions(node) or example(node).dtype
    require(all(map(is_readable, terms)), "a term is not channels-last")
    dtypes = {dtype, *(example(each).dtype for each in images)}
    require(streaming.data_dtype(dtypes), "the terms' dtypes do not go together")
    set_example(node, nodes.as_dtype(node, dtype))
    args = images, upsamplings, activation, dtype
    nodes.rewrite(node, ops.Call(streaming.upsample_and_add, args), inner)


def fuse_lone_upsampling(node: Node, op: ops.Upsample | ops.Interpolate) -> None:
    if (term := upsampling_of(node)) and nodes.has_fixed_channels(node) and beats_torch(node):
        _rewrite(node, [term], IDENTITY, [])


def fuse_channels_first_interpolation(node: Node, op: ops.Interpolate) -> None:
    """Torch's backward adds to each pixel with atomics in this format too."""
    input, value = example(op.input), example(node)
    if not (beats_torch(node) and value.is_floating_point()) or _has_one_pixel(op.input):
        return
    dtype = dtype_read_by_convolutions(node) or value.dtype
    if all(map(_is_channels_first, (input, value))) and streaming.data_dtype({input.dtype, dtype}):
        set_example(node, nodes.as_dtype(node, dtype))
        args = op.input, op.upsampling, dtype
        nodes.rewrite(node, ops.Call(streaming.interpolate_channels_first, args))


def _is_channels_first(images: Tensor) -> bool:
    return images.is_contiguous() and not fits_both_formats(images.shape)


def fuse_pad(node: Node, op: ops.Pad) -> None:
    require(math.isfinite(op.value), "its value is not finite")
    if nodes.is_image(op.input) and nodes.is_image(node) and beats_torch(node):
        require(example(node).dtype == example(op.input).dtype, "the padding changes the dtype")
        nodes.rewrite(node, ops.Call(streaming.pad, (op.input, op.margins, op.mode, op.value)))


class _Sum(NamedTuple):
    terms: list[Term]
    inner: list[Node]  # the adds and upsamplings before its last node


def fuse_upsample_add(node: Node, op: ops.Pointwise) -> None:
    """A sum of images of several resolutions, and its ReLU, as in HRNet and feature pyramids."""

    def can_wait(step: Node) -> bool:
        moved = effects.reading(*step.all_input_nodes)
        return not (effects.has_visible_write(step) or effects.obstacle(step, node, moved))

    has_relu = isinstance(op, ops.Activate) and op.activation == RELU
    # Most sums hold no upsampling, which is cheaper to see than whether their steps can wait.
    if not (_sum_at(node, has_relu, lambda step: True) and nodes.has_fixed_channels(node)):
        return
    found = _sum_at(node, has_relu, can_wait)
    require(found, "an operand or a mode may change between the steps of the sum")
    assert found is not None
    require(not effects.has_visible_write(node), "the sum overwrites a tensor that others can see")
    _rewrite(node, found.terms, RELU if has_relu else IDENTITY, found.inner)


def _sum_at(end: Node, has_relu: bool, can_wait: Callable[[Node], bool]) -> _Sum | None:
    def addends(node: Node) -> list[Node]:
        add = nodes.match(node, ops.Add)
        return list(add.args) if add and nodes.have_one_shape(*add.args) else []

    def is_inner(node: Node) -> bool:
        return len(node.users) == 1 and can_wait(node)

    last = end.all_input_nodes[0] if has_relu else end
    if not (parts := addends(last)) or (has_relu and not is_inner(last)):
        return None
    inner = [last]
    while len(parts) < MAX_TERMS and parts.count(first := parts[0]) == 1:
        if not (addends(first) and is_inner(first)):
            break
        parts[:1] = addends(first)
        inner.append(first)
    upsampled = {x: term for x in parts if (term := upsampling_of(x)) and is_inner(x)}
    # A pass can interpolate one term, and its backward needs the sum's gradient as a tensor.
    linear = [x for x, term in upsampled.items() if term.upsampling.is_linear]
    served = [x for x in linear if not has_relu and parts.count(x) == 1 and beats_torch(end)]
    for each in set(linear) - set(served[:1]):
        del upsampled[each]
    terms = [upsampled.get(part) or Term(part) for part in parts]
    return _Sum(terms, [*upsampled, *inner]) if upsampled else None
