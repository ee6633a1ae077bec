"""Makes a fused call cheap to run from Python: straight to its plans, past the dispatcher."""

from typing import Any

from torch.fx import Graph, Node

from ..._api import registered, routing
from ..._api.joins import normalize as normalize_with_steps
from ..._ops import IDENTITY, RELU, Norm
from ..._torch_private import group_named
from ..match import calls, devices, effects
from ..match.calls import Call
from . import joins


def lower_calls(graph: Graph) -> None:
    lowered = {node: _lower(node) for node in list(filter(calls.is_call, graph.nodes))}
    if devices.have_kernels(graph):
        joins.join(graph, lowered)


def _lower(node: Node) -> Call:
    call = calls.read(node)
    twin = node.target is registered.FUSED_NORM_TWICE
    undisturbed = _is_undisturbed(call, node, twin)
    norms = tuple(_with_group_looked_up(norm, node) for norm in call.norms)
    arguments: Any = call.input, call.residual, norms, call.activation, call.pool, twin, undisturbed
    if call.has_steps:
        node.target, node.args = normalize_with_steps, (*arguments, call.steps)
    else:
        node.target, node.args = routing.normalize, arguments
    return call


def _is_undisturbed(call: Call, node: Node, twin: bool) -> bool:
    """True if backward needs a residual or output that torch's does not, which cannot change."""
    if call.residual is None or call.activation in (IDENTITY, RELU):
        return False
    needed = call.problem().keeps_more_than_torch
    if needed == "output":
        return twin or not effects.may_change_after(node, node)
    return needed == "residual" and not effects.may_change_after(node, call.residual)


def _with_group_looked_up(norm: Norm, node: Node) -> Norm:
    """Generated code cannot spell a process group, only its name."""
    if norm.group is None:
        return norm
    with node.graph.inserting_before(node):
        group: Any = node.graph.call_function(group_named, (norm.group.group_name,))
    return norm._replace(group=group)
