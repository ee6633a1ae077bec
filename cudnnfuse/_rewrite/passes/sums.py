"""Lets a fused call do the add before its norm, as in a pre-activation ResNet."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ..._api import joins, routing
from ..._kernels.layout import fits_both_formats
from ..dynamo import example, set_example
from ..match import readers, spellings
from ..match.calls import Call


def take_sum(node: Node, call: Call, is_near: Callable[[Node, Node], bool]) -> None:
    """`call` is what the node was before it went to its plans."""
    add, norm = node.args[0], call.norms[0]
    assert isinstance(add, Node)
    is_plain = node.target is routing.normalize and call.residual is None and call.pool is None
    if not (is_plain and readers.can_wait(add) and (addends := spellings.addends(add))):
        return
    if norm.source == "given" or call.is_synchronised or fits_both_formats(example(add).shape):
        return
    if min(add.users) is not node or not is_near(add, node):
        return
    graph, twin = node.graph, node.args[5]
    arguments: Any = *addends, norm, call.activation, twin
    with graph.inserting_before(node):
        both = graph.call_function(joins.normalize_sum, arguments)
        total = graph.call_function(operator.getitem, (both, 0))
    set_example(total, example(add))
    node.target, node.args = operator.getitem, (both, 1)
    add.replace_all_uses_with(total)
    graph.erase_node(add)
