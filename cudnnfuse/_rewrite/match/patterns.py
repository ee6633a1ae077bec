"""Turns each batch norm into a fused call, then lets the call absorb what follows it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._api import registered, routing
from ..._api.functional import check_call
from ..._kernels.layout import is_sliced
from ..._ops import IDENTITY, RELU, Norm, is_channels_last
from ..._ops.epilogue import PRELU
from ..dynamo import example, set_example, stands_for_plain_tensor
from . import calls, delays, devices, effects, readers, scales, spellings, upcasts
from .calls import Call

NOT_PLAIN = "an operand is a tensor subclass, is being transformed, or has a data-dependent size"

_REASON = "cudnnfuse_reason"


def fuse_patterns(graph: Graph) -> None:
    """Rewrite the graph in place."""
    upcasts.correct_examples(graph)
    effects.note_hidden_aliases(graph)
    _follow_in_place_operations(graph)
    _drop_added_zeros(graph)
    for node in [node for node in graph.nodes if spellings.is_batch_norm(node)]:
        if why := _reason_to_leave(node):
            node.meta[_REASON] = why
        else:
            _adopt(node)
    takes_steps = devices.have_kernels(graph)
    steps = (_take_add, _take_activation, _take_max_pool, *[_take_learned_slopes] * takes_steps)
    for node in _calls_in(graph) if takes_steps else ():
        _take_sample_scale(node)
    # Last first: of two norms that meet in an add, the later has no other norm to be moved past.
    for node in reversed(_calls_in(graph)):
        while isinstance(grown := _grow(node, steps), Node):
            node = grown
        node.meta[_REASON] = grown
    # Only the adds that are left: as a residual, the same add lets an activation follow.
    for node in filter(_may_add_late, reversed(_calls_in(graph))) if takes_steps else ():
        if isinstance(grown := _grow(node, [_take_late_add]), Node):
            node, grown = grown, _grow(grown, [])
        node.meta[_REASON] = grown
    readers.take_notes(graph)
    for node in _calls_in(graph):
        _split_uses(node)


def _calls_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if calls.is_call(node)]


def reason(node: Node) -> str:
    """Why a batch norm was left alone, or why a fused call took in no more."""
    return str(node.meta[_REASON])


def _follow_in_place_operations(graph: Graph) -> None:
    """Make `y.relu_(); f(y)` read `f(y.relu_())`, so that each value has its own node."""
    successors: dict[Node, Node] = {}  # the node that has overwritten each value
    for node in graph.nodes:
        for operand in filter(successors.__contains__, node.all_input_nodes):
            latest = successors[operand]
            while latest in successors:
                latest = successors[latest]
            node.replace_input_with(operand, latest)
            successors[operand] = latest
        target = spellings.overwritten(node)
        if target is not None and target.op != "placeholder" and example(target) is example(node):
            successors[target] = node


def _drop_added_zeros(graph: Graph) -> None:
    """Only after a norm or an add: any other step may save its result, which the sum protects."""
    for node in list(graph.nodes):
        if (
            (operand := spellings.added_to_zero(node))
            and (spellings.is_batch_norm(operand) or spellings.addends(operand))
            and stands_for_plain_tensor(example(operand))
            and effects.is_private(operand)
            and example(operand).is_floating_point()
            and example(operand).requires_grad == example(node).requires_grad
            and str(example(operand).stride()) == str(example(node).stride())
        ):
            node.replace_all_uses_with(operand)
            graph.erase_node(node)


def _reason_to_leave(node: Node) -> str | None:
    input_node, norm = spellings.batch_norm(node)
    input, values = example(input_node), calls.with_examples(norm)
    if not all(stands_for_plain_tensor(each) for each in (input, *values[1:5]) if each is not None):
        return NOT_PLAIN
    operands = [each for each in (input_node, norm.weight, norm.bias) if isinstance(each, Node)]
    if effects.updates([norm], operands):
        return "its input, weight or bias shares memory with the statistics that it updates"
    return reason_to_leave(input, values)


def reason_to_leave(input: Tensor, norm: Norm) -> str | None:
    try:
        check_call(input, None, (norm,))
    except (TypeError, ValueError) as error:
        return str(error)
    if _may_change_strides(input):
        return "its input is transposed, or a sliced sequence, and fusing could change the strides"
    return None


def _may_change_strides(input: Tensor) -> bool:
    """Torch's output is channels-last only for images whose strides fall in that very order."""
    if input.is_contiguous() or input.dim() < 4:
        return not input.is_contiguous()
    ordered = input.movedim(1, -1)
    strides = [step for size, step in zip(ordered.shape, ordered.stride(), strict=True) if size > 1]
    return is_channels_last(input) and not all(map(operator.ge, strides, strides[1:]))


def _adopt(node: Node) -> None:
    """Replace a batch norm, and the counting that a module does just before it."""
    input, norm = spellings.batch_norm(node)
    counting = node.prev
    # Dynamo reads sizes and dynamic floats right where they are first needed.
    while counting.op.startswith("call_") and isinstance(
        example(counting), (torch.SymInt, torch.SymFloat, float)
    ):
        counting = counting.prev
    counter: Any = spellings.incremented(counting)
    if norm.source == "batch" and not counting.users and _is_counter(example(counter), input):
        norm = norm._replace(counter=counter)
        node.graph.erase_node(counting)
    calls.replace(node, Call(_safe_to_save(input, node), None, (norm,)), [node])


def _safe_to_save(input: Node, norm: Node) -> Node:
    """cuDNN's norm saves a copy of a slice, so a program may go on to change the slice itself."""
    value = example(input)
    if not (example(norm).requires_grad and is_sliced(value)):
        return input
    if not effects.may_change_after(norm, input):
        return input
    with norm.graph.inserting_before(norm), torch.enable_grad():
        copy = norm.graph.call_method("clone", (input,))
        set_example(copy, value.clone())
    return copy


def _is_counter(value: Any, input: Node) -> bool:
    return stands_for_plain_tensor(value) and (value.dim(), value.dtype, value.device) == (
        0,
        torch.int64,
        example(input).device,
    )


Growth = tuple[Call, list[Node]] | str | None
"""A longer call and the nodes whose norms it holds; or why not; or None for another operation."""


def _can_grow(call: Call) -> bool:
    return call.pool is None and call.norms[0].source != "given"


def _take_sample_scale(node: Node) -> None:
    call = calls.read(node)
    if not (call.is_bare and _can_grow(call)) or call.is_synchronised:
        return
    if not (product := scales.product_after(node)):
        return
    *between, last = product.nodes
    if _reason_not_to_move(node, last) or not all(
        _has_own_layout(call, each) for each in product.nodes
    ):
        return
    first_reader = min(each for each in product.nodes if product.mask in each.all_input_nodes)
    if first_reader is not last and not delays.stays_until(product.mask, first_reader, last):
        return
    for each in (node, *between):
        scales.release_metadata(each, call.input)
    calls.replace(last, call._replace(sample_scale=scales.insert_scale(product)), [node], between)


def _has_own_layout(call: Call, result: Node) -> bool:
    input, value = example(call.input), example(result)
    is_dense = (value.movedim(1, -1) if is_channels_last(input) else value).is_contiguous()
    return bool(is_dense and value.dtype == input.dtype)


def _grow(node: Node, steps: Sequence[Callable[[Node, Call, Node], Growth]]) -> Node | str:
    """The call that also does the next node's work, now in the graph, or why there is none."""
    if any(user.op == "output" for user in node.users):
        return "its result leaves the region"
    if len(node.users) != 1:
        return f"its result has {len(node.users)} readers"
    (user,) = node.users
    call = calls.read(node)
    grown = next(filter(None, (step(node, call, user) for step in steps if _can_grow(call))), None)
    if grown is None:
        return f"`{spellings.name(user)}` follows"
    if isinstance(grown, str):
        return grown
    return _reason_not_to_move(node, user) or calls.replace(user, *grown)


def _reason_not_to_move(node: Node, user: Node) -> str | None:
    if example(user).dtype != example(calls.read(node).input).dtype:  # autocast may widen a result
        return f"`{spellings.name(user)}` changes the dtype"
    if effects.updates(calls.read(node).norms, user.all_input_nodes):
        return f"`{spellings.name(user)}` reads the statistics that the norm updates"
    if obstacle := delays.obstacle_to_delay(node, user):
        return (
            f"`{spellings.name(obstacle)}` comes before `{spellings.name(user)}`, and may change "
            "a mode or an operand, or read a buffer"
        )
    if obstacle := delays.obstacle_across_ranks(node, user):
        return (
            f"`{spellings.name(obstacle)}` comes before `{spellings.name(user)}`, and the ranks' "
            "collectives must keep their order"
        )
    return None


def _take_add(node: Node, call: Call, user: Node) -> Growth:
    if not call.is_affine or not (addends := spellings.addends(user)):
        return None
    return _reason_not_to_add(node, user, *addends) or _with_addend(node, user, *addends)


def _take_activation(node: Node, call: Call, user: Node) -> Growth:
    if call.activation != IDENTITY or not (activation := spellings.activation(user)):
        return None
    call = call._replace(activation=activation)
    if _would_save_what_changes(call, user):
        return f"backward of `{spellings.name(user)}` would need a tensor that may yet be changed"
    return call, [node]


def _take_learned_slopes(node: Node, call: Call, user: Node) -> Growth:
    if call.activation != IDENTITY or not (slopes := spellings.learned_slopes(user, node)):
        return None
    if len(call.norms) == 2 or call.is_synchronised or not stands_for_plain_tensor(example(slopes)):
        return "a PReLU needs a plain weight, one norm and no other ranks"
    if effects.may_update(call.norms, slopes):
        return "`prelu` may read the statistics that the norm updates"
    call = call._replace(activation=PRELU, slopes=slopes)
    if _would_save_what_changes(call, user):
        return "backward of `prelu` would need a tensor that may yet be changed"
    return call, [node]


def _may_add_late(node: Node) -> bool:
    call = calls.read(node)
    is_plain = call.residual is None and _can_grow(call) and not call.is_synchronised
    return is_plain and call.activation != IDENTITY and any(map(spellings.addends, node.users))


def _take_late_add(node: Node, call: Call, user: Node) -> Growth:
    if not (addends := spellings.addends(user)):
        return None
    if example(user).requires_grad and not example(node).requires_grad:
        return "only the add's other operand needs a gradient"
    other = addends[addends[0] is node]
    return _reason_not_to_add(node, user, *addends) or (call._replace(post_add=other), [node])


def _take_max_pool(node: Node, call: Call, user: Node) -> Growth:
    if call.has_steps or not (pool := spellings.max_pool(user)):
        return None
    if not routing.can_fuse_pool(example(call.input), example(call.residual), call.norms[0], pool):
        return "a max-pool needs channels-last data, and no add, dilation or other ranks"
    return call._replace(pool=pool), [node]


def _would_save_what_changes(call: Call, activation: Node) -> bool:
    """After an add, backward may need a tensor that torch's does not, and so may be changed."""
    if call.residual is None or not example(activation).requires_grad:
        return False
    problem = call.problem()
    if problem.gate == "output" and call.activation != RELU:  # torch's ReLU saves its output too
        return effects.may_change_after(activation, activation)
    saves_residual = problem.gate == "input" and problem.epilogue.residual == "plain"
    return saves_residual and effects.may_change_after(activation, call.residual)


def _reason_not_to_add(node: Node, add: Node, left: Node, right: Node) -> str | None:
    if left is right or not spellings.are_alike(left, right):
        return "the add needs another tensor of the same shape and dtype"
    if left is node:
        return None
    # The sum takes its left operand's format, and `+=` its memory too.
    own_format = is_channels_last(example(calls.read(node).input))
    total = example(add)
    if not (total.movedim(1, -1) if own_format else total).is_contiguous():
        return "the add's left operand has another memory format"
    if spellings.overwritten(add) is not None and not effects.is_private(left):
        return "the add writes into a tensor that others can see"
    return None


def _with_addend(node: Node, add: Node, left: Node, right: Node) -> tuple[Call, list[Node]]:
    """The call with its residual, and the nodes whose norms it holds."""
    other = right if left is node else left
    if calls.is_call(other) and len(other.users) == 1:
        first, second, candidate = calls.read(left), calls.read(right), calls.read(other)
        if second.sample_scale is not None:  # only the first norm can be scaled
            first, second = second, first
        if (
            candidate.is_affine
            and second.is_bare
            and (first.is_bare or _has_own_layout(first, add))
            and candidate.norms[0].source != "given"
            and not effects.may_alias(first.buffers, second.buffers)
            and delays.obstacle_to_delay(other, add) is None
            and not (first.is_synchronised or second.is_synchronised)
            and delays.obstacle_across_ranks(other, add) is None
        ):
            both = first._replace(residual=second.input, norms=first.norms + second.norms)
            return both, [left, right] if first == calls.read(left) else [right, left]
    return calls.read(node)._replace(residual=other), [node]


def _split_uses(node: Node) -> None:
    """Give an output's first consumer an alias of its own, so that backward gets two gradients.

    The fused backward adds them as it reads, which saves autograd's pass. Whoever could hook,
    change or keep the output would see half of its gradient, so every use must be a plain read.
    """
    output = example(node)
    consumers = sorted(user for user in node.users if effects.yields_tensors(user))
    if len(consumers) < 2 or not output.requires_grad:
        return
    if not all(user.op != "output" and effects.only_reads(user, node) for user in node.users):
        return
    users, graph = list(node.users), node.graph
    with graph.inserting_before(node.next):
        twins = [graph.call_function(operator.getitem, (node, index)) for index in range(2)]
    for twin in twins:
        set_example(twin, output)
    for user in users:
        user.replace_input_with(node, twins[user is not consumers[0]])
    node.target = registered.FUSED_NORM_TWICE
    set_example(node, (output, output))
