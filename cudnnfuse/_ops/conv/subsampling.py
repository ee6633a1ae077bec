"""The pixels that a strided shortcut reads, where the op before it does not output them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._kernels.gemm.matrices import every
from ..._kernels.layout import copy_pixels
from ..common.op import Op, Tensors


class SubsamplingOp(Op):
    """Torch's slices would scatter the gradient in two passes, and leave it channels-first."""

    def __init__(self, stride: tuple[int, int], shape: torch.Size) -> None:
        self._stride, self._shape = stride, shape

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return [every(self._stride, operands[0]).detach()]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors, is_planned: bool = True) -> Tensors:
        batch, channels, *sides = self._shape
        whole = grads[0].new_zeros((batch, *sides, channels)).permute(0, 3, 1, 2)
        (copy_pixels if is_planned else Tensor.copy_)(every(self._stride, whole), grads[0])
        return (whole,)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self.backward(grads, saved, is_planned=False)
