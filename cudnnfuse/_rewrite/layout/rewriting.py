"""Edits the graph as a `Decision` says."""

import torch
from torch import nn
from torch.fx import Graph, Node

from ..._api import convert as api
from ..._ops.convert import channels_last
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from ..replay.operators import name_of
from .decision import RESHAPES, Decision
from .operators import Kind
from .strides import laid_out, order_of

WEIGHT = "it is a convolution's weight"

_FOR_SEQUENCES = {torch.conv1d: api.conv1d, torch.conv_transpose1d: api.conv_transpose1d}


def apply(graph: Graph, decision: Decision) -> None:
    stock = {node: example(node) for node in decision.changes}
    copies, handed_over = _Copies(), dict[Node, Node]()
    for node in list(graph.nodes):
        if change := decision.changes.get(node):
            _convert_operands(node, [handed_over.get(x, x) for x in change.converted], copies)
            set_example(node, change.example)
            nodes.facts(node).is_laid_out = change.is_hidden
            _respell(node)
        elif decision.kinds[node] is not Kind.ANY_STRIDES:
            for operand in filter(decision.differs, node.all_input_nodes):
                args = operand, order_of(stock[operand]), None, False
                copies.give(node, ops.Convert(api.convert, args, reason=_why_stock(node)))
        if node in decision.escapes:
            reason = _why_stock(next(iter(decision.stock_readers(node) or node.users)))
            handed_over[node] = _hand_over(node, stock[node], reason)
    for node in decision.changes:
        if name_of(node) == "contiguous":
            nodes.replace_uses(node, nodes.op_of(node, ops.Reshape).input)


def _why_stock(reader: Node) -> str:
    if reader.op == "output":
        return "it leaves the region"
    return f"`{nodes.name(reader)}` needs stock's strides"


class _Copies:
    """Conversions whose readers only read. Several may share one."""

    def __init__(self) -> None:
        self._made: dict[object, Node] = {}  # by the conversion's arguments

    def give(self, reader: Node, op: ops.Convert) -> None:
        source, order, dtype, _ = op.args
        copy = self._made.get(op.args)
        if copy is None or effects.obstacle(copy, reader, effects.reading(source)):
            # It is an alias of its source if that already lies as it should.
            value = laid_out(example(source), order, dtype)
            copy = nodes.insert(reader, op, value, nodes.memory([source]))
            # The readers of one cast add their gradients in 16 bits. Stock shares only a leaf's.
            if not (dtype and value.requires_grad) or isinstance(example(source), nn.Parameter):
                self._made[op.args] = copy
        nodes.redirect(reader, source, copy)


def _convert_operands(node: Node, operands: list[Node], copies: _Copies) -> None:
    convolution = nodes.match(node, ops.Convolution)
    for operand in operands:
        value, dtype = example(operand), None
        if convolution and value.dtype != example(node).dtype:  # It does autocast's cast too.
            dtype = example(node).dtype
        is_weight = convolution and operand is convolution.weight
        reason = WEIGHT if is_weight else f"`{nodes.name(node)}` reads it"
        args = operand, channels_last(value.dim()), dtype, False
        copies.give(node, ops.Convert(api.convert, args, reason=reason, is_entry=True))


def _respell(node: Node) -> None:
    if node.op == "call_method" and node.target in RESHAPES:
        node.target = RESHAPES[node.target]
    elif (op := nodes.match(node, ops.Convolution)) and op.function in _FOR_SEQUENCES:
        nodes.update(node, function=_FOR_SEQUENCES[op.function])


def _hand_over(node: Node, stock: torch.Tensor, reason: str) -> Node:
    """Every reader gets a copy in stock's layout, which the program may change or keep."""
    readers = list(node.users)
    op = ops.Convert(api.convert, (node, order_of(stock), None, True), reason=reason)
    copy = nodes.insert(node.next, op, stock, nodes.memory([node]))
    for reader in readers:
        nodes.redirect(reader, node, copy)
    return copy
