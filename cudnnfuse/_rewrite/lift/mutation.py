"""Works out what each of the program's calls reads, writes and aliases."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from .. import dynamo
from ..dynamo import example
from ..ir import nodes, ops
from ..ir.effects import overlap, storages
from ..ir.nodes import SHARED, Effects, Memory, Shared, memory
from . import spellings

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_KNOWN_PACKAGES = ("torch", "_operator", "builtins", "math")
_UPDATE_STATE = (  # These may write to operands that they do not return.
    *(*spellings.BATCH_NORMS, torch.native_batch_norm, F.instance_norm, torch.instance_norm),
    *(F.embedding, F.embedding_bag, torch.fused_moving_avg_obs_fake_quant),
)
_COPY_IF_NEEDED = (
    *(torch.reshape, torch.flatten, torch.ravel, torch.as_tensor, torch.asarray),
    *("reshape", "reshape_as", "flatten", "ravel", "contiguous", *spellings.CASTS),
)


def declare_effects(graph: Graph) -> None:
    for node in graph.nodes:
        aliases = _aliases(node)
        nodes.declare(node, ops.Unknown(), _effects(node, aliases), aliases)


def may_return_operand(node: Node) -> bool:
    """True if the node can hand back its first operand's memory, whatever the trace saw.

    A trace can show a copy where a call makes none: for an idle dropout, or for other strides.
    """
    if node.target in spellings.DROPOUTS:
        rate, is_training = spellings.dropout_settings(node)
        return not (is_training is True and type(rate) is float and rate > 0)
    operands = node.all_input_nodes if node.target in _COPY_IF_NEEDED else []
    return bool(operands) and getattr(example(node), "dtype", 0) == getattr(
        example(operands[0]), "dtype", 1
    )


def _traced_storages(node: Node) -> Memory:
    return frozenset(map(dynamo.storage_id, nodes.tensors_in(example(node))))


def _aliases(node: Node) -> Memory:
    own, operands = _traced_storages(node), node.all_input_nodes
    if node.op == "placeholder" and own:
        if not dynamo.is_call_input(node):
            return own | {Shared.INPUTS}
        is_vector = sum(str(size) != "1" for size in example(node).shape) <= 1
        return own | (SHARED if is_vector else SHARED - {Shared.BUFFERS})
    if may_return_operand(node):
        return own | memory(operands[:1])
    # A view also has the aliases that the trace of its operand did not show.
    viewed = [each for each in operands if overlap(own, nodes.facts(each).aliases)]
    return own.union(*(memory([each]) - _traced_storages(each) for each in viewed))


def _effects(node: Node, aliases: Memory) -> Effects:
    reads = memory(node.all_input_nodes)
    if node.op == "output":
        return Effects(reads, exposes=reads)
    if not node.op.startswith("call_") or dynamo.is_usage_log(node):
        return Effects()
    computes_tensors = nodes.yields_tensors(node)
    if _is_opaque(node):
        # A checkpoint's block may change its operands, but restores the modes that it switches.
        is_barrier = not dynamo.is_checkpoint(node)
        return Effects(reads, reads, reads, is_barrier, computes_tensors=computes_tensors)
    # A switch of grad mode, autocast or stream yields no value, and nor does an assignment.
    has_value = isinstance(example(node), (Tensor, tuple, list, *_NUMBERS))
    is_barrier = not has_value and node.target is not operator.setitem
    writes = memory(_overwritten(node)) | storages(_updated_state(node))
    exposes = aliases if None in aliases or None in reads else aliases & reads
    exposes = reads if is_barrier else exposes
    return Effects(reads, writes, exposes, is_barrier, computes_tensors=computes_tensors)


def _is_opaque(node: Node) -> bool:
    """True for a call that may do anything."""
    if node.op == "call_method" or node.target in spellings.API_NORMS:
        return False
    package = getattr(node.target, "__module__", None) or ""
    return (
        package.partition(".")[0] not in _KNOWN_PACKAGES
        or package.startswith("torch.autograd")
        or dynamo.may_hide_writes(node.target)
    )


def _overwritten(node: Node) -> list[Node]:
    if may_return_operand(node) and not spellings.drops_in_place(node):
        return []
    operands = node.all_input_nodes
    if nodes.name(node).startswith("_foreach_"):
        return operands
    outputs: list[Node] = []
    torch.fx.map_arg(node.kwargs.get("out"), outputs.append)
    first = operands[:1] if spellings.asks_for_in_place(node) else []
    return [*first, *outputs, *(each for each in operands if example(each) is example(node))]


def _updated_state(node: Node) -> list[Node]:
    if node.target in spellings.API_NORMS:
        input, residual, norms, *_ = spellings.API_NORMS[node.target](node.args)
        data: tuple[object, ...] = input, residual, *norms[0].shifts
    elif node.target in _UPDATE_STATE:
        data = (spellings.arguments(node, "input").get("input"),)
    else:
        return []
    return [each for each in node.all_input_nodes if each not in data]
