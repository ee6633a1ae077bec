"""Residual adds and biases that write into their slice of a concatenation, as a U-Net's skips do.

Their backward adds the gradient of that slice to those of their other readers.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ... import _ir
from ..._api import streaming
from ..._ops.concat_slice import MAX_GRADIENTS
from ..dynamo import example
from ..ir import effects, nodes, ops
from . import biases
from .concatenations import Slot, find_slot
from .convolutions import channel_bias, is_large
from .driver import require


def add_into_concatenation(node: Node, add: ops.Add) -> None:
    """This rule runs before "add before the norm", which would write the sum to a dense tensor."""
    found = _leads_to_concatenation(node) and biases.residual_add(node, add)
    if not (found and (slot := _slot_of(found.last))):
        return
    # With no bias and no other reader, torch's add has a free backward, and ours costs a pass.
    if found.convolutions or _other_readers(found.last, slot):
        needs = [True] * len(_ir.symbols(found.formula))
        if streaming.OUTPUT in streaming.saved(found.formula, needs):
            _check_unchanged(slot)
        _write_into(slot, found.last, found.formula, found.take_operands(), found.steps)


def _leads_to_concatenation(node: Node) -> bool:
    while step := nodes.sole_reader(node, ops.Pointwise):
        node = step[0]
    return any(nodes.match(reader, ops.Concatenate) for reader in node.users)


def bias_into_concatenation(node: Node, op: ops.Convolution) -> None:
    """With no other reader, the concatenation adds the bias itself."""
    is_served = channel_bias(node) and is_large(node) and not (op.is_inlined or op.proxy)
    if is_served and len(node.users) > 1 and (slot := _slot_of(node)):
        total, tensors = biases.add_bias_after(node)
        _write_into(slot, total, biases.BIASED, tensors, ())


def _slot_of(node: Node) -> Slot | None:
    if not nodes.has_fixed_channels(node):
        return None
    slot = find_slot(node, {node: (0, example(node).shape[1])})
    if slot and _other_readers(node, slot):
        require(
            effects.is_only_read(node), "its result may be returned, hooked or changed in place"
        )
        _check_unchanged(slot)
        # The buffer is allocated early, and whoever saves the slice keeps all of it.
        require(any(map(_saves_its_input, slot.cat.users)), "backward would not keep the buffer")
    return slot


def _other_readers(node: Node, slot: Slot) -> list[Node]:
    """The readers besides the concatenation, except those that only ask for a size."""
    return [
        reader
        for reader in sorted(node.users)
        if not slot.serves(reader, node)
        and not (nodes.match(reader, ops.Metadata) and _is_in_same_segment(node, reader))
    ]


def _is_in_same_segment(node: Node, reader: Node) -> bool:
    """A slice must not become a result of a CUDA graph, since the copy of that would be dense."""
    return not effects.obstacle(node, reader, effects.reading())


def _check_unchanged(slot: Slot) -> None:
    may_change = effects.may_change_after(slot.cat, slot.cat)
    require(not may_change, "the concatenation may be returned or changed in place")


def _saves_its_input(reader: Node) -> bool:
    is_layer = nodes.match(reader, ops.NormOp) or nodes.match(reader, ops.Convolution)
    return bool(is_layer) and nodes.needs_gradient(reader)


def _write_into(
    slot: Slot, node: Node, formula: _ir.Expr, tensors: Sequence[Node], steps: Sequence[Node]
) -> None:
    groups, dtype = _grouped(node, _other_readers(node, slot)), example(node).dtype
    buffer, are_dense = slot.buffer(node, tensors[0]), tuple(is_dense for is_dense, _ in groups)

    def into_slice(tensors: Sequence[Tensor], *args: Any) -> tuple[Tensor, ...]:
        return streaming.into_slice(formula, tensors, *args)  # FX's code cannot hold an Expr.

    args: tuple[Any, ...] = tuple(tensors), dtype, buffer, slot.offset, are_dense
    nodes.rewrite(node, ops.Call(into_slice, args), steps)
    slice, *aliases = nodes.split(node, [example(node)] * (1 + len(groups)))
    slot.fill(slice)
    for alias, (_, readers) in zip(aliases, groups, strict=True):
        for reader in readers:
            nodes.redirect(reader, node, alias)
            own = nodes.match(reader, ops.Convolution)
            is_plain = own and own.input is alias and not own.is_inlined
            if is_plain and _is_in_same_segment(node, reader):
                nodes.update(reader, saved_slice=(slice, 0))
    for reader in set(node.users) - {slice, *aliases}:
        nodes.redirect(reader, node, slice)


def _grouped(node: Node, readers: list[Node]) -> list[tuple[bool, list[Node]]]:
    """The readers of each alias, and whether they need the dense copy."""
    by_kind: dict[bool, list[Node]] = {}
    for reader in readers:
        by_kind.setdefault(not _reads_slices(node, reader), []).append(reader)
    groups = list(by_kind.items())
    for is_dense, shared in list(groups):
        senders = list(filter(nodes.needs_gradient, shared))
        for reader in senders[1:][: MAX_GRADIENTS - 1 - len(groups)]:
            shared.remove(reader)
            groups.append((is_dense, [reader]))
    return groups


def _reads_slices(node: Node, reader: Node) -> bool:
    is_served = isinstance(nodes.facts(reader).op, ops.Normalize | ops.Add)
    return is_served and _is_in_same_segment(node, reader)
