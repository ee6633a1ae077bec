"""The fused op at a call site whose problem never changes, as in a captured graph.

At small batches the host is the limit, and most of a general call goes to working out what is
already known here. Operands that turn out not to be as expected take the general way.
"""

from typing import Any

import torch
from torch import Tensor

from .._planning import Settings, Slot, current_settings
from .._problem import Norm, Problem, ReserveLayout
from .._problem.layout import VECTOR_BYTES
from .._torch_private import direct_apply
from . import passes
from .fused import backward_from_saved


class FixedCall:
    """For affine "batch" and "running" norms whose vectors a plan can take as they are."""

    def __init__(
        self,
        problem: Problem,
        strides: tuple[int, ...],
        output_strides: tuple[int, ...],
        norms: tuple[Norm, ...],
        twin: bool,
    ) -> None:
        self.problem, self.strides, self.output_strides = problem, strides, output_strides
        self.twin, self.reserve_bytes = twin, ReserveLayout(problem).total_bytes
        self.keeps_residual, self.keeps_output = problem.keeps_residual, problem.gate == "output"
        self.descriptions = [(norm.source, norm.eps, None, None) for norm in norms]
        self.forward = Slot(problem)
        self.backward = Slot(passes.backward_problem(problem, VECTOR_BYTES, twin))

    def run(self, input: Tensor, residual: Tensor | None, norms: tuple[Norm, ...]) -> Any:
        """The result, or None if a tensor is not laid out as expected."""
        for tensor in (input,) if residual is None else (input, residual):
            if (
                type(tensor) is not Tensor
                or tensor.dtype is not self.problem.dtype
                or tensor.stride() != self.strides
                or (address := tensor.data_ptr()) % VECTOR_BYTES
                or not address
            ):
                return None
        if not torch.is_grad_enabled():
            output = self.forward.plan(current_settings()).run(input, residual, norms)[0]
            return (output, output) if self.twin else output
        parameters = norms[0][1:3] if len(norms) == 1 else norms[0][1:3] + norms[1][1:3]
        return _apply((self, current_settings(), norms), input, residual, *parameters)


class FixedNorm(torch.autograd.Function):
    """Inputs: the call, the input, the residual, then the weight and bias of each norm."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[FixedCall, Settings, tuple[Norm, ...]],
        input: Tensor,
        residual: Tensor | None,
        *parameters: Tensor | None,
    ) -> Any:
        site, settings, norms = call
        output, reserve = site.forward.plan(settings).run(input, residual, norms)
        ctx.call = site, settings
        ctx.save_for_backward(
            input,
            residual if site.keeps_residual else None,
            output if site.keeps_output else None,
            reserve,
            *parameters,
        )
        ctx.set_materialize_grads(False)
        return (output, output.detach()) if site.twin else output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        site, settings = ctx.call
        saved = ctx.saved_tensors
        input, residual, output, reserve, weight, bias, *second = saved
        if not _is_as_expected(site, grads, saved):
            return _general_backward(site, settings, grads, saved)
        norms: tuple[Norm, ...] = (Norm(site.problem.source, weight, bias),)
        if second:
            norms += (Norm(site.problem.residual, *second),)
        input_grad, residual_grad, sums = site.backward.plan(settings).run(
            grads, input, residual, output, reserve, norms, None
        )
        if residual_grad is None and site.problem.residual:
            residual_grad = grads[0]
        return None, input_grad, residual_grad, *sums


def _is_as_expected(site: FixedCall, grads: tuple[Any, ...], saved: tuple[Any, ...]) -> bool:
    try:
        for grad in grads:
            if (
                type(grad) is not Tensor
                or grad.stride() != site.output_strides
                or (address := grad.data_ptr()) % VECTOR_BYTES
                or not address  # implicit zeros
            ):
                return False
    except RuntimeError:  # a batched gradient has no address
        return False
    input, residual, output, reserve = saved[:4]
    for tensor in (input, residual, output):  # hooks can move and copy them
        if tensor is not None and (
            tensor.stride() != site.strides or tensor.data_ptr() % VECTOR_BYTES
        ):
            return False
    return not (
        torch.is_grad_enabled()
        or reserve.nbytes != site.reserve_bytes
        or reserve.data_ptr() % VECTOR_BYTES
    )


def _general_backward(
    site: FixedCall, settings: Settings, grads: tuple[Any, ...], saved: tuple[Any, ...]
) -> tuple[Tensor | None, ...]:
    """The general op also has a place for a given mean after each weight and bias."""
    with_means = (*saved[:6], None, *saved[6:], None)
    results = backward_from_saved((site.problem, settings, site.descriptions), with_means, grads)
    return (*results[:5], *results[6:8])


_apply = direct_apply(FixedNorm)
