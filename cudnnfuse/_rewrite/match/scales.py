"""Finds a scale for each sample after a norm: drop-path, also called stochastic depth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..dynamo import example, set_example, stands_for_plain_tensor
from . import spellings

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_MAKERS: dict[Any, Callable[..., Tensor]] = {
    "new_empty": torch.empty,
    "new_zeros": torch.zeros,
    "new_ones": torch.ones,
    "new_full": torch.full,
}


class Product(NamedTuple):
    """A run of nodes, each of which multiplies or divides the one before it."""

    nodes: list[Node]
    mask: Node  # the one factor that is a tensor
    numbers: list[tuple[Callable[..., Any], Any]]  # the others, each with its operator


def product_after(node: Node) -> Product | None:
    """The longest one that has a value for each sample among its factors."""
    nodes: list[Node] = []
    masks: list[Node] = []
    numbers: list[tuple[Callable[..., Any], Any]] = []
    last = node
    while len(users := [user for user in last.users if not _reads_no_values(user)]) == 1:
        if not (step := spellings.factor(users[0], last)):
            break
        if isinstance(example(step[1]), _NUMBERS):
            numbers.append(step)
        elif masks or step[0] is not torch.mul or not _is_mask(example(step[1]), example(node)):
            break
        else:
            masks.append(step[1])
        nodes.append(last := users[0])
    if not masks or any(user > last for each in (node, *nodes[:-1]) for user in each.users):
        return None
    return Product(nodes, masks[0], numbers)


def _reads_no_values(node: Node) -> bool:
    return (
        node.op == "call_method"
        and (node.target in _MAKERS or node.target == "size")
        and sum(isinstance(example(operand), Tensor) for operand in node.all_input_nodes) == 1
    )


def _is_mask(mask: Any, value: Tensor) -> bool:
    return (
        stands_for_plain_tensor(mask)
        and not (mask.requires_grad or mask.is_complex())
        and (mask.dim(), mask.device) == (value.dim(), value.device)
        and statically_known_true(mask.shape[0] == value.shape[0])
        and all(statically_known_true(size == 1) for size in mask.shape[1:])
    )


def release_metadata(node: Node, alike: Node) -> None:
    """Let those who want only the node's dtype, device or sizes do without it."""
    value = example(node)
    for user in list(filter(_reads_no_values, node.users)):
        if user.target == "size":
            user.replace_input_with(node, alike)
            continue
        given = {key: setting for key, setting in user.kwargs.items() if setting is not None}
        user.op, user.target, user.args = "call_function", _MAKERS[user.target], user.args[1:]
        user.kwargs = {"dtype": value.dtype, "device": value.device, **given}


def insert_scale(product: Product) -> Node:
    """The node for all the factors together, which is rounded no more than fp32 requires."""
    scale, last = product.mask, product.nodes[-1]
    if not product.numbers:
        return scale
    wide = torch.promote_types(example(last).dtype, torch.float32)
    value = example(scale).to(wide)
    with last.graph.inserting_before(last):
        set_example(scale := last.graph.call_method("to", (scale, wide)), value)
        for function, number in product.numbers:
            scale = last.graph.call_function(function, (scale, number))
            set_example(scale, torch.empty_like(value))
    return scale
