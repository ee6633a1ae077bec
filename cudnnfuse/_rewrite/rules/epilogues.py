"""Lets a fused norm take in the operation that reads its result, and run in that one's place."""

from dataclasses import replace

from torch.fx import Node

from ..._api import routing
from ..._ir.activations import PRELU
from ..._ops import IDENTITY, RELU, is_channels_last
from ..dynamo import example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from ..ir.nodes import name, needs_gradient, sole_reader
from .activations import activation_after, activation_before
from .driver import refuse_for, require


def can_grow(op: ops.Normalize) -> bool:
    return op.pool is None and op.post_add is None and op.norms[0].source != "given"


def check_move(node: Node, op: ops.Normalize, reader: Node) -> None:
    """Refuse unless the norm may run in the place of a later node."""
    keeps_dtype = example(reader).dtype == example(op.input).dtype  # autocast may widen a result
    require(keeps_dtype, f"`{name(reader)}` changes the dtype")
    require(
        not effects.updates(op, reader.all_input_nodes),
        f"`{name(reader)}` reads the statistics that the norm updates",
    )
    refuse_for(effects.obstacle(node, reader, effects.of(node)))


def has_layout_of(result: Node, input: Node) -> bool:
    """True if the result is dense, in the memory format that a fused norm of the input gives."""
    value = example(result).movedim(1, -1) if is_channels_last(example(input)) else example(result)
    return bool(value.is_contiguous())


def fuse_residual(node: Node, op: ops.Normalize) -> Node | None:
    if not (op.is_affine and can_grow(op) and (found := sole_reader(node, ops.Add))):
        return None
    reader, add = found
    _check_add(node, op, reader, add)
    if both := _with_two_norms(reader, add, add.other(node)):
        return nodes.rewrite(reader, both, add.args)
    return nodes.rewrite(reader, replace(op, residual=add.other(node)), [node])


def _check_add(node: Node, op: ops.Normalize, reader: Node, add: ops.Add) -> None:
    left, right = add.args
    require(
        left is not right and nodes.are_alike(left, right),
        "the add needs another tensor of the same shape and dtype",
    )
    if left is not node:  # A sum takes its left operand's format, and `+=` its memory too.
        require(has_layout_of(reader, op.input), "the add's left operand has another memory format")
        is_visible = effects.has_visible_write(reader)
        require(not is_visible, "the add writes into a tensor that others can see")
    check_move(node, op, reader)


def _with_two_norms(reader: Node, add: ops.Add, other: Node) -> ops.Normalize | None:
    """The op for both operands of the add, if the other one is a norm that may move there too."""
    first, second = (nodes.match(each, ops.Normalize) for each in add.args)
    if not (first and second and len(other.users) == 1):
        return None
    if second.sample_scale is not None:  # Only the first norm can be scaled.
        first, second = second, first
    can_share = (
        first.is_affine
        and second.is_bare
        and (first.is_bare or has_layout_of(reader, first.input))
        and all(can_grow(each) and not each.is_synchronised for each in (first, second))
        and not effects.may_alias(first.norms[0].buffers, second.norms[0].buffers)
        and effects.obstacle(other, reader, effects.of(other)) is None
    )
    norms = first.norms + second.norms
    return replace(first, residual=second.input, norms=norms) if can_share else None


def fuse_activation(node: Node, op: ops.Normalize) -> Node | None:
    if not (op.activation == IDENTITY and can_grow(op) and (found := activation_after(node))):
        return None
    longer = replace(op, activation=found.activation)
    _check_saved_tensors(longer, found.last)
    check_move(node, op, found.last)
    return nodes.rewrite(found.last, longer, [node, *found.nodes])


def fuse_prelu(node: Node, op: ops.Normalize) -> Node | None:
    found = sole_reader(node, ops.PRelu)
    if not (op.activation == IDENTITY and can_grow(op) and found and found[1].input is node):
        return None
    reader, slopes = found[0], found[1].slopes
    require(len(op.norms) == 1, "a PReLU is not fused after the sum of two norms")
    require(not op.is_synchronised, "a PReLU is not fused with a SyncBatchNorm")
    require(stands_for_plain_tensor(example(slopes)), "the PReLU's weight is not a plain tensor")
    may_read_buffer = effects.may_update(op, slopes)
    require(not may_read_buffer, "`prelu` may read the statistics that the norm updates")
    longer = replace(op, activation=PRELU, slopes=slopes)
    _check_saved_tensors(longer, reader)
    check_move(node, op, reader)
    return nodes.rewrite(reader, longer, [node])


def _check_saved_tensors(op: ops.Normalize, activation: Node) -> None:
    """After an add, backward may read a tensor that torch's does not, and that may be changed."""
    if op.residual is None or not needs_gradient(activation):
        return
    problem, saved = op.problem(), None
    if (
        problem.gradient_from == "output" and op.activation != RELU
    ):  # Torch's ReLU saves its output too.
        saved = activation
    elif problem.gradient_from == "input" and len(op.norms) == 1:
        saved = op.residual
    require(
        saved is None or not effects.may_change_after(activation, saved),
        f"backward of `{name(activation)}` would need a tensor that may yet be changed",
    )


def fuse_max_pool(node: Node, op: ops.Normalize) -> Node | None:
    found = sole_reader(node, ops.MaxPool)
    if op.has_steps or not (can_grow(op) and found) or found[1].ceil_mode:
        return None
    reader, pool = found
    refuse_for(reason_to_leave_pool(op, pool))
    check_move(node, op, reader)
    return nodes.rewrite(reader, replace(op, pool=pool.window), [node])


def reason_to_leave_pool(op: ops.Normalize, pool: ops.MaxPool) -> str | None:
    norm = op.norms[0].as_norm()
    return routing.reason_to_leave_pool(example(op.input), example(op.residual), norm, pool.window)


def fuse_post_add(node: Node, op: ops.Normalize) -> None:
    is_plain = op.residual is None and can_grow(op) and not op.is_synchronised
    if is_plain and op.activation != IDENTITY and (found := sole_reader(node, ops.Add)):
        reader, add = found
        require(
            needs_gradient(node) or not needs_gradient(reader),
            "only the add's other operand needs a gradient",
        )
        _check_add(node, op, reader, add)
        nodes.rewrite(reader, replace(op, post_add=add.other(node)), [node])


def fuse_activation_before(node: Node, op: ops.Normalize) -> None:
    """The norm applies it as it loads its input, forward and backward."""
    if (
        op.is_synchronised
        or op.norms[0].source == "given"
        or not (found := activation_before(op.input))
    ):
        return
    raw, (activation, steps) = found
    is_alone = len(op.input.users) == op.operands().count(op.input) == 1
    require(is_alone, "the activation's result has another reader")
    require(
        nodes.are_alike(raw, op.input)
        and str(example(raw).stride()) == str(example(op.input).stride()),
        "the activation changes the dtype or the strides",
    )
    is_visible = any(effects.overwritten(x) is raw for x in steps) and not effects.is_private(raw)
    require(not is_visible, "the activation writes into a tensor that others can see")
    require(not effects.updates(op, [raw]), "the norm updates the activation's input")
    refuse_for(effects.obstacle(steps[0], node, effects.reading(raw)))
    require(
        not (needs_gradient(node) and effects.may_change_after(node, raw)),
        "backward would need the activation's input, which may yet be changed",
    )
    nodes.rewrite(node, replace(op, input=raw, input_activation=activation), steps)


def note_stop(node: Node, op: ops.NormOp | ops.Excite) -> None:
    """Tell `explain` why the pattern ends here: a rule's refusal, or else what comes next."""
    refusals = nodes.facts(node).refusals
    if refusals:
        reason = next(reversed(refusals.values()))
    elif any(user.op == "output" for user in node.users):
        reason = "its result leaves the region"
    elif not node.users:
        reason = "nothing reads its result"
    elif len(node.users) > 1 and any(_could_fuse(op, user) for user in node.users):
        reason = f"its result has {len(node.users)} readers"
    else:
        *others, last = dict.fromkeys(f"`{name(user)}`" for user in node.users)
        reason = f"{', '.join(others)} and {last} follow" if others else f"{last} follows"
    for site in [op.site] if isinstance(op, ops.Excite) else [norm.site for norm in op.norms]:
        site.stop = reason
    refusals.clear()


def _could_fuse(op: ops.NormOp | ops.Excite, reader: Node) -> bool:
    """True if the pattern could fuse this kind of operation, if nothing else read its result."""
    if not isinstance(op, ops.FusedNorm | ops.Excite):
        return False
    if isinstance(op, ops.Normalize) and not can_grow(op):
        return False
    step = nodes.facts(reader).op
    if isinstance(step, ops.Add):
        return op.residual is None
    return op.activation == IDENTITY and isinstance(step, ops.Pointwise | ops.PRelu)
