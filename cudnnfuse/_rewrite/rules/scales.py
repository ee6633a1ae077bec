"""Finds a scale for each sample: drop-path, which is also called stochastic depth."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from ..lift.spellings import MAKERS
from .driver import refuse_for, require
from .epilogues import can_grow, check_move, has_layout_of

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Factor(NamedTuple):
    value: ops.Scalar
    divides: bool


class DropPath(NamedTuple):
    """A run of nodes, each of which multiplies or divides the one before it."""

    nodes: list[Node]
    mask: Node  # the one factor that is a tensor
    numbers: list[Factor]


def fuse_sample_scale(node: Node, op: ops.Normalize) -> None:
    if not (op.is_bare and can_grow(op) and (found := drop_path_after(node))):
        return
    last = found.nodes[-1]
    require(not op.is_synchronised, "a scale for each sample is not fused with a SyncBatchNorm")
    check_move(node, op, last)
    require(
        all(nodes.are_alike(x, op.input) and has_layout_of(x, op.input) for x in found.nodes),
        "the scale changes the dtype or the memory format",
    )
    scale = take_scale(node, found, op.input)
    nodes.rewrite(last, replace(op, sample_scale=scale), [node, *found.nodes])


def drop_path_after(node: Node) -> DropPath | None:
    """The longest run of products that has a value for each sample among its factors."""
    run, masks, numbers = [node], list[Node](), list[Factor]()
    while len(readers := value_readers(run[-1])) == 1:
        if not (factor := factor_of(readers[0], run[-1])):
            break
        if isinstance(example(factor.value), _NUMBERS):
            numbers.append(factor)
        elif isinstance(mask := factor.value, Node) and is_mask(mask, node):
            if masks or factor.divides:
                break
            masks.append(mask)
        else:
            break
        run += readers
    if not masks or any(user > run[-1] for each in run[:-1] for user in each.users):
        return None
    return DropPath(run[1:], masks[0], numbers)


def value_readers(node: Node) -> list[Node]:
    return [user for user in node.users if not nodes.match(user, ops.Metadata)]


def factor_of(node: Node, value: Node) -> Factor | None:
    """What the node multiplies or divides the value by, if that is what it does."""
    op = nodes.match(node, ops.Pointwise)
    if op is None or op.name not in ("mul", "div"):
        return None
    left, right = op.args
    if right is value and op.name == "mul" and not op.in_place:
        left, right = right, left
    return Factor(right, op.name == "div") if left is value and right is not value else None


def is_mask(node: Node, data: Node) -> bool:
    mask, value = example(node), example(data)
    return (
        stands_for_plain_tensor(mask)
        and not (mask.requires_grad or mask.is_complex())
        and mask.device == value.device
        and nodes.has_shape(node, (*value.shape[:1], *[1] * (value.dim() - 1)))
    )


def take_scale(start: Node, found: DropPath, alike: Node) -> Node:
    """A node for the product of all the factors. The run's nodes can then be erased."""
    *inner, last = found.nodes
    masking = min(each for each in found.nodes if found.mask in each.all_input_nodes)
    if masking is not last:
        refuse_for(effects.obstacle(masking, last, effects.reading(found.mask)))
    release_metadata([start, *inner], alike)
    if not found.numbers:
        return found.mask
    dtype = torch.promote_types(example(last).dtype, torch.float32)
    return nodes.compute(last, combined_scale, found.mask, dtype, *found.numbers)


def combined_scale(mask: Tensor, dtype: torch.dtype, *numbers: tuple[float, bool]) -> Tensor:
    scale = mask.to(dtype)
    for number, divides in numbers:
        scale = scale / number if divides else scale * number
    return scale


def release_metadata(values: Iterable[Node], alike: Node) -> None:
    """Let the readers that want only the values' dtype, device or sizes do without them."""
    for value in values:
        for user in [user for user in value.users if nodes.match(user, ops.Metadata)]:
            if user.target not in MAKERS:
                nodes.redirect(user, value, alike)
                continue
            given = {key: setting for key, setting in user.kwargs.items() if setting is not None}
            user.op, user.target, user.args = "call_function", MAKERS[user.target], user.args[1:]
            user.kwargs = {"dtype": example(value).dtype, "device": example(value).device, **given}
            nodes.facts(user).op = ops.Unknown()
