"""What the rules for streaming expressions share, and the rule for gated activations."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ... import _ir
from ..._api import streaming
from ..._ops import IDENTITY
from ..._ops.conv import rules as limits
from ..._ops.gated_activation import gated_activation
from ..dynamo import example, stands_for_plain_tensor, usual
from ..ir import effects, nodes, ops
from .convolutions import is_large
from .driver import refuse_for, require


def expression_call(
    formula: _ir.Expr, tensors: Sequence[Node], dtype: torch.dtype, name: str = "pointwise"
) -> ops.Call:
    """The op for an expression. The tensors are in the order of its symbols."""

    def call(*tensors: Tensor) -> Tensor:  # FX's generated code cannot hold an Expr.
        return streaming.apply(formula, tensors, dtype, name)

    call.__name__ = name
    return ops.Call(call, tuple(tensors))


def saved_by(formula: _ir.Expr, tensors: Sequence[Node]) -> set[Node]:
    """Those of the tensors that the expression's backward reads."""
    saved = streaming.saved(formula, list(map(nodes.needs_gradient, tensors)))
    return {x for x, symbol in zip(tensors, _ir.symbols(formula), strict=True) if symbol in saved}


def check_saved(
    node: Node, formula: _ir.Expr, tensors: Sequence[Node], unsaved: Iterable[Node]
) -> None:
    """Refuse if backward would read a tensor that stock's does not, and that may be changed."""
    if nodes.needs_gradient(node):
        needed = saved_by(formula, tensors).intersection(unsaved)
        require(
            not any(effects.may_change_after(node, each) for each in needed),
            f"backward of `{nodes.name(node)}` would need a tensor that may yet be changed",
        )


def fuse_gated_activation(node: Node, op: ops.Pointwise) -> None:
    """A product of two images, of which one or both have just been activated."""
    factors = [each for each in op.args if isinstance(each, Node)]
    if not (op.name == "mul" and len(set(factors)) == 2 and is_large(node)):
        return
    steps = {x: own for x in factors if (own := nodes.match(x, ops.Activate)) and len(x.users) == 1}
    images = [steps[x].args[0] if x in steps else x for x in factors]
    if not (steps and all(nodes.is_image(x) and nodes.are_alike(x, node) for x in images)):
        return
    require(
        not any(map(effects.has_visible_write, (node, *steps))),
        "a step overwrites a tensor that others can see",
    )
    for step, own in steps.items():
        refuse_for(effects.obstacle(step, node, effects.reading(*own.args)))
    formula = gated_activation(*(steps[x].activation if x in steps else IDENTITY for x in factors))
    check_saved(node, formula, images, [own.args[0] for own in steps.values()])
    nodes.rewrite(node, expression_call(formula, images, example(node).dtype), steps)


def beats_torch(node: Node) -> bool:
    """True for feature maps that repay a launch of ours, where torch's own kernel is far slower.

    Unlike `is_large`, it takes fp32, either memory format and any number of channels.
    """
    value = example(node)
    if not stands_for_plain_tensor(value):
        return False
    has_kernels = value.itemsize <= 4 and limits.has_gemm_kernels(value.device)
    shape = list(map(usual, value.shape))
    is_big = math.prod(shape) * value.itemsize >= limits.MIN_PASS_BYTES
    return (has_kernels and is_big) or limits.pass_pays(value, shape)
