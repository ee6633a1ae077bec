"""Finds why a whole region cannot be replayed. `cuts.py` finds where it must only be cut."""

from torch.fx import Graph, Node

from ..._autograd import has_other_ranks
from ..._runtime.cuda.driver import is_nvidia
from .. import dynamo
from ..ir import effects, nodes, ops
from . import allocator, cuts, operators, segments, tally


def obstacle(graph: Graph) -> str:
    """Why a matched graph is never replayed. Empty if it may be.

    `tally.CHECKPOINT` is the answer only if nothing else is in the way. It rules out the pool of a
    CUDA graph, which would take up the memory that the checkpoint saves, but not launch lists.
    """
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
    if not allocator.is_native():
        return tally.OTHER_ALLOCATOR
    return tally.CHECKPOINT if any(map(dynamo.is_checkpoint, graph.nodes)) else ""


def _obstacle_in(node: Node) -> str | None:
    if not all(map(dynamo.stands_for_plain_tensor, nodes.tensors_in(dynamo.example(node)))):
        return "it holds a tensor subclass, or a size that depends on the data"
    if not node.op.startswith("call_") or dynamo.is_usage_log(node) or dynamo.switches_mode(node):
        return None
    if effects.of(node).is_collective:
        return "a synchronised norm makes a collective"
    name = nodes.name(node)
    if dynamo.is_checkpoint(node):
        reason = _obstacle_in_block(node)
        return reason and f"it holds a checkpoint {reason}"
    if operators.name_of(node) in operators.READ_STORAGE:
        return f"`{name}` depends on the storage behind a tensor"
    # Replay changes when gradients reach DDP, so ranks could order their collectives differently.
    is_unknown = dynamo.is_foreign_operator(node) or effects.has_hidden_effects(node)
    if has_other_ranks() and is_unknown and not operators.is_capturable(node):
        return f"`{name}` may make a collective"
    return None


def _obstacle_in_block(checkpoint: Node) -> str | None:
    """A block cannot be cut, so all of it must be fit to record."""
    body = dynamo.checkpoint_body(checkpoint)
    graph, inputs = body.graph, body.graph.find_nodes(op="placeholder")
    if dynamo.checkpoint_context_fn(body):
        return "with a policy"
    if any(map(dynamo.is_checkpoint, graph.nodes)):
        return "around another"
    if reason := next(filter(None, map(_obstacle_in, graph.nodes)), None):
        return f"in which {reason}"
    results = graph.output_node().all_input_nodes
    if cuts.ends_at_results(graph) or effects.may_alias(results, inputs):
        return "whose results feed each other, or share memory with its inputs"
    state = list(filter(cuts.is_state, checkpoint.all_input_nodes))
    copied = [
        x for x, operand in zip(inputs, checkpoint.args[1:], strict=True) if operand not in state
    ]
    # Torch's checkpoint would allow these to change before backward, and a launch list would not.
    tensors = nodes.tensors_in(list(map(dynamo.example, copied)))
    if any(each.dim() <= 1 and not each.requires_grad for each in tensors):
        return "that is given a vector or a scalar which needs no gradient"
    for node in graph.nodes:
        # A fused norm moves its statistics only in forward. Any other write would be repeated.
        unwritable = copied if nodes.match(node, ops.FusedNorm) else inputs
        if effects.overlap(effects.of(node).writes - nodes.SHARED, effects.storages(unwritable)):
            return "that writes to one of its inputs"
    if node := next(cuts.uncapturable(graph), None):
        return f"around `{nodes.name(node)}`"
    return None
