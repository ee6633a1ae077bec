"""What nodes may do to tensors besides reading them. Where in doubt, the answer is the safe one."""

import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._api import blocks
from ..dynamo import example, is_call_input, is_usage_log, may_hide_writes, storage_id
from . import calls, spellings

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_HIDDEN = "cudnnfuse_hidden_aliases"


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)


def note_hidden_aliases(graph: Graph) -> None:
    """A trace can show a copy where the run makes none: of an idle dropout, or of other strides."""
    for node in graph.nodes:
        operands = node.all_input_nodes
        if spellings.may_return_operand(node):
            node.meta[_HIDDEN] = _storages(operands[:1])
        elif viewed := [
            each for each in operands if _HIDDEN in each.meta and may_alias([node], [each])
        ]:
            node.meta[_HIDDEN] = _storages(viewed)


def _storages(nodes: Iterable[Node]) -> set[int | None]:
    found: set[int | None] = set()
    for node in nodes:
        found.update(map(storage_id, tensors_in(example(node))), node.meta.get(_HIDDEN, ()))
    return found


def may_alias(first: Iterable[Node], second: Iterable[Node]) -> bool:
    these, those = _storages(first), _storages(second)
    return bool(these and those and (these & those or None in these | those))


def sharing_memory(nodes: Sequence[Node]) -> set[Node]:
    """Those of the nodes that alias another of them."""
    owners = Counter(storage for node in nodes for storage in _storages([node]))
    return {node for node in nodes if any(owners[storage] > 1 for storage in _storages([node]))}


def yields_tensors(node: Node) -> bool:
    return next(tensors_in(example(node)), None) is not None


def _is_run_for_its_effect(node: Node) -> bool:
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
    return _is_run_for_its_effect(node) or _is_opaque(node) or writes_argument


def may_switch_mode(node: Node) -> bool:
    """For a graph that passes have worked on: their own calls switch nothing."""
    is_own = (getattr(node.target, "__module__", None) or "").startswith("cudnnfuse.")
    is_harmless = is_own or node.target is operator.getitem or is_usage_log(node)
    return _is_run_for_its_effect(node) and not is_harmless


def only_reads(node: Node, tensor: Node) -> bool:
    """True if the node neither changes the tensor nor hands on a way to reach it."""
    if not may_alias(node.all_input_nodes, [tensor]):
        return True
    if calls.is_call(node):
        return not may_alias(calls.read(node).buffers, [tensor])
    # Operations that work in place return their operand, so they are caught with the views.
    return not (_is_run_for_its_effect(node) or _is_opaque(node) or may_alias([node], [tensor]))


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
    if not node.op.startswith("call_") or calls.is_call(node) or spellings.may_return_operand(node):
        return []
    name = spellings.name(node)
    writes_first = name.endswith("_") or name == "setitem"
    written = [
        operand
        for index, operand in enumerate(node.all_input_nodes)
        if yields_tensors(operand)
        and (example(node) is example(operand) or (writes_first and not index) or _is_opaque(node))
    ]
    return [each for operand in written for each in _aliases(operand) if each.op == "placeholder"]


def obstacle_to_delay(node: Node, until: Node) -> Node | None:
    """What keeps a fused call from running in a later node's place.

    No guard says which of the graph's inputs share memory, so any of them may.
    """
    operands, buffers = node.all_input_nodes, calls.read(node).buffers
    between = node.next
    while between is not until:
        if (
            (_is_run_for_its_effect(between) and not is_usage_log(between))
            or overwritten_inputs(between)
            or may_alias(between.all_input_nodes, buffers)
            or (buffers and any(map(_could_be_a_buffer, between.all_input_nodes)))
            or not all(only_reads(between, operand) for operand in operands)
        ):
            return between
        between = between.next
    return None


def stays_until(tensor: Node, node: Node, until: Node) -> bool:
    """True if nothing between the two nodes may change the tensor."""
    between = node.next
    while between is not until:
        if overwritten_inputs(between) or not only_reads(between, tensor):
            return False
        between = between.next
    return True


def obstacle_across_ranks(node: Node, until: Node) -> Node | None:
    """What a fused call may not be moved past, because another rank may run the program as written.

    Collectives must keep their order, and those of backward include DDP's, which any parameter's
    gradient can set off.
    """
    is_synchronised = calls.read(node).is_synchronised
    between = node.next
    while between is not until:
        if (is_synchronised and between.op.startswith("call_") and yields_tensors(between)) or (
            calls.is_call(between) and calls.read(between).is_synchronised
        ):
            return between
        between = between.next
    return None


def _could_be_a_buffer(node: Node) -> bool:
    return is_call_input(node) and sum(str(size) != "1" for size in example(node).shape) <= 1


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
    if len(tensor.users) != 1 or not tensor.op.startswith("call_"):
        return False
    if calls.is_call(tensor):  # its result is new, though it may stand for an add in place
        return True
    if not may_alias(tensor.all_input_nodes, [tensor]):
        return not _is_opaque(tensor)
    original = spellings.overwritten(tensor)
    return original is not None and is_private(original)
