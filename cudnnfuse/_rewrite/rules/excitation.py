"""Finds squeeze-and-excitation: a norm that only a mean over each feature map reads, and perhaps
the product with a scale for each map."""

from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from ..._api import squeeze_excite
from ..._ops import IDENTITY
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from ..ir.nodes import name, needs_gradient
from . import scales
from .activations import activation_after
from .driver import refuse_for, require
from .pools import mean_layout, spatial_mean

_MAY_CHANGE = "backward would need a tensor that may yet be changed"


class Product(NamedTuple):
    nodes: list[Node]  # the expansion of the scale, if there is one, and the multiplication
    scale: Node


def fuse_squeeze(node: Node, op: ops.Normalize) -> None:
    if not (op.is_batch_norm_and_activation and nodes.is_image(op.input)):
        return
    readers = scales.value_readers(node)
    means = [mean for each in readers if (mean := spatial_mean(each, node))]
    if not means:
        return
    mean, product = means[0], next(filter(None, (_product(each, node) for each in readers)), None)
    inner = [*mean, *(product.nodes if product else ())]
    require(set(inner).issuperset(readers), "more than one mean and one product read the result")
    layout = mean_layout(mean[-1], op.input)
    require(layout, "the mean has another dtype or rank")
    assert layout is not None
    refuse_for(effects.obstacle(node, mean[-1], effects.reading()))
    # Each pass computes the feature maps anew from these.
    norm = op.norms[0]
    held = [op.input, *filter(None, (norm.weight, norm.bias))]
    held += norm.statistics if norm.source == "running" else []
    if product:
        _check_product(node, op, product, held)
    scales.release_metadata([node], op.input)
    nodes.rewrite(node, ops.Squeeze(op.input, op.norms, activation=op.activation, layout=layout))
    means_result, state = nodes.split(node, [mean[-1], ()])
    nodes.facts(state).aliases = nodes.memory(held)
    nodes.erase(mean[:-1])
    if product:
        scale = means_result if product.scale is mean[-1] else product.scale
        nodes.rewrite(product.nodes[-1], ops.Excite(state, scale, norm.site), product.nodes)
    else:
        nodes.erase([state])


def _product(node: Node, maps: Node) -> Product | None:
    factor = scales.factor_of(node, maps)
    if not factor or factor.divides or effects.overwritten(node):
        return None
    scale, inner = factor.value, [node]
    if not isinstance(scale, Node):
        return None
    if len(scale.users) == 1 and (expansion := nodes.match(scale, ops.Expand)):
        scale, inner = expansion.input, [scale, node]
    own, value = example(scale), example(maps)
    fits = (
        stands_for_plain_tensor(own)
        and (own.dtype, own.device) == (value.dtype, value.device)
        and nodes.has_shape(scale, (*value.shape[:2], *[1] * (value.dim() - 2)))
        and _is_image_like(node, maps)
    )
    return Product(inner, scale) if fits else None


def _is_image_like(node: Node, maps: Node) -> bool:
    return nodes.are_alike(node, maps) and nodes.is_image(node)


def _check_product(node: Node, op: ops.Normalize, product: Product, held: list[Node]) -> None:
    first, last = product.nodes[0], product.nodes[-1]
    refuse_for(effects.obstacle(node, last, effects.reading(*held)))
    if first is not last:
        refuse_for(effects.obstacle(first, last, effects.reading(product.scale)))
    require(not effects.updates(op, [product.scale]), "the scale shares memory with the statistics")
    # If the norm needs no gradient, stock's backward saves neither its input nor the scale.
    if needs_gradient(last) and not needs_gradient(node):
        may_change = any(effects.may_change_after(last, x) for x in (op.input, product.scale))
        require(not may_change, _MAY_CHANGE)


def squeeze_of(op: ops.Excite) -> ops.Squeeze:
    return nodes.op_of(nodes.op_of(op.squeezed, ops.Result).source, ops.Squeeze)


def _check_growth(node: Node, op: ops.Excite, taken: list[Node]) -> None:
    """Refuse unless the excitation may run in the place of the last of the nodes."""
    last = taken[-1]
    keeps_layout = all(_is_image_like(each, node) for each in taken)
    require(keeps_layout, f"`{name(last)}` changes the shape, the dtype or the memory format")
    refuse_for(effects.obstacle(node, last, effects.of(node)))
    squeeze = squeeze_of(op)
    require(
        not effects.updates(squeeze, last.all_input_nodes),
        f"`{name(last)}` reads the statistics that the norm updates",
    )
    if needs_gradient(last) and not needs_gradient(node):
        may_change = any(effects.may_change_after(last, x) for x in (squeeze.input, op.scale))
        require(not may_change, _MAY_CHANGE)


def fuse_sample_scale(node: Node, op: ops.Excite) -> Node | None:
    """The scale for each feature map takes over a drop-path's."""
    if op.residual or op.activation != IDENTITY or not (found := scales.drop_path_after(node)):
        return None
    _check_growth(node, op, found.nodes)
    last, factor = found.nodes[-1], scales.take_scale(node, found, squeeze_of(op).input)
    scale = nodes.compute(last, squeeze_excite.scaled_excitation, op.scale, factor)
    return nodes.rewrite(last, replace(op, scale=scale), [node, *found.nodes])


def fuse_residual(node: Node, op: ops.Excite) -> Node | None:
    if op.residual or op.activation != IDENTITY or not (found := nodes.sole_reader(node, ops.Add)):
        return None
    reader, residual = found[0], found[1].other(node)
    require(
        residual is not node and _is_image_like(residual, node),
        "the add needs another tensor of the same shape and dtype",
    )
    is_visible = effects.has_visible_write(reader)
    require(not is_visible, "the add writes into a tensor that others can see")
    _check_growth(node, op, [reader])
    return nodes.rewrite(reader, replace(op, residual=residual), [node])


def fuse_activation(node: Node, op: ops.Excite) -> Node | None:
    if op.activation != IDENTITY or not (found := activation_after(node)):
        return None
    _check_growth(node, op, found.nodes)
    if op.residual and needs_gradient(found.last):  # Stock's backward does not save the residual.
        require(not effects.may_change_after(found.last, op.residual), _MAY_CHANGE)
    return nodes.rewrite(found.last, replace(op, activation=found.activation), [node, *found.nodes])
