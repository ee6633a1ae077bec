"""A convolution that is added to a coarser level of a pyramid: a unit whose norm does nothing."""

import operator

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...._ops import Norm
from ...._ops.conv import rules
from ...._ops.lateral import FACTOR
from ...dynamo import example
from ...match import calls, effects, spellings
from ...match.calls import Call
from ...replay import segments
from .. import spans
from .finding import Found, convolution_before, is_image


def adopt_laterals(graph: Graph) -> dict[Node, Found]:
    """Each becomes a fused call that cannot run, and must be built as a unit."""
    found = {}
    for node in list(graph.nodes):
        addends = spellings.addends(node) if spellings.overwritten(node) is None else None
        for lateral, enlarged in (addends, addends[::-1]) if addends else ():
            if unit := _find(node, lateral, enlarged):
                segments.hand_over_end(enlarged, enlarged.prev)
                found[calls.replace(node, unit.call, [], [enlarged])] = unit
                break
    return found


def _find(add: Node, lateral: Node, enlarged: Node) -> Found | None:
    upsampling = spellings.nearest_upsampling(enlarged) if len(enlarged.users) == 1 else None
    if not (upsampling and (convolution := convolution_before(lateral, add))):
        return None
    (small, factors), total = upsampling, example(add)
    sizes = map(operator.eq, example(lateral).shape, example(enlarged).shape)
    is_taken = (
        rules.has_products(total.device)
        and factors == (FACTOR, FACTOR)
        and all(map(statically_known_true, sizes))
        and is_image(total)
        and total.dtype in (convolution.dtype, torch.float32)
        and example(small).dtype in (convolution.dtype, total.dtype)
        and spans.is_quiet(enlarged, add, [small])
    )
    is_private = all(user.op != "output" and effects.only_reads(user, add) for user in add.users)
    unit = Found(Call(lateral, small, (Norm("given"),)), [convolution], is_private, FACTOR)
    return unit if is_taken else None
