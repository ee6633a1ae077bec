"""Turns the IR's ops into calls of `_api`, once all rules have run.

These calls go straight to their plans and not through the dispatcher, which would cost more.
"""

import operator
from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._api import concat, dense_layer, global_max, routing, squeeze_excite, streaming
from .._api.conv_norm import convolve_and_normalize
from .._api.depthwise import depthwise, normalize_output
from .._api.norm_conv import excite_and_convolve, normalize_and_convolve
from .._api.padding import normalize_in_padded_groups, normalize_padded
from .._ops import IDENTITY, RELU
from .._ops.common.memo import Memo
from .._ops.conv_norm import Branch, Operands
from .._ops.conv_norm.passes import ConvNormOp
from .dynamo import example
from .ir import effects, nodes, ops

MAX_SHAPES_OF_A_CALL = 128  # whose checks are remembered


class Lowered(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = {}  # noqa: RUF012


def lower(graph: Graph) -> None:
    """Nodes that no rule has touched still hold the program's own calls."""
    inlined = []
    for node in graph.nodes:
        op = nodes.match(node, ops.Op)
        if isinstance(op, ops.Convolution) and op.is_inlined:
            inlined.append(node)
        elif op and node.target is type(op):
            node.target, node.args, node.kwargs = _lowered(op, node)
    nodes.erase(inlined)


@singledispatch
def _lowered(op: ops.Op, node: Node) -> Lowered:
    raise NotImplementedError(f"{type(op).__name__} has no lowering")


@_lowered.register
def _segment_end(op: ops.SegmentEnd, node: Node) -> Lowered:
    return Lowered(ops.SegmentEnd, ())  # `replay.in_segments` cuts the graph here


@_lowered.register
def _call(op: ops.Call, node: Node) -> Lowered:
    return Lowered(op.function, op.args)


@_lowered.register
def _result(op: ops.Result, node: Node) -> Lowered:
    return Lowered(operator.getitem, (op.source, op.index))


@_lowered.register
def _upcast(op: ops.Upcast, node: Node) -> Lowered:
    return Lowered(Tensor.to, (op.input, op.dtype))


@_lowered.register
def _cat(op: ops.Cat, node: Node) -> Lowered:
    if example(node).dim() == 3 and nodes.is_image(node):
        return Lowered(concat.channels_last_cat, (op.inputs,))
    return Lowered(torch.cat, (op.inputs, 1))


@_lowered.register
def _convolution(op: ops.Convolution, node: Node) -> Lowered:
    return Lowered(op.function, (op.input, op.weight, op.bias), op.settings)


@_lowered.register
def _normalize(op: ops.Normalize, node: Node) -> Lowered:
    norms = tuple(norm.as_norm() for norm in op.norms)
    if op.padding:
        return Lowered(normalize_padded, (op.input, *norms, op.activation, op.padding))
    if op.proxies:
        return Lowered(normalize_output, (op.input, *norms, op.activation, op.proxies))
    if op.addend:
        args: tuple[Any, ...] = op.input, op.addend, *norms, op.activation, op.has_two_aliases
        return Lowered(routing.normalize_sum, args)
    args = op.input, op.residual, norms, op.activation, op.pool, op.has_two_aliases
    args += (_can_save_without_copy(op, node),)
    optional = "sample_scale", "post_add", "slopes", "outputs", "concat_buffer"
    kwargs = {name: getattr(op, name) for name in optional if getattr(op, name)}
    if op.input_activation != IDENTITY:
        kwargs["input_activation"] = op.input_activation
    return Lowered(routing.normalize, args, kwargs)


def _can_save_without_copy(op: ops.Normalize, node: Node) -> bool:
    """True if backward needs a residual or output that torch's does not, which cannot change."""
    if op.residual is None or op.activation in (IDENTITY, RELU):
        return False
    needed = op.problem().keeps_more_than_torch
    saved = node if needed == "output" else op.residual
    return needed is not None and not effects.may_change_after(node, saved)


@_lowered.register
def _conv_norm(op: ops.ConvNorm, node: Node) -> Lowered:
    convolutions = [nodes.op_of(each, ops.Convolution) for each in op.normalised]
    branches = [
        (each.input, each.weight, each.bias, norm.as_norm())
        for each, norm in zip(convolutions, op.norms, strict=True)
    ]
    operands = {
        "residual": None if convolutions[1:] else op.residual,
        "sample_scale": op.sample_scale,
        "slopes": op.slopes,
        "post_add": op.post_add,
        "concat_buffer": op.concat_buffer,
        "proxy": convolutions[0].proxy,
        "consumer_weight": op.consumer_weight,
    }
    config = op.config
    assert config is not None
    known: Memo[ConvNormOp] = Memo(MAX_SHAPES_OF_A_CALL)

    def conv_norm(*branches: Any, **others: Any) -> Any:  # Generated code cannot nest named tuples.
        operands = Operands(tuple(map(Branch._make, branches)), **others)
        return convolve_and_normalize(config, operands, known)

    return Lowered(conv_norm, tuple(branches), operands)


@_lowered.register
def _norm_conv(op: ops.NormConv, node: Node) -> Lowered:
    args = op.input, op.norms[0].as_norm(), op.activation, op.weight, op.takes_moments
    return Lowered(normalize_and_convolve, (*args, op.proxies or ()))


@_lowered.register
def _depthwise(op: ops.Depthwise, node: Node) -> Lowered:
    norm = op.norms[0].as_norm() if op.norms else None
    args = op.input, norm, op.activation, op.weight, op.window, op.takes_moments
    return Lowered(depthwise, (*args, op.output_activation))


@_lowered.register
def _norm_expression(op: ops.NormExpression, node: Node) -> Lowered:
    formula = op.formula

    def norm_expression(*args: Any) -> Tensor:  # FX's generated code cannot hold an Expr.
        return streaming.normalize(formula, *args)

    args = (op.input, *op.others), op.norms[0].as_norm(), example(node).dtype
    return Lowered(norm_expression, args)


@_lowered.register
def _dense_layer(op: ops.DenseLayer, node: Node) -> Lowered:
    args = op.block, op.input, op.norms[0].as_norm(), op.activation, op.capacity, op.prepends
    return Lowered(dense_layer.add_layer, args)


@_lowered.register
def _squeeze(op: ops.Squeeze, node: Node) -> Lowered:
    args = op.input, op.norms[0].as_norm(), op.activation, op.layout, op.padded_input
    return Lowered(squeeze_excite.squeeze, args)


@_lowered.register
def _padded_norm(op: ops.PaddedNorm, node: Node) -> Lowered:
    args = op.input, op.norms[0].as_norm(), op.activation, op.padded_input, op.padded_output
    return Lowered(normalize_in_padded_groups, args)


@_lowered.register
def _norm_max(op: ops.NormMax, node: Node) -> Lowered:
    args = op.input, op.norms[0].as_norm(), op.activation, op.ties, op.layout
    return Lowered(global_max.normalize_and_max, args)


@_lowered.register
def _excite(op: ops.Excite, node: Node) -> Lowered:
    if op.weight:
        return Lowered(excite_and_convolve, (op.squeezed, op.scale, op.weight, op.takes_moments))
    args = op.squeezed, op.scale, op.residual, op.activation, op.has_two_aliases
    return Lowered(squeeze_excite.excite, (*args, op.concat_buffer, op.concat_offset))
