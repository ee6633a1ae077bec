"""Which of a unit's outputs each reader gets, so that no pass casts or adds between them."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ...._ops import IDENTITY
from ...._ops.conv import rules
from ...._ops.conv_norm import POINTWISE, is_pointwise
from ...dynamo import example, stands_for_plain_tensor
from ...match import calls, effects, spellings
from .. import spans
from ..casts import grouped_cast
from .finding import Convolution, Found, names_of, readers_of, value_of


class Shares(NamedTuple):
    """Who gets which of a unit's outputs. Everyone not named gets the first that there is."""

    narrow: bool = True
    second: tuple[Node, ...] = ()
    spread: int = 1
    follower: Convolution | None = None
    carries: bool = False


def reads_as(dtype: torch.dtype, reader: Node, names: list[Node]) -> Convolution | None:
    convolution = Convolution.of(reader)
    if convolution is None or convolution.dtype != dtype:
        return None
    is_input = [each in names for each in convolution[1:4]] == [True, False, False]
    return convolution if is_input else None


def share_out(node: Node, found: dict[Node, Found], absorbed: dict[Node, Found]) -> Shares:
    """The units are given by their calls, and by their convolutions."""
    unit = found[node]
    result, dtype, names = value_of(node), unit.convolutions[0].dtype, names_of(node)
    everyone = readers_of(node)
    is_private = unit.is_private and all(len(name.users) for name in names)
    if not is_private or any(map(spellings.channel_split, everyone)):
        return Shares(result.dtype == dtype)
    convolutions = [each for reader in everyone if (each := reads_as(dtype, reader, names))]
    partners = convolutions if unit.enlarges == 1 else []  # a lateral's backward is no product
    follower = next((each for each in partners if _can_follow(node, each, absorbed)), None)
    narrow = {each.node for each in convolutions}
    if result.dtype != dtype and (wide := tuple(x for x in everyone if x not in narrow)):
        carries = (
            bool(narrow)
            and dtype == torch.bfloat16
            and unit.enlarges == 1
            and _is_next_residual(node, wide, found)
        )
        return Shares(bool(narrow), wide, 1, follower, carries)
    if not result.requires_grad:
        return Shares()
    for each in partners:
        (down, across), later = each.window.stride, absorbed.get(each.node)
        if later and later.is_one_product and down == across > 1 and _is_near(node, each.node):
            return Shares(True, (each.node,), down, follower)
    if result.dtype != dtype:
        return Shares(follower=follower)
    others = [
        x for x in everyone if effects.yields_tensors(x) and x is not (follower and follower.node)
    ]
    return Shares(True, tuple(others[1:]), 1, follower)


def _is_next_residual(node: Node, readers: tuple[Node, ...], found: dict[Node, Found]) -> bool:
    """True if there is one reader, a frozen unit, which adds the result as it is."""
    later = found.get(readers[0])
    return (
        later is not None
        and later.is_frozen
        and len(readers) == len(later.convolutions) == later.enlarges == 1
        and later.call.residual in names_of(node)
        and _is_near(node, readers[0])
    )


def _is_near(node: Node, reader: Node, tensors: tuple[Node, ...] = ()) -> bool:
    return spans.is_quiet(node, reader, tensors)


def _can_follow(node: Node, convolution: Convolution, absorbed: dict[Node, Found]) -> bool:
    window, weight, later = convolution.window, convolution.weight, absorbed.get(convolution.node)
    activation = calls.read(node).activation
    return (
        value_of(node).requires_grad
        and example(convolution.node).requires_grad
        and window[:4] == POINTWISE[:4]
        and is_pointwise(window)
        and (activation == IDENTITY or activation.row.passes is not None)
        and (later is None or later.is_frozen)
        and rules.product_pays(value_of(node).device, window.filters)
        and (weight < node or grouped_cast(weight) is not None)
        and stands_for_plain_tensor(example(weight))
        and _is_near(node, convolution.node, (weight,))
    )
