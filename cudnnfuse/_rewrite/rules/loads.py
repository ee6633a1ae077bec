"""Moves a norm into the load of the convolution after it, so its activation is never stored."""

from dataclasses import replace

from torch.fx import Node

from ..._ops.conv import rules as limits
from ..._ops.conv_norm import POINTWISE
from ..dynamo import decisive_sizes, example, stands_for_plain_tensor
from ..ir import effects, nodes, ops
from ..ir.nodes import needs_gradient
from .driver import refuse_for, require
from .excitation import squeeze_of
from .parameters import count_bias


def take_norm(node: Node, op: ops.NormConv) -> None:
    """Makes the node compute `op`, with the plain norm that gives its input moved into its load."""
    earlier = nodes.op_of(op.input, ops.Normalize)
    check_sole_reader(op)
    require(
        nodes.is_image(earlier.input) and nodes.are_alike(earlier.input, op.input),
        "the norm changes the dtype",
    )
    require(not effects.updates(earlier, [op.weight]), "the norm updates the convolution's weight")
    # The call that adds a folded bias to the running mean must stay after the norm.
    after = nodes.match(op.input.next, ops.Call)
    moved = [op.input, op.input.next] if after and after.function is count_bias else [op.input]
    for each in moved:
        refuse_for(effects.obstacle(moved[-1], node, effects.of(each)))
    if needs_gradient(node) and not needs_gradient(op.input):  # Stock does not save its input.
        may_change = effects.may_change_after(node, earlier.input)
        require(not may_change, "backward would need a tensor that may yet be changed")
    fused = replace(op, input=earlier.input, norms=earlier.norms, activation=earlier.activation)
    nodes.rewrite(node, fused, [op.input])
    for each in moved[1:]:
        node.append(each)


def check_sole_reader(op: ops.Unary) -> None:
    is_alone = len(op.input.users) == op.operands().count(op.input) == 1
    require(is_alone, "the activation has another reader")


def load_norm(node: Node, op: ops.Convolution) -> None:
    earlier = nodes.match(op.input, ops.Normalize)
    is_plain = earlier is not None and earlier.is_batch_norm_and_activation
    if earlier and is_plain and earlier.norms[0].source == "batch" and _load_pays(node, op):
        take_norm(node, ops.NormConv(op.input, (), weight=op.weight))


def load_excitation(node: Node, op: ops.Convolution) -> None:
    earlier = nodes.match(op.input, ops.Excite)
    if not earlier or earlier != ops.Excite(earlier.squeezed, earlier.scale, earlier.site):
        return
    if _load_pays(node, op) and not squeeze_of(earlier).padded_input:
        check_sole_reader(op)
        is_updated = effects.updates(squeeze_of(earlier), [op.weight])
        require(not is_updated, "the norm updates the convolution's weight")
        refuse_for(effects.obstacle(op.input, node, effects.of(op.input)))
        nodes.rewrite(node, replace(earlier, weight=op.weight), [op.input])


def _load_pays(node: Node, op: ops.Convolution) -> bool:
    """True for a 1x1 convolution in training that our GEMM serves better than torch and a norm."""
    input, filters = example(op.input), op.window.filters if op.window else 0
    return (
        op.window == POINTWISE._replace(filters=filters)
        and not (op.bias or op.is_inlined or op.proxy)
        and stands_for_plain_tensor(example(op.weight))
        and nodes.has_fixed_channels(op.input)
        and nodes.is_image(node)
        and needs_gradient(op.input)
        and input.dtype == example(node).dtype
        and limits.load_pays(input, decisive_sizes(input.shape), filters)
    )
