"""Answers questions from the nodes' declared effects. In doubt, each answer is the safe one."""

from collections.abc import Iterable

from torch.fx import Node

from ..dynamo import example, stands_for_plain_tensor, usual
from . import ops
from .nodes import SHARED, Effects, Memory, Shared, facts, match, memory, name, needs_gradient


def obstacle(start: Node, end: Node, moved: Effects) -> str | None:
    """Why work with these effects may not move from one node to the other. None if it may.

    Only the nodes in between count, so the answer holds for either direction.
    """
    node = start
    while (node := node.next) is not end:
        other = facts(node).effects
        if other.is_barrier or _conflict(moved, other):
            if match(node, ops.SegmentEnd):
                return f"a CUDA graph ends before `{name(end)}`"
            return (
                f"`{name(node)}` comes before `{name(end)}`, and may change a mode or an operand, "
                "or read a buffer"
            )
        # Another rank may run the program as written. The collectives of backward include DDP's,
        # which the gradient of any parameter can set off.
        if (moved.is_collective or other.is_collective) and (
            moved.computes_tensors and other.computes_tensors
        ):
            return (
                f"`{name(node)}` comes before `{name(end)}`, and the ranks' collectives must keep "
                "their order"
            )
    return None


def _conflict(moved: Effects, other: Effects) -> bool:
    if other.writes and overlap(other.writes, moved.reads):
        return True
    return moved.updates_statistics and (
        Shared.BUFFERS in other.reads or overlap(moved.writes, other.reads)
    )


def of(node: Node) -> Effects:
    return facts(node).effects


def reading(*tensors: Node) -> Effects:
    """The effects of reading the tensors. With none, those of keeping a private value."""
    return Effects(memory(tensors))


def overlap(these: Memory, those: Memory) -> bool:
    return bool(these and those) and (None in these or None in those or not these.isdisjoint(those))


def storages(nodes: Iterable[Node]) -> Memory:
    """The memory of the nodes in the call that was traced."""
    return memory(nodes) - SHARED


def may_alias(first: Iterable[Node], second: Iterable[Node]) -> bool:
    return overlap(storages(first), storages(second))


def may_overlap(first: Node, second: Node) -> bool:
    """`may_alias`, but false for inputs that lie side by side, as in a model's flat storage."""
    if not may_alias([first], [second]):
        return False
    own, other = _byte_range(first), _byte_range(second)
    return not (own and other) or (own.start < other.stop and other.start < own.stop)


def _byte_range(node: Node) -> range:
    """Where a dense input of the graph lies in its storage. It is empty for any other node."""
    value = example(node)
    if not (node.op == "placeholder" and stands_for_plain_tensor(value) and value.is_contiguous()):
        return range(0)
    start, count = (usual(n) * value.itemsize for n in (value.storage_offset(), value.numel()))
    return range(start, start + count)


def has_hidden_effects(node: Node) -> bool:
    """True if the node may change a mode, or a tensor that it is not given, such as a weight."""
    return of(node).is_barrier or Shared.ARGUMENTS in of(node).writes


def only_reads(reader: Node, tensor: Node) -> bool:
    """True if the reader neither changes the tensor nor hands on a way to reach it."""
    effects, aliases = of(reader), facts(tensor).aliases
    return not (overlap(effects.writes, aliases) or overlap(effects.exposes, aliases))


def is_only_read(tensor: Node) -> bool:
    """True if nobody can change, hook or keep the tensor, so its gradient may arrive in parts."""
    return all(only_reads(reader, tensor) for reader in tensor.users)


def may_change_after(node: Node, tensor: Node) -> bool:
    """A tensor that comes into the graph or leaves it counts, as the caller may change it."""
    found, pending = {tensor}, [tensor]
    while pending:
        alias = pending.pop()
        later = (user for user in alias.users if user > node)
        if alias.op == "placeholder" or not all(only_reads(user, tensor) for user in later):
            return True
        for other in (*alias.all_input_nodes, *alias.users):
            if other not in found and may_alias([other], [tensor]):
                found.add(other)
                pending.append(other)
    return False


def overwritten(node: Node) -> Node | None:
    """The operand that a pointwise operation overwrites and returns."""
    op = match(node, ops.Pointwise)
    return op.args[0] if op and op.in_place and isinstance(op.args[0], Node) else None


def is_private(tensor: Node) -> bool:
    """True if the graph made the tensor for its one user, so that no one else sees it change."""
    while len(tensor.users) == 1 and tensor.op.startswith("call_"):
        if result := match(tensor, ops.Result):
            return not may_alias([tensor], set(result.source.users) - {tensor})
        if (original := overwritten(tensor)) is None:
            return not (of(tensor).exposes or of(tensor).is_barrier)
        tensor = original
    return False


def has_visible_write(node: Node) -> bool:
    """True if a pointwise operation overwrites a tensor that others can see."""
    target = overwritten(node)
    return target is not None and not is_private(target)


def updates(op: ops.NormOp, tensors: Iterable[Node]) -> bool:
    """True if the op's running statistics overlap one of the tensors, as they were traced."""
    statistics = _moving_statistics(op)
    return any(may_overlap(tensor, each) for tensor in tensors for each in statistics)


def may_update(op: ops.NormOp, vector: Node) -> bool:
    """The same for any later call, in which an argument may be a view of the statistics."""
    could_be_a_buffer = Shared.BUFFERS in facts(vector).aliases and not needs_gradient(vector)
    return updates(op, [vector]) or (could_be_a_buffer and bool(_moving_statistics(op)))


def _moving_statistics(op: ops.NormOp) -> list[Node]:
    return [each for norm in op.norms if norm.source == "batch" for each in norm.statistics]
