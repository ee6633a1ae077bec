"""Finds chains of norms that each read the features of the one before, and more, side by side."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ..._api import blocks
from ..dynamo import example, stands_for_plain_tensor
from ..match import calls, effects, readers, spellings
from . import spans


class Features(NamedTuple):
    """What a tensor is made of, through any nest of concatenations."""

    tensors: list[Node]  # in the order of their channels
    key: list[Node]  # the same, with each alias of a fused call's result replaced by the call
    concatenations: list[Node]  # that join them


class Layer(NamedTuple):
    node: Node  # its fused call
    features: list[Node]
    key: tuple[Node, ...]
    concatenations: list[Node]


class Chain(NamedTuple):
    layers: list[Layer]
    prepends: bool = False

    def added(self, at: int) -> list[Node]:
        features, earlier = self.layers[at].features, len(self.layers[at - 1].features) if at else 0
        return features[: len(features) - earlier] if self.prepends else features[earlier:]


def fuse_dense_blocks(graph: Graph) -> None:
    chains: dict[Node, Chain] = {}  # by their first call
    ends: dict[tuple[Node, ...], Chain] = {}  # by their last layer's features
    maps: dict[Node, Features] = {}  # for each tensor that could be part of a block
    for node in graph.nodes:
        if stands_for_plain_tensor(example(node)) and blocks.are_maps(example(node)):
            maps[node] = _features(node, maps)
        if layer := _layer(node, maps):
            chain = _continued(ends, layer) or _started(layer)
            if chain:
                ends[layer.key] = chains[chain.layers[0].node] = chain
    successors: dict[Node, Node] = {}
    for chain in chains.values():
        if len(chain.layers) > 1:
            _rewrite(chain, successors)


def _layer(node: Node, maps: dict[Node, Features]) -> Layer | None:
    call = spans.lone_norm(node)
    if call is None or isinstance(example(node), tuple) or call.input not in maps:
        return None
    features, key, concatenations = maps[call.input]
    has_fixed_width = type(example(call.input).shape[1]) is int
    return Layer(node, features, tuple(key), concatenations) if has_fixed_width else None


def _features(node: Node, maps: dict[Node, Features]) -> Features:
    pieces = spellings.concatenated(node)
    if not (pieces and all(map(maps.__contains__, pieces)) and _can_dissolve(node, pieces)):
        return Features([node], [spans.origin(node)], [])
    joined = Features([], [], [node])
    for tensors, key, concatenations in map(maps.__getitem__, pieces):
        joined.tensors.extend(tensors)
        joined.key.extend(key)
        joined.concatenations.extend(concatenations)
    return joined


def _can_dissolve(concatenation: Node, pieces: list[Node]) -> bool:
    """A concatenation that could be hooked, changed or kept must get its whole gradient. One that
    will do the work of an upsampling must stay where it is, as that piece's only reader."""
    return (
        {value.dtype for value in map(example, pieces)} == {example(concatenation).dtype}
        and not any(map(spellings.nearest_upsampling, filter(readers.can_wait, pieces)))
        and all(
            user.op != "output" and effects.only_reads(user, concatenation)
            for user in concatenation.users
        )
    )


def _started(layer: Layer) -> Chain | None:
    start = min(layer.concatenations, default=layer.node)
    return Chain([layer]) if _can_join_late(start, layer, layer.features) else None


def _can_join_late(start: Node, layer: Layer, added: list[Node]) -> bool:
    """The concatenation that is made anew, of the added features, may also add their biases."""
    biases = [bias for x in added for bias in spellings.convolution_parameters(x)[1:]]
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
        and _can_join_late(joining, layer, added)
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
    concatenations = set[Node]().union(*(layer.concatenations for layer in chain.layers))
    for cat in sorted(concatenations, reverse=True):
        if not cat.users:
            cat.graph.erase_node(cat)


def _joined(features: list[Node], reader: Node) -> Node:
    if len(features) == 1:
        return features[0]
    # Under the fake mode that the examples carry.
    value = torch.cat([example(feature) for feature in features], 1)
    return spans.call_before(reader, torch.cat, features, 1, value=value)
