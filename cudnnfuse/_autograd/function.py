"""The one autograd Function."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.common.op import Op, Tensors
from .._torch_private import direct_apply, is_plain_tensor, materialised
from . import history


class Passes(NamedTuple):
    """Replacements for an op's `forward` and `backward` that also take fake or wrapped tensors."""

    forward: Callable[[Tensors], Sequence[Tensor]]
    backward: Callable[[Sequence[Tensor], Tensors], Tensors]


def run(op: Op, operands: Tensors, passes: Passes | None = None) -> tuple[Tensor, ...]:
    if not torch.is_grad_enabled():
        return op.outputs((passes or op).forward(operands))
    outputs: tuple[Tensor, ...] = _apply((op, passes), *operands)
    return outputs


def held_by_ops(nodes: Iterable[Any]) -> list[Tensor]:
    """The tensors that the fused ops among these nodes hold as attributes, such as weights."""
    found = []
    pending: list[Any] = [vars(op) for op in map(op_of, nodes) if op is not None]
    while pending:  # Torch's pytree walk would take a tenth of a capture's time.
        value = pending.pop()
        if isinstance(value, (tuple, list)):
            pending += value
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def op_of(node: Any) -> Op | None:
    """The fused op that a node of the autograd graph differentiates, if it is such a node."""
    call = getattr(node, "call", None) if node and node.name() == "FusedOpBackward" else None
    return call[0] if call else None


class FusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Passes | None], *operands: Tensor | None) -> Any:
        op, passes = call
        results = (passes or op).forward(operands)
        if True in ctx.needs_input_grad:
            ctx.call = op, passes and passes.backward
            ctx.save_for_backward(*op.saved(operands, results))
            ctx.set_materialize_grads(False)
        return op.outputs(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        op, backward = ctx.call
        try:
            saved = ctx.saved_tensors
        except RuntimeError:  # A saved tensor may have changed that this backward does not need.
            needed = {at - 1 for at, needs in enumerate(ctx.needs_input_grad) if needs}
            requested = needed - {at - 1 for at in history.unrequested_inputs(ctx)}
            saved = history.saved_at_any_version(ctx)
            if saved is None or not op.bypasses_layers(requested, grads, saved):
                raise
        if op.can_skip_gradients and (unrequested := history.unrequested_inputs(ctx)):
            op = op.without_gradients({at - 1 for at in unrequested})
        if not all(map(is_plain_tensor, grads)):
            grads = tuple(x if x is None else materialised(x) for x in op.completed(grads, saved))
            if not grads:
                return (None,) * len(ctx.needs_input_grad)
            if backward is None and not all(x is None or is_plain_tensor(x) for x in grads):
                backward = op.reference_backward
        if torch.is_grad_enabled():
            backward = op.reference_backward
        return None, *op.gradients((backward or op.backward)(grads, saved), grads)


_apply = direct_apply(FusedOp)
