"""What nodes may do to tensors besides reading them. Where in doubt, the answer is the safe one."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._api import blocks
from ..._ops import Norm
from ..dynamo import (
    example,
    is_call_input,
    is_usage_log,
    may_hide_writes,
    stands_for_plain_tensor,
    storage_id,
    usual,
)
from . import calls, spellings

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_HIDDEN = "cudnnfuse_hidden_aliases"
_INPUT_STORAGES = "cudnnfuse_input_storages"

Storages = set[int | None]
"""The memory behind some tensors. None stands for memory that cannot be identified."""


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)


def note_hidden_aliases(graph: Graph) -> None:
    """A trace can show a copy where the run makes none: of an idle dropout, or of other strides."""
    graph.output_node().meta[_INPUT_STORAGES] = storages(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        operands = node.all_input_nodes
        if spellings.may_return_operand(node):
            node.meta[_HIDDEN] = storages(operands[:1])
        elif viewed := [
            each for each in operands if _HIDDEN in each.meta and may_alias([node], [each])
        ]:
            node.meta[_HIDDEN] = storages(viewed)


def storages(nodes: Iterable[Node]) -> Storages:
    found: Storages = set()
    for node in nodes:
        found.update(map(storage_id, tensors_in(example(node))), node.meta.get(_HIDDEN, ()))
    return found


def overlap(these: Storages, those: Storages) -> bool:
    return bool(these and those) and (None in these or None in those or not these.isdisjoint(those))


def may_alias(first: Iterable[Node], second: Iterable[Node]) -> bool:
    these = storages(first)
    return bool(these) and overlap(these, storages(second))


def sharing_memory(nodes: Sequence[Node]) -> set[Node]:
    """Those of the nodes that alias another of them."""
    owners = Counter(storage for node in nodes for storage in storages([node]))
    return {node for node in nodes if any(owners[storage] > 1 for storage in storages([node]))}


def yields_tensors(node: Node) -> bool:
    return next(tensors_in(example(node)), None) is not None


def is_run_for_its_effect(node: Node) -> bool:
    """An assignment, or a change of grad mode, autocast or stream: such nodes yield no value."""
    value = example(node)
    return node.op.startswith("call_") and not isinstance(value, (Tensor, tuple, list, *_NUMBERS))


def _is_opaque(node: Node) -> bool:
    if node.op == "call_method" or node.target in blocks.PURE:
        return False
    package = getattr(node.target, "__module__", None) or ""
    is_torch_operation = package.partition(".")[0] in ("torch", "_operator", "builtins")
    return (
        not is_torch_operation
        or package.startswith("torch.autograd")
        or may_hide_writes(node.target)
    )


def is_barrier(node: Node) -> bool:
    """True if the node may change a mode, or a tensor that it is not given, such as a weight."""
    if not node.op.startswith("call_") or calls.is_call(node) or is_usage_log(node):
        return False
    writes_argument = any(map(is_call_input, overwritten_inputs(node)))
    return is_run_for_its_effect(node) or _is_opaque(node) or writes_argument


def may_switch_mode(node: Node) -> bool:
    """For a graph that passes have worked on: their own calls switch nothing."""
    is_own = spellings.is_own_function(node)
    is_harmless = is_own or node.target is operator.getitem or is_usage_log(node)
    return is_run_for_its_effect(node) and not is_harmless


def only_reads(node: Node, tensor: Node) -> bool:
    """True if the node neither changes the tensor nor hands on a way to reach it."""
    reachable = _may_write_to(node)
    if not calls.is_call(node):
        # Operations that work in place return their operand, so they are caught with the views.
        reachable = [*reachable, node]
    # The operands are looked at last, because a concatenation may have hundreds.
    return not (may_alias(reachable, [tensor]) and may_alias(node.all_input_nodes, [tensor]))


def _may_write_to(node: Node) -> list[Node]:
    """The operands that the node may change without returning them."""
    if calls.is_call(node):
        return calls.read(node).buffers
    if is_run_for_its_effect(node) or _is_opaque(node):
        return node.all_input_nodes
    return spellings.updated_state(node)


def exposed_storages(node: Node) -> Storages:
    """The memory of all the tensors for which `only_reads` is false."""
    written = storages(_may_write_to(node))
    if calls.is_call(node):
        return written
    returned, read = storages([node]), storages(node.all_input_nodes)
    return written | (returned if None in returned or None in read else returned & read)


def _aliases(tensor: Node) -> set[Node]:
    """The node, its views, what it is a view of, and their views."""
    found, pending = {tensor}, [tensor]
    while pending:
        node = pending.pop()
        for other in (*node.all_input_nodes, *node.users):
            if other not in found and may_alias([other], [tensor]):
                found.add(other)
                pending.append(other)
    return found


def overwritten_inputs(node: Node) -> list[Node]:
    """The graph's inputs that the node may write to, apart from a norm's buffers."""
    written = [each for each in _overwritten(node) if _may_be_an_input(each)]
    return [each for operand in written for each in _aliases(operand) if each.op == "placeholder"]


def _overwritten(node: Node) -> list[Node]:
    if not node.op.startswith("call_") or calls.is_call(node):
        return []
    if spellings.may_return_operand(node) and not spellings.drops_in_place(node):
        return []
    name, value, operands = spellings.name(node), example(node), node.all_input_nodes
    if not (_is_opaque(node) or name.startswith("_foreach_")):
        first = operands[:1] if name.endswith("_") or name == "setitem" else []
        operands = [each for each in operands if example(each) is value or each in first]
    return list(filter(yields_tensors, operands))


def written_operands(node: Node) -> list[Node]:
    """All operands that the node may write to, a norm's buffers included."""
    if calls.is_call(node):
        norms = calls.read(node).norms
        counters: list[Any] = [norm.counter for norm in norms]
        return [*_moving_statistics(norms), *filter(None, counters)]
    return [*_overwritten(node), *spellings.updated_state(node)]


def _may_be_an_input(tensor: Node) -> bool:
    """This spares the search for aliases, which is long after many operations in place."""
    inputs = tensor.graph.output_node().meta.get(_INPUT_STORAGES, {None})
    return overlap(storages([tensor]), inputs)


def could_be_a_buffer(node: Node) -> bool:
    """True for an argument that a later call may replace with a view of a norm's buffer."""
    return is_call_input(node) and sum(str(size) != "1" for size in example(node).shape) <= 1


def updates(norms: Sequence[Norm], tensors: Iterable[Node]) -> bool:
    """True if a norm in training writes to one of the tensors, as they were traced."""
    statistics = _moving_statistics(norms)
    return any(may_overlap(tensor, each) for tensor in tensors for each in statistics)


def may_update(norms: Sequence[Norm], vector: Node) -> bool:
    """The same for any later call, in which an argument may be a view of the statistics."""
    return updates(norms, [vector]) or (
        bool(_moving_statistics(norms))
        and not example(vector).requires_grad
        and any(map(could_be_a_buffer, _aliases(vector)))
    )


def _moving_statistics(norms: Sequence[Norm]) -> list[Any]:
    training = [norm for norm in norms if norm.source == "batch"]
    return [each for norm in training for each in (norm.mean, norm.var) if each is not None]


def may_overlap(first: Node, second: Node) -> bool:
    """`may_alias`, but false for inputs that lie side by side, as in a model's flat storage."""
    if not may_alias([first], [second]):
        return False
    own, other = _bytes_of(first), _bytes_of(second)
    return not (own and other) or (own.start < other.stop and other.start < own.stop)


def _bytes_of(node: Node) -> range:
    """Where a dense input of the graph lies in its storage. Empty for any other node."""
    value = example(node)
    if not (node.op == "placeholder" and stands_for_plain_tensor(value) and value.is_contiguous()):
        return range(0)
    start, count = (usual(n) * value.itemsize for n in (value.storage_offset(), value.numel()))
    return range(start, start + count)


def may_change_after(node: Node, tensor: Node) -> bool:
    """A tensor that comes into the graph or leaves it may be changed by the caller."""
    return any(
        alias.op == "placeholder"
        or any(
            user > node and (user.op == "output" or not only_reads(user, tensor))
            for user in alias.users
        )
        for alias in _aliases(tensor)
    )


def is_private(tensor: Node) -> bool:
    """True if the graph made the tensor for its one user, so that no one else sees it change."""
    while len(tensor.users) == 1 and tensor.op.startswith("call_"):
        if calls.is_call(tensor):  # its result is new, though it may stand for an add in place
            return True
        if (original := spellings.overwritten(tensor)) is None:
            return not (may_alias(tensor.all_input_nodes, [tensor]) or _is_opaque(tensor))
        tensor = original
    return False
