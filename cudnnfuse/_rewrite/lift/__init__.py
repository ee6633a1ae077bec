"""Turns the graph that Dynamo captured into the IR: gives each node its op and its effects."""

from torch import Tensor
from torch.fx import Graph, Node

from ..._torch_private import group_named
from ..dynamo import example, set_example
from ..ir import effects, nodes, ops
from . import sizes, spellings
from .mutation import declare_effects


def lift(graph: Graph) -> None:
    sizes.detach_from_tensors(graph)
    declare_effects(graph)
    for node in graph.nodes:
        nodes.facts(node).op = spellings.read(node)
    _follow_in_place_operations(graph)
    _renew_stale_views(graph)
    for node in [each for each in graph.nodes if each.target in spellings.API_NORMS]:
        _lift_api_call(node)


def _follow_in_place_operations(graph: Graph) -> None:
    """Make `y.relu_(); f(y)` read `f(y.relu_())`, so that each value has its own node."""
    successors: dict[Node, Node] = {}  # the node that has overwritten each value
    for node in graph.nodes:
        for operand in filter(successors.__contains__, node.all_input_nodes):
            latest = successors[operand]
            while latest in successors:
                latest = successors[latest]
            nodes.redirect(node, operand, latest)
            successors[operand] = latest
        target = effects.overwritten(node)
        if target is not None and target.op != "placeholder" and example(target) is example(node):
            successors[target] = node


def _renew_stale_views(graph: Graph) -> None:
    """Autograd refuses to compute on a part of a split once its base has been overwritten.

    The program has read the part before that, but the rules come to its example only now.
    """
    for node in graph.nodes:
        if isinstance(value := example(node), Tensor) and value.requires_grad:
            try:
                _ = value.grad_fn
            except RuntimeError:
                set_example(node, value.detach().requires_grad_())


def _lift_api_call(node: Node) -> None:
    """A traced call of cudnnfuse's own functions is already fused, and the rules may extend it."""
    input, residual, originals, activation, pool = spellings.API_NORMS[node.target](node.args)
    norms = []
    for norm, original in zip(spellings.norms_of(node), originals, strict=True):
        if original.group is not None:  # Generated code can spell only a process group's name.
            name = original.group.group_name
            norm = norm._replace(group=nodes.insert(node, ops.Call(group_named, (name,)), name))
        norms.append(norm)
    nodes.rewrite(node, ops.Normalize(input, tuple(norms), residual, activation, pool=pool))
