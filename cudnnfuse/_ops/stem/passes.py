"""The stem's two passes over plans, with no autograd in them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import in_chunks
from ..._kernels.layout import check_operand
from ..._planning import Settings, prepare
from ..op import Op, Tensors
from . import reference
from .problem import StemForward


class StemOp(Op):
    """Its operands have been checked: the images, which get no gradient, and the weight."""

    def __init__(self, problem: StemForward, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def prepare(self) -> None:
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return prepare(self.problem, self.settings).run(*operands)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return (results[1],)

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, (packed,) = self.problem, saved
        check_operand("the packed images", packed, problem.packed_shape, problem.device)
        if packed.dtype != problem.dtype or packed.storage_offset() or not packed.is_contiguous():
            packed = packed.to(problem.dtype, copy=True, memory_format=torch.contiguous_format)
        return None, prepare(problem.backward(), self.settings).run(in_chunks(grads[0]), packed)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return None, reference.gradient(self.problem.backward(), grads[0], saved[0])
