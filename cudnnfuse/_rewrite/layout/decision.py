"""Chooses the nodes that run in another layout than stock's.

A forward sweep spreads channels-last from the convolutions through every listed operator. A
backward sweep then finds where the program could tell, and takes nodes back. The two repeat until
nothing changes. Last, each connected set of nodes must repay its conversions.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..._ops.conv import rules as limits
from ..._ops.convert import channels_last
from .. import dynamo
from ..dynamo import decisive_sizes, example, storage_id
from ..ir import effects, nodes, ops
from ..lift import spellings
from ..replay.operators import name_of
from .operators import SOFTMAXES, Kind, kind_of
from .strides import is_first, is_last, is_last_for_torch, laid_out, order_of

# A view needs strides that allow it. A reshape gives the same values from any.
RESHAPES: dict[Any, Any] = {"view": "reshape", "view_as": "reshape_as"}
# The strides of these operators' results do not depend on those of their operands.
_FIXED_STRIDES = ("linear", "matmul", "bmm", "contiguous", "conv1d")


class Change(NamedTuple):
    example: Any
    converted: tuple[Node, ...] = ()  # the operands that must be made channels-last for it
    is_hidden: bool = True  # false if its result has stock's strides anyway


@dataclass
class Decision:
    kinds: dict[Node, Kind | None]
    changes: dict[Node, Change] = field(default_factory=dict)
    # The program can write to these results, or keep them. Each is converted as soon as it is
    # made, and all its readers get that copy, so that it also gets the whole gradient.
    escapes: set[Node] = field(default_factory=set)
    pinned: set[Node] = field(default_factory=set)  # these run on stock's strides

    def differs(self, node: Node) -> bool:
        """True if the node's readers would see other strides than stock's."""
        return node in self.changes and self.changes[node].is_hidden and node not in self.escapes

    def seen(self, node: Node) -> Any:
        """The example that the node's readers get."""
        return self.changes[node].example if self.differs(node) else example(node)

    def stock_readers(self, node: Node) -> list[Node]:
        return [
            reader
            for reader in node.users
            if reader not in self.changes and self.kinds[reader] is not Kind.ANY_STRIDES
        ]


def decide(graph: Graph) -> Decision:
    decision = Decision({node: kind_of(node) for node in graph.nodes})
    uncertain = _with_uncertain_strides(graph)
    while True:
        decision.changes = {}
        for node, kind in decision.kinds.items():
            if kind and node not in decision.pinned and (found := _change(node, kind, decision)):
                decision.changes[node] = found
            else:
                decision.escapes.discard(node)
        if not (_take_back_visible(decision, uncertain) or _take_back_unprofitable(decision)):
            return decision


def _change(node: Node, kind: Kind, decision: Decision) -> Change | None:
    operands = list(filter(nodes.yields_tensors, node.all_input_nodes))
    if kind is Kind.ANY_STRIDES or not operands:
        return None
    if kind is Kind.CONVOLUTION:
        return _convolution(node, decision)
    if _broadcasts_one_pixel(node, operands[0]) and not decision.differs(operands[0]):
        return Change(laid_out(example(node), channels_last(example(node).dim())), (operands[0],))
    if not (any(map(decision.differs, operands)) or _leaves_channels_last(node, kind)):
        return None
    if kind is Kind.VIEW:
        return _view(node, operands[0], decision)
    if kind is Kind.POINTWISE:
        return _pointwise(node, operands, decision)
    return _feature_map(node, operands, decision)


def _broadcasts_one_pixel(node: Node, input: Node) -> bool:
    """True if stock upsamples a 1x1 feature map to a channels-first result.

    Such an input fits both formats, so the result can be channels-last without a copy.
    """
    if name_of(node) != "interpolate" or is_last(example(node)):
        return False
    return all(dynamo.usual(side) == 1 for side in example(input).shape[2:])


def _leaves_channels_last(node: Node, kind: Kind | None) -> bool:
    """True if stock transposes an operand here, which staying in channels-last would save."""
    stock = example(node)
    if not isinstance(stock, Tensor) or (kind is Kind.VIEW and name_of(node) != "contiguous"):
        return False
    # Some of torch's norms keep the strides of a transposed sequence, and some do not.
    may_leave = not is_last(stock) or (stock.dim() == 3 and spellings.is_norm(node))
    return may_leave and any(
        is_last(value) and not is_first(value) and value.dim() == stock.dim()
        for value in map(example, node.all_input_nodes)
    )


def _convolution(node: Node, decision: Decision) -> Change | None:
    op, stock = nodes.op_of(node, ops.Convolution), example(node)
    order = channels_last(stock.dim())
    is_stock_s = order_of(stock) == order and stock.dim() > 3
    if is_stock_s and not any(map(decision.differs, node.all_input_nodes)):
        return None
    if op.input is op.weight:
        return None
    converted = [] if is_last(decision.seen(op.input)) else [op.input]
    converted += [] if order_of(decision.seen(op.weight)) == order else [op.weight]
    return Change(laid_out(stock, order), tuple(converted), is_hidden=not is_stock_s)


def _view(node: Node, source: Node, decision: Decision) -> Change | None:
    value = decision.seen(source)
    if name_of(node) == "contiguous":
        # Stock's copy would not see a later write to its source.
        is_safe = decision.differs(source) or (_is_private(source) and _is_read_by(source, node))
        return Change(value) if is_safe else None
    if not decision.differs(source):
        return None
    if nodes.match(node, ops.Cast) or nodes.match(node, ops.IdleDropout):
        return Change(value)
    if node.target in RESHAPES and node.kwargs:  # The two methods name their arguments differently.
        return None
    call: Any = RESHAPES.get(node.target, node.target)
    call = getattr(Tensor, call) if node.op == "call_method" else call
    args, kwargs = map_arg((node.args, node.kwargs), decision.seen)
    fake: Any = next(nodes.tensors_in(value))
    with torch.set_grad_enabled(nodes.needs_gradient(node)), fake.fake_mode:
        return Change(call(*args, **kwargs))


def _pointwise(node: Node, operands: list[Node], decision: Decision) -> Change | None:
    stock, target = example(node), effects.overwritten(node)
    whole = [each for each in operands if nodes.has_shape(each, stock.shape)]
    if target is not None:
        if not (decision.differs(target) and _is_private(node)):
            return None
        result = decision.seen(target)
    elif any(is_last(decision.seen(each)) for each in whole):
        result = laid_out(stock, channels_last(stock.dim()))
    elif orders := [order_of(decision.seen(each)) for each in whole if decision.differs(each)]:
        result = laid_out(stock, orders[0] or tuple(range(stock.dim())))
    else:
        return None
    return Change(result, _others(whole, decision) if is_last(result) else ())


def _feature_map(node: Node, operands: list[Node], decision: Decision) -> Change | None:
    is_cat = name_of(node) in ("cat", "concat")
    maps, stock = operands if is_cat else operands[:1], example(node)
    if not any(is_last(decision.seen(each)) for each in maps):
        return None
    rank = example(maps[0]).dim()
    if any(example(each).dim() != rank for each in maps) or not _is_batched(node, rank):
        return None

    def result(like: Tensor) -> Any:
        return laid_out(like, channels_last(rank) if like.dim() == rank else (*range(like.dim()),))

    value = result(stock) if isinstance(stock, Tensor) else tuple(map(result, stock))
    return Change(value, _others(maps, decision))


def _is_batched(node: Node, rank: int) -> bool:
    """False for a pool of one sample, whose axis 1 is no channel axis."""
    name = name_of(node)
    return "pool" not in name or name.endswith(f"{rank - 2}d")


def _others(operands: list[Node], decision: Decision) -> tuple[Node, ...]:
    """Those that are not channels-last. An expanded one is cheaper to read than to copy."""
    return tuple(
        each
        for each in operands
        if not is_last(value := decision.seen(each)) and all(map(dynamo.usual, value.stride()))
    )


def _is_read_by(source: Node, node: Node) -> bool:
    """True if the source's other readers neither change it nor keep a way to reach it."""
    return all(each is node or effects.only_reads(each, source) for each in source.users)


def _is_private(node: Node) -> bool:
    """True if the node's memory can be reached only through the node, so a copy can replace it."""
    while node.op.startswith("call_") and not effects.of(node).is_barrier:
        if not effects.of(node).exposes:
            return True
        source = effects.overwritten(node) or next(
            filter(nodes.yields_tensors, node.all_input_nodes)
        )
        own, other = example(node), example(source)
        if not isinstance(other, Tensor):  # one of several results
            return not effects.of(source).exposes and not effects.of(source).is_barrier
        is_whole = (
            isinstance(own, Tensor)
            and storage_id(own) == storage_id(other)
            and str(own.numel()) == str(other.numel())
        )
        is_last_reader = _is_read_by(source, node) and max(source.users) is node
        # A copy that is made in another grad mode would lose the gradient.
        if not (is_whole and is_last_reader) or effects.obstacle(source, node, effects.reading()):
            return False
        node = source
    return False


def _with_uncertain_strides(graph: Graph) -> set[Node]:
    """The nodes whose strides in stock may not be those of their examples.

    Torch's kernels differ in what they give for an input that is in neither memory format.
    """
    found: set[Node] = set()
    for node in graph.nodes:
        operands = [each for each in node.all_input_nodes if nodes.yields_tensors(each)]
        name = name_of(node) if node.op.startswith("call_") else ""
        if not operands or name in _FIXED_STRIDES:
            continue
        # Torch's batch norm kernels disagree on whether the strides of size-1 axes matter.
        fits = is_last_for_torch if name == "batch_norm" else is_last
        is_odd = isinstance(value := example(operands[0]), Tensor) and not (
            is_first(value) or (value.dim() > 3 and fits(value))
        )
        is_fragile = spellings.is_norm(node) or name in ("pad", "interpolate") or "pool" in name
        if (is_odd and is_fragile and name != "group_norm") or not found.isdisjoint(operands):
            found.add(node)
    return found


def _take_back_visible(decision: Decision, uncertain: set[Node]) -> bool:
    """Pins each node that no copy could stand in for. True if anything has changed."""
    before = len(decision.pinned), len(decision.escapes)
    for node in reversed(list(decision.changes)):
        readers = decision.stock_readers(node) if decision.changes[node].is_hidden else []
        if not readers and node not in decision.escapes:
            continue
        stock = example(node)
        escapes = node in decision.escapes or not all(effects.only_reads(x, node) for x in readers)
        can_copy = isinstance(stock, Tensor) and order_of(stock) is not None and _is_dense(node)
        # Torch's softmax copies its input to stock's layout itself. And an interpolation is as fast
        # in either layout, so its small input is converted instead of its large result.
        is_enlarged = bool(nodes.match(node, ops.Interpolate)) and len(readers) == len(node.users)
        is_wasteful = name_of(node) in SOFTMAXES or is_enlarged
        if not can_copy or node in uncertain or is_wasteful or (escapes and not _is_private(node)):
            decision.pinned.add(node)
            decision.escapes.discard(node)
            del decision.changes[node]
        elif escapes:
            decision.escapes.add(node)
    return before != (len(decision.pinned), len(decision.escapes))


def _is_dense(node: Node) -> bool:
    """A slice of a symbolic size may be dense in the traced call alone."""
    is_constant = all(type(size) is int for size in example(node).shape)
    return is_constant or name_of(node) not in ("getitem", "narrow", "expand", "expand_as")


def _take_back_unprofitable(decision: Decision) -> bool:
    """Pins each connected set of nodes that would not repay its conversions."""
    leaders = {node: node for node in decision.changes}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            node = leaders[node] = leaders[leaders[node]]
        return node

    for node in decision.changes:
        for operand in filter(decision.differs, node.all_input_nodes):
            leaders[leader(node)] = leader(operand)
    saved: dict[Node, Any] = Counter()
    spent: dict[Node, Any] = Counter()
    entries, anchored = set[tuple[Node, Node]](), set[Node]()
    for node, change in decision.changes.items():
        own, convolution = leader(node), nodes.match(node, ops.Convolution)
        saved[own] += _bytes_saved(node, decision)
        if convolution or spellings.is_norm(node):
            anchored.add(own)
        weight = convolution and convolution.weight  # cuDNN would transpose it too
        entries.update((own, each) for each in change.converted if each is not weight)
        has_exit = node in decision.escapes or (change.is_hidden and decision.stock_readers(node))
        if has_exit or _is_copying_view(node, decision):
            spent[own] += _bytes(node)
    for own, operand in entries:
        spent[own] += _bytes(operand)
    kept = {x for x in saved if x not in anchored or not limits.layout_pays(saved[x], spent[x])}
    for node in decision.changes:
        if leader(node) in kept:
            decision.pinned.add(node)
            decision.escapes.discard(node)
            if nodes.match(node, ops.Convolution) and not is_last(example(node)):
                nodes.facts(node).refusals["channels-last"] = _TOO_SMALL
    return bool(kept)


_TOO_SMALL = "too little work lies between the conversions to repay them"


def _bytes_saved(node: Node, decision: Decision) -> Any:
    """The bytes that stock transposes at this node, in one pass."""
    if not decision.changes[node].is_hidden:
        return 0
    if convolution := nodes.match(node, ops.Convolution):
        itemsize, window = example(node).itemsize, example(convolution.weight).shape[2:]
        # In fp32, cuDNN runs a 1x1 convolution on channels-first data as it lies.
        is_direct = itemsize == 4 and math.prod(map(dynamo.usual, window)) == 1
        return 0 if is_direct else _bytes(node) + _bytes(convolution.input, itemsize)
    return _bytes(node) if _leaves_channels_last(node, decision.kinds[node]) else 0


def _is_copying_view(node: Node, decision: Decision) -> bool:
    """True for a reshape that copies where stock's does not."""
    if not (decision.kinds[node] is Kind.VIEW and nodes.match(node, ops.Reshape)):
        return False
    source = nodes.op_of(node, ops.Reshape).input
    return storage_id(decision.changes[node].example) != storage_id(decision.seen(source))


def _bytes(node: Node, itemsize: int = 0) -> Any:
    tensors = nodes.tensors_in(example(node))
    return sum(math.prod(decisive_sizes(x.shape)) * (itemsize or x.itemsize) for x in tensors)
