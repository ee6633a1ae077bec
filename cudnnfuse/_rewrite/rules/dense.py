"""Finds dense blocks: chains of norms that each read the features of the one before, and more."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ..._api.concat import channels_last_cat
from ..dynamo import example
from ..ir import effects, nodes, ops
from .concatenations import takes_upsampling
from .driver import Refusal, refuse_for, require


class Features(NamedTuple):
    """What a tensor is made of, through any nest of concatenations."""

    tensors: tuple[Node, ...]  # in the order of their channels
    cats: frozenset[Node] = frozenset()


class Layer(NamedTuple):
    node: Node
    features: Features


class Chain(NamedTuple):
    layers: list[Layer]
    prepends: bool = False

    def added(self, at: int) -> tuple[Node, ...]:
        """The features that a layer reads and the one before it does not."""
        tensors = self.layers[at].features.tensors
        earlier = len(self.layers[at - 1].features.tensors) if at else 0
        return tensors[: len(tensors) - earlier] if self.prepends else tensors[earlier:]


def fuse_dense_blocks(output: Node, _: ops.Output) -> None:
    chains: dict[Node, Chain] = {}  # by their first norm
    ends: dict[tuple[Node, ...], Chain] = {}  # by their last layer's features
    images: dict[Node, Features] = {}
    for node in output.graph.nodes:
        if nodes.is_image(node):
            images[node] = _features(node, images)
        op = nodes.match(node, ops.Normalize)
        if op and op.is_batch_norm_and_activation and nodes.has_fixed_channels(op.input):
            layer = Layer(node, images[op.input])
            if chain := _continued(ends, layer) or _started(layer):
                ends[layer.features.tensors] = chains[chain.layers[0].node] = chain
    outputs: dict[Node, Node] = {}
    for chain in chains.values():
        if len(chain.layers) > 1:
            _rewrite(chain, outputs)


def _features(node: Node, images: dict[Node, Features]) -> Features:
    cat = nodes.match(node, ops.Cat)
    if not (cat and all(map(images.__contains__, cat.inputs)) and _can_dissolve(node, cat)):
        return Features((node,))
    tensors, cats = zip(*map(images.__getitem__, cat.inputs), strict=True)
    return Features(sum(tensors, ()), frozenset([node]).union(*cats))


def _can_dissolve(node: Node, cat: ops.Cat) -> bool:
    """A concatenation that could be hooked, changed or kept must get its whole gradient. One that
    will do an upsampling must stay that upsampling's only reader."""
    return effects.is_only_read(node) and all(
        example(each).dtype == example(node).dtype
        and not (len(each.users) == 1 and takes_upsampling(node, each))
        for each in cat.inputs
    )


def _started(layer: Layer) -> Chain | None:
    tensors, cats = layer.features
    is_blocked = cats and effects.obstacle(min(cats), layer.node, effects.reading(*tensors))
    return None if is_blocked else Chain([layer])


def _continued(ends: dict[tuple[Node, ...], Chain], layer: Layer) -> Chain | None:
    """The longest chain that the layer can follow, taken out of `ends` and with the layer."""
    tensors = layer.features.tensors
    for count in reversed(range(1, len(tensors))):
        for prepends, earlier in ((False, tensors[:count]), (True, tensors[-count:])):
            chain = ends.get(earlier)
            if chain and (len(chain.layers) == 1 or chain.prepends == prepends):
                longer = Chain([*chain.layers, layer], prepends)
                try:
                    _check_follows(chain.layers[-1], layer, longer.added(len(chain.layers)))
                except Refusal as refusal:
                    nodes.facts(layer.node).refusals["dense block"] = str(refusal)
                else:
                    del ends[earlier]
                    return longer
    return None


def _check_follows(last: Layer, layer: Layer, added: tuple[Node, ...]) -> None:
    sources = {nodes.op_of(each.node, ops.Normalize).norms[0].source for each in (last, layer)}
    require(len(sources) == 1, "one norm is in training and the other in eval")
    require(_backward_reaches(last.node, added), "the new features skip the layer before")
    refuse_for(effects.obstacle(last.node, layer.node, effects.reading(*last.features.tensors)))
    # Until they are concatenated, the new features may still be changed in place.
    first_cat = min(layer.features.cats - last.features.cats)
    refuse_for(effects.obstacle(first_cat, layer.node, effects.reading(*layer.features.tensors)))


def _backward_reaches(norm: Node, features: tuple[Node, ...]) -> bool:
    """A layer's backward goes on through the layer before, and frees what that one has saved. So
    stock's backward must reach that layer too, by way of the new features."""
    pending, seen = list(features), set(features)
    while pending:
        node = pending.pop()
        if node is norm:
            return True
        if node > norm and nodes.needs_gradient(node):
            pending += (operand for operand in node.all_input_nodes if operand not in seen)
            seen.update(node.all_input_nodes)
    return not nodes.needs_gradient(norm)


def _rewrite(chain: Chain, outputs: dict[Node, Node]) -> None:
    """`outputs` has the result of each layer so far, which may be a feature of another block."""
    capacity, block = example(chain.layers[-1].node).shape[1], None
    for at, (node, _) in enumerate(chain.layers):
        op, readers = nodes.op_of(node, ops.Normalize), list(node.users)
        feature, *others = added = tuple(outputs.get(each, each) for each in chain.added(at))
        if others:
            with torch.enable_grad():
                value = channels_last_cat([example(each) for each in added])
            feature = nodes.insert(node, ops.Cat(added), value)
        layer = ops.DenseLayer(
            feature,
            op.norms,
            activation=op.activation,
            block=block,
            capacity=capacity,
            prepends=chain.prepends,
        )
        outputs[node], block = nodes.split(nodes.rewrite(node, layer), [example(node), ()])
        for reader in readers:
            nodes.redirect(reader, node, outputs[node])
    assert block is not None
    nodes.erase([block])
    for cat in sorted(set[Node]().union(*(x.features.cats for x in chain.layers)), reverse=True):
        if nodes.is_live(cat) and not cat.users:
            nodes.erase([cat])
