"""Rules for the pools that no norm has taken in, and for reductions over whole feature maps."""

import math
import operator
from typing import NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._api import global_max, squeeze_excite, streaming
from ..._kernels.layout import is_dense_channels_last
from ..._kernels.stream import Ties
from ..._ops import Window
from ..._ops.common.epilogue import MAX_WINDOW_PIXELS
from ..._ops.pool import MAX_AVERAGED_PIXELS, Pooling
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from .driver import refuse_for, require
from .streaming import beats_torch


def fuse_max_pool(node: Node, op: ops.MaxPool) -> None:
    if nodes.has_fixed_channels(op.input):
        require(set(op.window.dilation) == {1}, "the pool is dilated")
        _check_pool(node, op.input, op.window.size, MAX_WINDOW_PIXELS)
        pooling = Pooling(op.window.size, op.window.stride, op.window.padding, op.ceil_mode)
        nodes.rewrite(node, ops.Call(streaming.max_pool, (op.input, pooling)))


def fuse_average_pool(node: Node, op: ops.AveragePool) -> None:
    if nodes.is_image(op.input):
        _check_pool(node, op.input, op.window.size, MAX_AVERAGED_PIXELS)
        nodes.rewrite(node, ops.Call(streaming.average_pool, (op.input, op.window)))


def _check_pool(node: Node, input: Node, size: tuple[int, ...], max_pixels: int) -> None:
    require(math.prod(size) <= max_pixels, f"the window has more than {max_pixels} pixels")
    require(example(node).dtype == example(input).dtype, "the pool changes the dtype")
    require(is_dense_channels_last(example(node)), "the pool's result is not channels-last")


def _covers(window: Window | Pooling, images: Node) -> bool:
    """True if one window holds a whole feature map and nothing else."""
    are_equal = map(operator.eq, window.size, example(images).shape[2:])
    return all(map(statically_known_true, are_equal)) and not any(window.padding)


def fuse_global_average_pool(node: Node, op: ops.Unary) -> None:
    """Torch still computes it, but in a form whose gradient is channels-last."""
    mean = spatial_mean(node, op.input)
    if mean and nodes.needs_gradient(op.input) and (layout := mean_layout(mean[-1], op.input)):
        if mean[1:]:
            refuse_for(effects.obstacle(node, mean[-1], effects.reading(op.input)))
        nodes.rewrite(
            mean[-1], ops.Call(squeeze_excite.global_average_pool, (op.input, layout)), mean
        )


def spatial_mean(node: Node, images: Node) -> list[Node]:
    """The nodes, from this reader of the images on, that take the mean over each feature map."""
    op = nodes.facts(node).op
    if not (isinstance(op, (ops.Mean, ops.AveragePool, ops.Reshape)) and nodes.is_image(images)):
        return []
    batch, channels, *sides = example(images).shape
    if isinstance(op, ops.AveragePool):
        return [node] if _covers(op.window, images) else []
    if isinstance(op, ops.Mean):
        if op.axes == (spatial := set(range(2, 2 + len(sides)))):
            return [node]
        is_halfway = bool(op.axes) and op.axes < spatial
    else:
        is_halfway = nodes.has_shape(node, (batch, channels, math.prod(sides)))
    if not (is_halfway and (second := nodes.sole_reader(node, ops.Mean))):
        return []
    rest = {at for at, size in enumerate(example(node).shape) if at > 1 and str(size) != "1"}
    return [node, second[0]] if rest and second[1].axes == rest else []


def mean_layout(mean: Node, images: Node) -> squeeze_excite.MeanLayout | None:
    value = example(mean)
    if value.dtype != example(images).dtype or value.dim() not in (2, example(images).dim()):
        return None
    if value.dim() == 2:
        return "flat"
    return "contiguous" if str(value.stride(-1)) == "1" else "channels_last"


class _Maximum(NamedTuple):
    nodes: list[Node]  # those that compute it, and any index that nobody reads
    result: Node
    ties: Ties


def _spatial_max(node: Node, images: Node) -> _Maximum | None:
    """The maximum over each feature map, if this reader of the images starts one."""
    op, steps, source = nodes.facts(node).op, [], images
    batch, channels, *sides = example(images).shape
    if isinstance(op, ops.MaxPool):
        is_global = set(op.window.dilation) == {1} and _covers(op.window, images)
        return _Maximum([node], node, "last_nan") if is_global else None
    if isinstance(op, ops.Reshape) and nodes.has_shape(node, (batch, channels, math.prod(sides))):
        if not (found := nodes.sole_reader(node, ops.Max)):
            return None
        steps, source, (node, op) = [node], node, found
    if not (isinstance(op, ops.Max) and op.axes == set(range(2, example(source).dim()))):
        return None
    if not isinstance(example(node), tuple):
        return _Maximum([*steps, node], node, op.ties)
    items = {user: nodes.match(user, ops.Item) for user in node.users}
    read = [user for user, item in items.items() if user.users or not item]
    is_values = len(read) == 1 and (item := items[read[0]]) and item.index in (0, -2)
    return _Maximum([*steps, node, *items], read[0], op.ties) if is_values else None


def fuse_global_max(node: Node, op: ops.Unary) -> None:
    """Torch's gradient would be channels-first, and would take a pass to fill it with zeros."""
    if not (isinstance(op, ops.Max | ops.MaxPool | ops.Reshape) and nodes.is_image(op.input)):
        return
    if not ((found := _spatial_max(node, op.input)) and beats_torch(op.input)):
        return
    layout = mean_layout(found.result, op.input)
    require(layout, "the maximum has another dtype or rank")
    if found.result is not node:
        refuse_for(effects.obstacle(node, found.result, effects.reading(op.input)))
    call = ops.Call(global_max.global_max, (op.input, found.ties, layout))
    nodes.rewrite(found.result, call, found.nodes)


def fuse_norm_and_max(node: Node, op: ops.Normalize) -> None:
    if not (op.is_batch_norm_and_activation and len(node.users) == 1 and nodes.is_image(op.input)):
        return
    found = _spatial_max(next(iter(node.users)), node)
    if not (found and found.ties != "all" and beats_torch(op.input)):
        return
    layout = mean_layout(found.result, op.input)
    require(layout, "the maximum has another dtype or rank")
    assert layout is not None
    # The norm stays where it is, so only its private result needs to get this far.
    refuse_for(effects.obstacle(node, found.result, effects.reading()))
    fused = ops.NormMax(
        op.input, op.norms, activation=op.activation, ties=found.ties, layout=layout
    )
    set_example(node, example(found.result))
    nodes.replace_uses(found.result, nodes.rewrite(node, fused))
    nodes.erase(set(found.nodes) - {found.result})
