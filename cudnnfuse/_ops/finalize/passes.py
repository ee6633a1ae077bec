"""The passes of `bn_finalize` over plans, with no autograd in them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, fitted_vector
from ..._planning import Settings, prepare
from .. import running
from ..op import Op, Tensors
from ..operands import Norm
from . import reference
from .problem import FinalizeBackward, FinalizeForward


@lru_cache(MAX_REMEMBERED)
def problems(
    channels: int, dtype: torch.dtype, device: torch.device
) -> tuple[FinalizeForward, FinalizeBackward]:
    shape = 1, channels
    return FinalizeForward(shape, dtype, device), FinalizeBackward(shape, dtype, device)


class FinalizeOp(Op):
    """Operands: mean, variance, weight and bias.

    With no settings it runs as torch operations, for a dispatch mode, and leaves the buffers alone.
    """

    def __init__(
        self, mean: Tensor, count: Tensor | int, norm: Norm, settings: Settings | None
    ) -> None:
        self.problem, self.backward_problem = problems(len(mean), mean.dtype, mean.device)
        self.count, self.norm, self.settings = count, norm, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        mean, var, count = operands[0].contiguous(), operands[1].contiguous(), self.count
        if self.settings is None:
            return reference.fold(mean, var, self.norm)
        run = prepare(self.problem, self.settings).run
        # A count that lives on the GPU stays there, so the update is left to torch operations.
        known = count if isinstance(count, int) else 0
        norm = self.norm if known else running.without_buffers(self.norm)
        with running.prepared((norm,), self.problem) as (norm,):
            results = run(mean, var, known, norm)
        if not known:
            running.update(running.counted_once(self.norm), mean, var, count)
        return results

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[0], results[2], operands[2]

    def _fitted(self, saved: Tensors) -> Any:
        return map(fitted_vector, ("mean", "invstd", "weight"), saved, [self.problem] * 3)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        if self.settings is None:
            return self.reference_backward(grads, saved)
        run = prepare(self.backward_problem, self.settings).run
        return run([grad.contiguous() for grad in grads], *self._fitted(saved))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return reference.fold_gradient(grads, *self._fitted(saved))

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        weight_grad = None if self.norm.weight is None else results[2]
        return results[0], results[1], weight_grad, None if self.norm.bias is None else grads[1]
