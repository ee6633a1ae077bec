"""Chooses the outputs of a convolution and its norm, so that no pass casts or adds between them."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ..._api import conv_norm
from ..._kernels.gemm.epilogue import LOW_PART
from ..._kernels.gemm.matrices import CHUNK
from ..._ops.conv import rules as limits
from ..._ops.conv_norm import POINTWISE, ConvNormConfig
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from ..ir.nodes import needs_gradient
from .casts import nodes_that_make
from .concatenations import Slot, find_slot
from .convolutions import convolves, has_mask, window_of
from .views import Views, views_of


class _Assignment(NamedTuple):
    """Which reader gets which output. Every reader that is not named gets the first."""

    has_16_bit: bool = True  # the first output has the convolution's dtype
    second: tuple[Node, ...] = ()  # the readers of the second output
    consumer: Node | None = None  # a 1x1 convolution, whose input gradient the op computes
    stride: int = 1  # the second output has only every so many pixels
    is_high_and_low: bool = False  # the fp32 output is the first output and a 16-bit remainder
    slot: Slot | None = None  # the first output is written there, and the second is a dense copy


def assign_outputs(node: Node, op: ops.ConvNorm) -> None:
    for shortcut in op.normalised[1:]:  # The kernel takes a shortcut with no stride.
        own = nodes.op_of(shortcut, ops.Convolution)
        if not own.is_subsampled:
            pixels = ops.Call(conv_norm.subsampled, (window_of(shortcut).stride, own.input))
            nodes.update(shortcut, input=nodes.insert(op.input, pixels), is_subsampled=True)
    dtype, views = example(op.input).dtype, views_of(node)
    chosen, is_fp32 = _choose(node, op, views), example(node).dtype != dtype
    if slot := chosen.slot:
        input = nodes.op_of(op.input, ops.Convolution).input
        nodes.update(node, concat_buffer=slot.buffer(node, input, window_of(op.input)))
    values = [nodes.as_dtype(node, dtype)] * chosen.has_16_bit
    if chosen.second or not chosen.has_16_bit:
        values.append(example(node) if is_fp32 and chosen.stride == 1 else values[0])
    outputs = (dtype, LOW_PART) if chosen.is_high_and_low else tuple(x.dtype for x in values)
    config = ConvNormConfig(
        *(window_of(op.input), dtype, op.activation, outputs),
        *(is_fp32, chosen.stride, op.residual_upsampling, slot.offset if slot else 0),
    )
    weight = chosen.consumer and nodes.op_of(chosen.consumer, ops.Convolution).weight
    for each in nodes_that_make(weight) if weight else ():
        if each > op.input:
            op.input.prepend(each)
    nodes.update(node, config=config, consumer_weight=weight)
    readers = set(node.users)
    results = nodes.split(node, [*values, values[0], ()] if chosen.consumer else values)
    if slot:
        slot.fill(results[0])
        views.erase_unread()
    for reader in readers.intersection(node.users):
        index = len(values) - 1 if reader in chosen.second else 0
        nodes.redirect(reader, node, results[-2 if reader is chosen.consumer else index])
    if chosen.consumer:
        nodes.update(chosen.consumer, proxy=results[-1])
    if chosen.stride > 1:
        nodes.update(chosen.second[0], is_subsampled=True)


def _choose(node: Node, op: ops.ConvNorm, views: Views) -> _Assignment:
    readers, dtype = sorted(node.users), example(op.input).dtype
    is_fp32, is_lateral = example(node).dtype != dtype, op.residual_upsampling > 1
    if not (readers and views.are_only_read()):
        return _Assignment(not is_fp32)
    slot = None if is_fp32 or is_lateral else find_slot(node, views.spans)
    if slot and slot.offset % CHUNK == example(slot.cat).shape[1] % CHUNK == 0:
        is_served = all(slot.serves(use.reader, use.view) for use in views.uses())
        return _Assignment(True, () if is_served else tuple(readers), slot=slot)
    if any(nodes.match(each, ops.ChannelSplit) for each in readers):
        return _Assignment(not is_fp32)
    convolutions = [each for each in readers if reads_in(dtype, each, node)]
    partners = [] if is_lateral else convolutions  # A lateral's backward has no GEMM to join.
    consumer = next((each for each in partners if _can_consume(node, op, each)), None)
    if is_fp32 and (others := tuple(each for each in readers if each not in convolutions)):
        in_parts = bool(partners) and dtype == torch.bfloat16 and _is_next_residual(node, others)
        return _Assignment(bool(convolutions), others, consumer, is_high_and_low=in_parts)
    if not needs_gradient(node):
        return _Assignment()
    for each in partners:
        (down, across), later = window_of(each).stride, _fused_reader(each)
        if later and len(later.norms) == 2 and down == across > 1 and _is_near(node, each):
            return _Assignment(True, (each,), consumer, down)
    others = tuple(x for x in readers if nodes.yields_tensors(x) and x is not consumer)
    return _Assignment(True, () if is_fp32 else others[1:], consumer)


def reads_in(dtype: torch.dtype, reader: Node, input: Node) -> bool:
    """True if the reader is a 2-D convolution that would cast the input to that dtype."""
    op = nodes.match(reader, ops.Convolution)
    return bool(op and op.window and convolves(reader, input) and example(reader).dtype == dtype)


def _fused_reader(convolution: Node) -> ops.ConvNorm | None:
    is_inlined = nodes.op_of(convolution, ops.Convolution).is_inlined
    return nodes.op_of(next(iter(convolution.users)), ops.ConvNorm) if is_inlined else None


def _is_near(node: Node, reader: Node, *tensors: Node) -> bool:
    return effects.obstacle(node, reader, effects.reading(*tensors)) is None


def _is_next_residual(node: Node, readers: tuple[Node, ...]) -> bool:
    """True if the one reader is a convolution and frozen norm that adds the result as it is."""
    later = nodes.match(readers[0], ops.ConvNorm)
    return (
        later is not None
        and later.norms[0].source == "running"
        and len(readers) == len(later.norms) == 1
        and later.residual is node
        and _is_near(node, readers[0])
    )


def _can_consume(node: Node, op: ops.ConvNorm, convolution: Node) -> bool:
    window, later = window_of(convolution), _fused_reader(convolution)
    weight = nodes.op_of(convolution, ops.Convolution).weight
    return (
        needs_gradient(node)
        and needs_gradient(convolution)
        and window == POINTWISE._replace(filters=window.filters)
        and has_mask(op.activation)
        and op.slopes is None
        and (later is None or later.norms[0].source != "batch")
        and limits.gemm_pays(example(node).device, window.filters)
        and (weight < node or bool(nodes_that_make(weight)))
        and stands_for_plain_tensor(example(weight))
        and _is_near(node, convolution, weight)
    )
