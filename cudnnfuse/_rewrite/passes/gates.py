"""Finds norms that only a mean over each map reads, and perhaps the product with a gate."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._api import blocks
from ..._ops import IDENTITY, Activation
from ..dynamo import example, set_example, stands_for_plain_tensor
from ..match import block_spellings, calls, effects, scales, spellings
from ..replay.segments import hand_over_end
from . import spans


class Excitation(NamedTuple):
    nodes: list[Node]  # that it replaces, in order
    gate: Node
    residual: Node | None = None
    outer: Activation = IDENTITY
    drop_path: scales.Product | None = None  # of the product, which the gate takes over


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
        layout = block_spellings.layout_of(readers.mean[-1], call.input)
        if layout is None or not spans.is_quiet(node, readers.mean[-1], []):
            continue
        if readers.product is None:
            _rewrite(node, readers, layout)
        elif excitation := _longest(node, readers.product):
            _rewrite(node, readers._replace(product=excitation), layout)
    for node in graph.find_nodes(op="call_function", target=blocks.excite):
        _split_uses(node)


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


def _longest(norm: Node, product: Excitation) -> Excitation | None:
    found = None
    for excitation in _growing(product):
        if not _is_safe(norm, excitation):
            break
        found = excitation
    return found


def _growing(excitation: Excitation) -> Iterator[Excitation]:
    """The product, then with a drop-path, an add and an activation, each the only reader."""
    yield excitation
    if drop_path := _drop_path_after(excitation.nodes[-1]):
        nodes = excitation.nodes + drop_path.nodes
        yield (excitation := excitation._replace(nodes=nodes, drop_path=drop_path))
    for step in (_with_add, _with_activation):
        last = excitation.nodes[-1]
        user = next(iter(last.users)) if len(last.users) == 1 else None
        if user and (longer := step(excitation, last, user)) and _are_maps_like(user, last):
            excitation = longer._replace(nodes=[*excitation.nodes, user])
            yield excitation


def _drop_path_after(product: Node) -> scales.Product | None:
    found = scales.product_after(product)
    if not (found and all(_are_maps_like(node, product) for node in found.nodes)):
        return None
    masking = min(node for node in found.nodes if found.mask in node.all_input_nodes)
    return found if spans.is_quiet(masking, found.nodes[-1], [found.mask]) else None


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
    nodes, gate, residual, outer, _ = excitation
    input, last = calls.read(norm).input, nodes[-1]
    unsaved = [] if example(_aliases(norm)[0]).requires_grad else [input, gate]
    if residual is not None and outer != IDENTITY:
        unsaved.append(residual)
        if not spans.is_quiet(nodes[-2], last, [residual]):
            return False
    if example(last).requires_grad and any(effects.may_change_after(last, x) for x in unsaved):
        return False
    return (
        spans.is_quiet(norm, last, [input])
        and spans.is_quiet(nodes[0], last, [gate])
        and not _uses_buffers(norm, last)
        and not effects.updates(calls.read(norm).norms, last.all_input_nodes)
    )


def _uses_buffers(norm: Node, last: Node) -> bool:
    """The norm's observers move to the last node, and one may complete its running statistics."""
    buffers, node = calls.read(norm).buffers, norm.next
    while node is not last and not effects.may_alias(node.all_input_nodes, buffers):
        node = node.next
    return node is not last


def _rewrite(node: Node, readers: Readers, layout: blocks.MeanLayout) -> None:
    call, aliases, mean = calls.read(node), _aliases(node), readers.mean[-1]
    for reader in readers.sizes:
        reader.replace_input_with(reader.all_input_nodes[0], call.input)
    arguments = call.input, call.norms[0], call.activation, layout
    both = spans.call_before(node, blocks.squeeze, *arguments, value=(example(mean),))
    unused, watched = [node, *aliases, *readers.mean[:-1]], both
    if readers.product:
        (*inner, end), gate, residual, outer, drop_path = readers.product
        if drop_path:
            for each in inner:
                scales.release_metadata(each, call.input)
            factors, value = (gate, scales.insert_scale(drop_path)), example(gate).clone()
            gate = spans.call_before(drop_path.nodes[-1], blocks.scaled_gate, *factors, value=value)
        squeezed = spans.call_before(end, operator.getitem, both, 1)
        watched = spans.call_before(end, blocks.excite, squeezed, gate, residual, outer)
        spans.replace(end, watched)
        unused += inner
    # The mean is replaced after the product, because it may itself be the gate.
    spans.replace(mean, spans.call_before(mean, operator.getitem, both, 0))
    # Whoever watches the norm is told of the last plan that does its work.
    watched.meta = node.meta | watched.meta
    for each in sorted(set(unused), reverse=True):
        node.graph.erase_node(each)


def _split_uses(node: Node) -> None:
    """Two aliases, so that backward adds two gradients as it reads them. Whoever could hook, change
    or keep the output would see half of its gradient."""
    output, users = example(node), list(node.users)
    consumers = sorted(filter(effects.yields_tensors, users))
    if len(consumers) < 2 or not output.requires_grad or node.args[3] == IDENTITY:
        return
    if not all(user.op != "output" and effects.only_reads(user, node) for user in users):
        return
    after = node.next
    twins = [spans.call_before(after, operator.getitem, node, at, value=output) for at in range(2)]
    for user in users:
        user.replace_input_with(node, twins[user is not consumers[0]])
    node.args = *node.args, True
    set_example(node, (output, output))
    hand_over_end(node, twins[-1])
