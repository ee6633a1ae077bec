"""A lateral's backward over plans, with no autograd in it."""

from collections.abc import Sequence

from torch import Tensor

from ..._kernels.gemm.matrices import aligned_dense
from ..._planning import prepare_if_allowed
from ..conv_norm.passes import UnitOp, width_of
from ..conv_norm.problem import Width
from ..op import Tensors
from . import reference
from .problem import LateralBackward


class LateralOp(UnitOp):
    """A unit with an enlarged residual. It has no scale, no activation and no follower."""

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, present = self._posed(grads)
        if plan := prepare_if_allowed(problem, self.settings):
            return self._completed(plan.run(list(map(aligned_dense, present))), saved, True)
        return self._completed(reference.split(problem, present), saved, True)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self._completed(reference.split(*self._posed(grads)), saved, False)

    def _posed(self, grads: Sequence[Tensor]) -> tuple[LateralBackward, list[Tensor]]:
        forward, present = self.problem, [grad for grad in grads if grad.dim() == 4]
        data = forward.output_shape, forward.dtype, forward.device
        widths = tuple(map(width_of, present))
        coarser: Width = "wide" if forward.residual == "wide" else "narrow"
        return LateralBackward(*data, gradients=widths, coarser=coarser), present

    def _completed(self, split: Tensors, saved: Tensors, is_planned: bool) -> Tensors:
        (total, coarser, bias), branch = split, self._checked(saved)[3:]
        grads = self._through_convolutions(coarser, total, [branch], is_planned, finds_bias=False)
        return *grads[:-1], bias
