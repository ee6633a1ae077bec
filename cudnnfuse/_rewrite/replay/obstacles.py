"""Finds why a whole region cannot be replayed. `cuts.py` finds where it must only be cut."""

from torch.fx import Graph, Node

from ..._autograd import has_other_ranks
from ..._runtime.cuda.driver import is_nvidia
from .. import dynamo
from ..ir import effects, nodes, ops
from . import allocator, cuts, operators, segments, tally


def obstacle(graph: Graph) -> str:
    """Why a matched graph is never replayed. Empty if it may be."""
    on_host = cuts.host_numbers(graph)
    on_device = [node for node in graph.nodes if node not in on_host]
    if reason := next(filter(None, map(_obstacle_in, on_device)), None):
        return reason
    if len(cuts.ends_at_results(graph)) >= segments.MAX_SEGMENTS:
        return "too many of its results feed its other results"
    devices = {
        tensor.device for node in on_device for tensor in nodes.tensors_in(dynamo.example(node))
    }
    if sum(map(is_nvidia, devices)) != 1:
        return f"its tensors are on {' and '.join(sorted(map(str, devices)))}, not one NVIDIA GPU"
    if any(nodes.match(node, ops.FusedNorm) for node in cuts.eager_nodes(graph)):
        return "a norm updates statistics that a CUDA graph would get a copy of"
    return "" if allocator.is_native() else tally.OTHER_ALLOCATOR


def _obstacle_in(node: Node) -> str | None:
    if not all(map(dynamo.stands_for_plain_tensor, nodes.tensors_in(dynamo.example(node)))):
        return "it holds a tensor subclass, or a size that depends on the data"
    if not node.op.startswith("call_") or dynamo.is_usage_log(node) or dynamo.switches_mode(node):
        return None
    if effects.of(node).is_collective:
        return "a synchronised norm makes a collective"
    name = nodes.name(node)
    if dynamo.is_checkpoint(node):
        return "it holds a checkpoint"
    if operators.name_of(node) in operators.READ_STORAGE:
        return f"`{name}` depends on the storage behind a tensor"
    # Replay changes when gradients reach DDP, so ranks could order their collectives differently.
    is_unknown = dynamo.is_foreign_operator(node) or effects.has_hidden_effects(node)
    if has_other_ranks() and is_unknown and not operators.is_capturable(node):
        return f"`{name}` may make a collective"
    return None
