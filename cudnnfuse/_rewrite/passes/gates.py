"""Finds norms that only a mean over each map reads, and perhaps the product with a gate."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from ..._api import blocks
from ..._ops import IDENTITY, Activation
from ..dynamo import example, stands_for_plain_tensor
from ..match import block_spellings, calls, effects, spellings
from . import spans


class Excitation(NamedTuple):
    nodes: list[Node]  # that it replaces, in order
    gate: Node
    residual: Node | None = None
    outer: Activation = IDENTITY


class Readers(NamedTuple):
    """All who use a norm's result."""

    mean: list[Node]
    product: Excitation | None
    sizes: list[Node]


def fuse_gates(graph: Graph) -> None:
    for node in list(graph.nodes):
        call = spans.lone_norm(node)
        if not (call and blocks.are_maps(example(call.input)) and (readers := _readers(node))):
            continue
        layout = _layout(example(readers.mean[-1]), example(call.input))
        if layout is None or not spans.is_quiet(node, readers.mean[-1], []):
            continue
        if readers.product is None:
            _rewrite(node, readers, layout)
        elif excitation := _longest(node, readers.product):
            _rewrite(node, readers._replace(product=excitation), layout)


def _aliases(node: Node) -> list[Node]:
    return list(node.users) if isinstance(example(node), tuple) else [node]


def _readers(node: Node) -> Readers | None:
    means, products, others = [], [], set[Node]()
    for maps in _aliases(node):
        for user in maps.users:
            if mean := block_spellings.mean_of_maps(user, maps):
                means.append(mean)
            elif product := _product(user, maps):
                products.append(product)
            else:
                others.add(user)
    if len(means) != 1 or len(products) > 1:
        return None
    others.difference_update(*(product.nodes for product in products))
    if not all(map(_reads_sizes, others)):
        return None
    return Readers(means[0], products[0] if products else None, list(others))


def _reads_sizes(node: Node) -> bool:
    return node.target == "size" or (node.target is getattr and str(node.args[1]) == "shape")


def _product(node: Node, maps: Node) -> Excitation | None:
    gate, nodes = block_spellings.other_factor(node, maps), [node]
    if gate is not None and len(gate.users) == 1 and (small := block_spellings.broadcast(gate)):
        gate, nodes = small, [gate, node]
    fits = (
        gate is not None
        and _is_like(gate, maps)
        and block_spellings.has_shape(gate, (*example(maps).shape[:2], 1, 1))
        and _are_maps_like(node, maps)
    )
    return Excitation(nodes, gate) if fits and gate is not None else None


def _is_like(node: Node, maps: Node) -> bool:
    own, other = example(node), example(maps)
    return stands_for_plain_tensor(own) and (own.dtype, own.device) == (other.dtype, other.device)


def _are_maps_like(node: Node, maps: Node) -> bool:
    return (
        _is_like(node, maps)
        and block_spellings.has_shape(node, example(maps).shape)
        and blocks.are_maps(example(node))
    )


def _layout(mean: Tensor, input: Tensor) -> blocks.MeanLayout | None:
    if mean.dtype != input.dtype or mean.dim() == 3:
        return None
    if mean.dim() == 2:
        return "flat"
    return "contiguous" if str(mean.stride(3)) == "1" else "channels_last"


def _longest(norm: Node, product: Excitation) -> Excitation | None:
    found = None
    for excitation in _growing(product):
        if not _is_safe(norm, excitation):
            break
        found = excitation
    return found


def _growing(excitation: Excitation) -> Iterator[Excitation]:
    """The product, then with the add that alone reads it, then with the activation."""
    yield excitation
    for step in (_with_add, _with_activation):
        last = excitation.nodes[-1]
        user = next(iter(last.users)) if len(last.users) == 1 else None
        if user and (longer := step(excitation, last, user)) and _are_maps_like(user, last):
            excitation = longer._replace(nodes=[*excitation.nodes, user])
            yield excitation


def _with_add(excitation: Excitation, last: Node, user: Node) -> Excitation | None:
    left, right = spellings.addends(user) or (last, last)
    residual = right if left is last else left
    if left is right or not _are_maps_like(residual, last):
        return None
    is_seen = spellings.overwritten(user) is residual and not effects.is_private(residual)
    return None if is_seen else excitation._replace(residual=residual)


def _with_activation(excitation: Excitation, last: Node, user: Node) -> Excitation | None:
    outer = spellings.activation(user)
    return excitation._replace(outer=outer) if outer else None


def _is_safe(norm: Node, excitation: Excitation) -> bool:
    """It runs at its last node, and its backward may read what stock's would not."""
    nodes, gate, residual, outer = excitation
    input, last = calls.read(norm).input, nodes[-1]
    unsaved = [] if example(_aliases(norm)[0]).requires_grad else [input, gate]
    if residual is not None and outer != IDENTITY:
        unsaved.append(residual)
        if not spans.is_quiet(nodes[-2], last, [residual]):
            return False
    if example(last).requires_grad and any(effects.may_change_after(last, x) for x in unsaved):
        return False
    return spans.is_quiet(norm, last, [input]) and spans.is_quiet(nodes[0], last, [gate])


def _rewrite(node: Node, readers: Readers, layout: blocks.MeanLayout) -> None:
    call, aliases, mean = calls.read(node), _aliases(node), readers.mean[-1]
    for reader in readers.sizes:
        reader.replace_input_with(reader.all_input_nodes[0], call.input)
    arguments = call.input, call.norms[0], call.activation, layout
    both = spans.call_before(node, blocks.squeeze, *arguments, value=(example(mean),))
    spans.replace(mean, last := spans.call_before(mean, operator.getitem, both, 0))
    unused = [node, *aliases, *readers.mean[:-1]]
    if readers.product:
        (*inner, end), *operands = readers.product
        squeezed = spans.call_before(end, operator.getitem, both, 1)
        spans.replace(end, last := spans.call_before(end, blocks.excite, squeezed, *operands))
        unused += inner
    # Whoever watches the norm is told of the last plan that does its work.
    watched = last if readers.product else both
    watched.meta = node.meta | watched.meta
    for each in sorted(set(unused), reverse=True):
        node.graph.erase_node(each)
