"""Finds chains of norms that each read the features of the one before, and more, side by side."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._api import blocks
from ..dynamo import example, stands_for_plain_tensor
from ..match import calls, effects, readers, spellings
from . import spans


class Layer(NamedTuple):
    node: Node  # its fused call
    features: list[Node]  # in the order of their channels
    concatenations: list[Node]  # that join them, outermost first

    @property
    def key(self) -> tuple[Node, ...]:
        return tuple(map(spans.origin, self.features))


class Chain(NamedTuple):
    layers: list[Layer]
    prepends: bool = False

    def added(self, at: int) -> list[Node]:
        features, earlier = self.layers[at].features, len(self.layers[at - 1].features) if at else 0
        return features[: len(features) - earlier] if self.prepends else features[earlier:]


def fuse_dense_blocks(graph: Graph) -> None:
    chains: dict[Node, Chain] = {}  # by their first call
    ends: dict[tuple[Node, ...], Chain] = {}  # by their last layer's features
    for node in graph.nodes:
        if layer := _layer(node):
            chain = _continued(ends, layer) or _started(layer)
            if chain:
                ends[layer.key] = chains[chain.layers[0].node] = chain
    successors: dict[Node, Node] = {}
    for chain in chains.values():
        if len(chain.layers) > 1:
            _rewrite(chain, successors)


def _layer(node: Node) -> Layer | None:
    call = spans.lone_norm(node)
    if call is None or isinstance(example(node), tuple) or not blocks.are_maps(example(call.input)):
        return None
    features, concatenations, pending = [], [], [call.input]
    while pending:
        tensor = pending.pop()
        if pieces := _pieces(tensor):
            concatenations.append(tensor)
            pending += reversed(pieces)
        else:
            features.append(tensor)
    has_fixed_width = type(example(call.input).shape[1]) is int
    return Layer(node, features, concatenations) if has_fixed_width else None


def _pieces(node: Node) -> list[Node]:
    """A concatenation that could be hooked, changed or kept must get its whole gradient. One that
    will do the work of an upsampling must stay where it is, as that piece's only reader."""
    pieces = spellings.concatenated(node)
    are_alike = all(
        stands_for_plain_tensor(piece)
        and blocks.are_maps(piece)
        and piece.dtype == example(node).dtype
        for piece in map(example, pieces)
    )
    enlarges = any(readers.can_wait(x) and spellings.nearest_upsampling(x) for x in pieces)
    if not (pieces and are_alike) or enlarges:
        return []
    is_only_read = all(
        user.op != "output" and effects.only_reads(user, node) for user in node.users
    )
    return pieces if is_only_read else []


def _started(layer: Layer) -> Chain | None:
    start = min(layer.concatenations, default=layer.node)
    return Chain([layer]) if _can_join_late(start, layer) else None


def _can_join_late(start: Node, layer: Layer) -> bool:
    """A concatenation that is made anew may also add its pieces' biases."""
    biases = [bias for x in layer.features for bias in spellings.convolution_parameters(x)[1:]]
    return spans.is_quiet(start, layer.node, layer.features + biases)


def _continued(ends: dict[tuple[Node, ...], Chain], layer: Layer) -> Chain | None:
    """The longest chain that the layer can follow, taken out of `ends` and with the layer."""
    key = layer.key
    for count in reversed(range(1, len(key))):
        for prepends, earlier in ((False, key[:count]), (True, key[-count:])):
            chain = ends.get(earlier)
            if chain and (len(chain.layers) == 1 or chain.prepends == prepends):
                longer = Chain([*chain.layers, layer], prepends)
                if _can_follow(chain.layers[-1], layer, longer.added(len(chain.layers))):
                    del ends[earlier]
                    return longer
    return None


def _can_follow(last: Layer, layer: Layer, added: list[Node]) -> bool:
    """Until they are joined, the new features may still be worked on in place."""
    joining = min(set(layer.concatenations).difference(last.concatenations))
    return (
        calls.read(last.node).norms[0].source == calls.read(layer.node).norms[0].source
        and _backward_passes(last.node, added)
        and spans.is_quiet(last.node, layer.node, last.features)
        and _can_join_late(joining, layer)
    )


def _backward_passes(call: Node, features: list[Node]) -> bool:
    """A layer's backward goes on through the layer before, and frees what that has saved. So must
    stock's, by way of the new features."""
    pending, seen = list(features), set(features)
    while pending:
        node = pending.pop()
        if node is call:
            return True
        if node > call and any(x.requires_grad for x in effects.tensors_in(example(node))):
            pending += (operand for operand in node.all_input_nodes if operand not in seen)
            seen.update(node.all_input_nodes)
    return not example(call).requires_grad


def _rewrite(chain: Chain, successors: dict[Node, Node]) -> None:
    """`successors` replace calls that are gone: one block's layer may be another's feature."""
    capacity, block = example(chain.layers[-1].node).shape[1], None
    for at, layer in enumerate(chain.layers):
        node, call = layer.node, calls.read(layer.node)
        feature = _joined([successors.get(each, each) for each in chain.added(at)], node)
        arguments = block, feature, call.norms[0], call.activation, capacity, chain.prepends
        both = spans.call_before(node, blocks.dense_layer, *arguments, value=(example(node),))
        if layer is not chain.layers[-1]:
            block = spans.call_before(node, operator.getitem, both, 1)
        successors[node] = spans.call_before(node, operator.getitem, both, 0)
        spans.replace(node, successors[node])
    for cat in sorted({cat for layer in chain.layers for cat in layer.concatenations})[::-1]:
        if not cat.users:
            cat.graph.erase_node(cat)


def _joined(features: list[Node], reader: Node) -> Node:
    if len(features) == 1:
        return features[0]
    # Under the fake mode that the examples carry.
    value = torch.cat([example(feature) for feature in features], 1)
    return spans.call_before(reader, torch.cat, features, 1, value=value)
