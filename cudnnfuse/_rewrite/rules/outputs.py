"""Gives each reader of a fused norm a result of its own, whose gradients backward adds as it reads.

Whoever could hook, change or keep one of these results would see only a part of the gradient. So
every reader must only read.
"""

from collections import defaultdict
from typing import NamedTuple

from torch.fx import Node

from ..._kernels.layout import fits_both_formats
from ..._ops import IDENTITY
from ..._ops.norm.outputs import NormOutputs, Span
from ..._ops.norm.problem import MAX_EXTRA_OUTPUTS, MAX_SPLITS
from ..._planning.problem import VECTOR_BYTES
from ..dynamo import example
from ..ir import effects, nodes, ops
from ..ir.nodes import needs_gradient
from .concatenations import Slot, find_slot
from .convolutions import dtype_read_by_convolutions
from .driver import refuse_for, require
from .epilogues import reason_to_leave_pool
from .excitation import squeeze_of
from .views import Use, Views, views_of


class _Output(NamedTuple):
    span: Span
    uses: list[Use]


class _Plan(NamedTuple):
    outputs: list[_Output]
    slot: Slot | None = None
    pool: Node | None = None  # the first output is then that max-pool's
    is_split: bool = False  # the outputs partition the channels


def split_outputs(node: Node, op: ops.Normalize) -> None:
    """Serves a concatenation, a max-pool beside other readers, and the readers of some channels."""
    if op.pool or op.is_synchronised or not nodes.has_fixed_channels(node):
        return
    if plan := _plan(node, op, views := views_of(node)):
        require(views.are_only_read(), "its result may be returned, hooked or changed in place")
        _apply(node, op, views, plan)


def _plan(node: Node, op: ops.Normalize, views: Views) -> _Plan | None:
    """None if no plan would save a pass."""
    uses, whole = views.uses(), views.spans[node]
    are_whole = all(use.span == whole for use in uses)
    # Backward must not read the output from a concatenation, which the program may overwrite.
    slot = find_slot(node, views.spans)
    slot = slot if slot and op.problem().gradient_from != "output" else None
    unserved = [use for use in uses if not (slot and slot.serves(use.reader, use.view))]
    for use in uses if are_whole and len(uses) > 1 else ():
        if _can_pool_beside(node, op, use.reader):
            pooled = _Output(whole, [use])
            if slot and unserved == [use]:
                return _Plan([pooled, _Output(whole, [])], slot, use.reader)
            others = [other for other in uses if other != use]
            return _Plan([pooled, _Output(whole, others)], None, use.reader)
    has_two_norms = len(op.norms) == 2  # Their backward has no registers left for more gradients.
    if slot and (are_whole or not has_two_norms):
        most = 1 if has_two_norms else MAX_EXTRA_OUTPUTS
        if len(outputs := _grouped(unserved, most)) <= most:
            return _Plan([_Output(whole, []), *outputs], slot)
    if (
        are_whole
        and not has_two_norms
        and len(outputs := _grouped(uses, 1 + MAX_EXTRA_OUTPUTS)) > 2
    ):
        return _Plan(outputs)
    parts = sorted(_grouped(uses, 0), key=lambda output: output.span)
    return _Plan(parts, is_split=True) if _can_split(node, op, parts) else None


def _can_pool_beside(node: Node, op: ops.Normalize, reader: Node) -> bool:
    pool = nodes.match(reader, ops.MaxPool)
    return (
        pool is not None
        and (pool.window.size, pool.window.padding) == (pool.window.stride, (0, 0))
        and not (pool.ceil_mode or op.has_steps)
        and not reason_to_leave_pool(op, pool)
        and example(reader).dtype == example(op.input).dtype
        and not effects.obstacle(node, reader, effects.reading())
    )


def _can_split(node: Node, op: ops.Normalize, parts: list[_Output]) -> bool:
    """Parts that do not end on a multiple of half a vector would slow the whole pass down."""
    value, ends = example(node), [sum(part.span) for part in parts]
    return (
        op.residual is op.post_add is None
        and 1 < len(parts) <= MAX_SPLITS
        and [0, *ends] == [*(part.span[0] for part in parts), value.shape[1]]
        and all(end * value.itemsize % (VECTOR_BYTES // 2) == 0 for end in ends)
    )


def _grouped(uses: list[Use], most: int) -> list[_Output]:
    """An output for each span, and up to `most` in all, so that autograd adds fewer gradients."""
    by_span: dict[Span, list[Use]] = defaultdict(list)
    for use in uses:
        by_span[use.span].append(use)
    outputs = [_Output(*item) for item in by_span.items()]
    for span, shared in list(outputs):
        senders = [use for use in shared if needs_gradient(use.view) and needs_gradient(use.reader)]
        for use in senders[:-1][: max(most - len(outputs), 0)]:
            shared.remove(use)
            outputs.append(_Output(span, [use]))
    return outputs


def _apply(node: Node, op: ops.Normalize, views: Views, plan: _Plan) -> None:
    outputs, slot, pool, is_split = plan
    buffer, offset = (slot.buffer(node, op.input), slot.offset) if slot else (None, None)
    spans = () if pool else tuple(output.span for output in (outputs if is_split else outputs[1:]))
    window = nodes.op_of(pool, ops.MaxPool).window if pool else None
    wanted = NormOutputs(spans, offset, is_split, pool_input=window is not None)
    nodes.update(node, pool=window, outputs=wanted, concat_buffer=buffer)
    dtype, values = example(node).dtype, [example(node).narrow(1, *each.span) for each in outputs]
    results = nodes.split(node, [pool, *values[1:]] if pool else values)
    if slot:
        slot.fill(results[bool(pool)])
    # Convolutions save a concatenation that they read, and never change it.
    is_saved = slot and not pool and dtype_read_by_convolutions(slot.cat) == dtype
    for result, (span, uses) in list(zip(results, outputs, strict=True))[bool(pool) :]:
        for reader, view, _ in uses:
            nodes.redirect(reader, view, result)
            own = nodes.match(reader, ops.Convolution) if is_saved else None
            is_plain = own and own.input is result and not own.is_inlined
            if is_plain and not effects.obstacle(node, reader, effects.reading()):
                nodes.update(reader, saved_slice=(results[0], span[0]))
    views.erase_unread()


def excite_into_concatenation(node: Node, op: ops.Excite) -> None:
    views = views_of(node)
    if slot := find_slot(node, views.spans):
        is_served = all(slot.serves(use.reader, use.view) for use in views.uses())
        require(is_served, "the excitation's result has another reader")
        buffer = slot.buffer(node, squeeze_of(op).input)
        slot.fill(nodes.update(node, concat_buffer=buffer, concat_offset=slot.offset))
        views.erase_unread()


def fuse_add_before(node: Node, op: ops.Normalize) -> None:
    """As in a pre-activation ResNet. The norm also returns the sum, for its other readers."""
    total, add = op.input, nodes.match(op.input, ops.Add)
    if not (add and op.is_norm_and_activation) or fits_both_formats(example(total).shape):
        return
    is_unshifted = not op.norms[0].shifts or len(total.users) == 1
    require(is_unshifted, "the sum has another reader, which must not get the norm's shifts")
    require(nodes.are_alike(*add.args), "the operands differ in shape or dtype")
    require(needs_gradient(total) == needs_gradient(node), "the sum needs no gradient")
    is_unseen = effects.is_only_read(total) and not effects.has_visible_write(total)
    require(is_unseen, "the sum may be returned, hooked or changed in place")
    first = min(total.users)
    refuse_for(effects.obstacle(total, first, effects.reading(*add.args)))
    if first is not node:  # The norm moves up, since it must make the sum before anyone reads that.
        require(all(each < first for each in op.operands()), "the norm's parameters come too late")
        refuse_for(effects.obstacle(first.prev, node, effects.of(node)))
        first.prepend(node)
    readers, has_two_aliases = list(node.users), _can_take_two_gradients(node)
    nodes.update(node, input=add.args[0], addend=add.args[1], has_two_aliases=has_two_aliases)
    _, output = nodes.split(node, [total, example(node)])
    for reader in readers:
        nodes.redirect(reader, node, output)
    if has_two_aliases:
        _hand_out_aliases(output)


def give_two_aliases(node: Node, op: ops.Normalize | ops.Excite) -> None:
    """The first reader gets an alias of its own, which saves autograd's pass over the gradients."""
    is_served = isinstance(op, ops.Normalize) or op.activation != IDENTITY
    if is_served and _can_take_two_gradients(node):
        _hand_out_aliases(nodes.update(node, has_two_aliases=True))


def _can_take_two_gradients(node: Node) -> bool:
    has_one_result = not isinstance(example(node), tuple)
    has_readers = sum(map(nodes.yields_tensors, node.users)) > 1
    return has_one_result and has_readers and needs_gradient(node) and effects.is_only_read(node)


def _hand_out_aliases(node: Node) -> None:
    readers = list(node.users)
    first = min(filter(nodes.yields_tensors, readers))
    aliases = nodes.split(node, [example(node)] * 2)
    for reader in readers:
        nodes.redirect(reader, node, aliases[reader is not first])
