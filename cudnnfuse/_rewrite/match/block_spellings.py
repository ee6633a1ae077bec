"""The ways in which a graph says a mean over each map, a gate or an average pool."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._api.blocks import MeanLayout
from ..._ops.pool import Pooling
from ..dynamo import example
from . import spellings

_PRODUCTS = (operator.mul, torch.mul, torch.multiply, "mul", "multiply")
_BROADCASTS = (torch.broadcast_to, "expand", "expand_as", "broadcast_to")
_MERGES = (torch.flatten, torch.reshape, "flatten", "reshape", "view")
_POOL_ARGUMENTS = ("input", "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad")


def _arguments(node: Node, targets: tuple[Any, ...], *names: str) -> dict[str, Any]:
    """By name. Empty unless the node calls one of the targets with no other arguments."""
    if not (node.op.startswith("call_") and node.target in targets):
        return {}
    given = dict(zip(names, node.args, strict=False)) | spellings.keywords(node)
    return given if len(node.args) <= len(names) and given.keys() <= set(names) else {}


def has_shape(node: Node, shape: tuple[Any, ...]) -> bool:
    own = example(node).shape
    return len(own) == len(shape) and all(map(statically_known_true, map(operator.eq, own, shape)))


def average_pool(node: Node) -> tuple[Node, Pooling] | None:
    given = _arguments(node, (F.avg_pool2d,), *_POOL_ARGUMENTS, "divisor_override")
    if not given or given.get("divisor_override") or len(node.all_input_nodes) > 1:
        return None
    size = given["kernel_size"]
    settings = size, given.get("stride") or size, given.get("padding", 0)
    size, stride, padding = (
        (each, each) if isinstance(each, int) else (each[0], each[-1]) for each in settings
    )
    flags = bool(given.get("ceil_mode")), bool(given.get("count_include_pad", True))
    return given["input"], Pooling(size, stride, padding, *flags)


def mean_of_maps(node: Node, maps: Node) -> list[Node]:
    """The nodes, from this reader of the maps on, that take the mean over each, if any do."""
    batch, channels, *sides = example(maps).shape
    if _averages(node, maps, {2, 3}):
        return [node]
    if _arguments(node, (F.adaptive_avg_pool2d,), "input", "output_size"):
        return [node] * has_shape(node, (batch, channels, 1, 1))
    if pool := average_pool(node):
        covers = all(map(statically_known_true, map(operator.eq, pool[1].size, sides)))
        return [node] * (covers and pool[1].padding == (0, 0))
    if len(node.users) != 1:
        return []
    (second,) = node.users
    if _averages(node, maps, {2}) or _averages(node, maps, {3}):
        rest = {at for at, size in enumerate(example(node).shape) if at > 1 and str(size) != "1"}
        return [node, second] * (len(rest) == 1 and _averages(second, node, rest))
    is_merged = node.target in _MERGES and node.args[:1] == (maps,)
    if is_merged and has_shape(node, (batch, channels, sides[0] * sides[1])):
        return [node, second] * _averages(second, node, {2})
    return []


def layout_of(mean: Node, maps: Node) -> MeanLayout | None:
    value = example(mean)
    if value.dtype != example(maps).dtype or value.dim() == 3:
        return None
    if value.dim() == 2:
        return "flat"
    return "contiguous" if str(value.stride(3)) == "1" else "channels_last"


def _averages(node: Node, operand: Node, axes: set[int]) -> bool:
    given = _arguments(node, (torch.mean, "mean"), "input", "dim", "keepdim")
    dims = given.get("dim")
    dims = dims if isinstance(dims, list | tuple) else [dims]
    return (
        given.get("input") is operand
        and all(type(dim) is int for dim in dims)
        and {dim % example(operand).dim() for dim in dims} == axes
    )


def other_factor(node: Node, maps: Node) -> Node | None:
    """What the node multiplies the maps by, into a new tensor."""
    factors = list(_arguments(node, _PRODUCTS, "input", "other").values())
    if factors.count(maps) != 1:
        return None
    factors.remove(maps)
    return factors[0] if isinstance(factors[0], Node) else None


def broadcast(node: Node) -> Node | None:
    """The tensor that the node repeats."""
    operand = node.args[0] if node.target in _BROADCASTS and node.args else None
    return operand if isinstance(operand, Node) else None
