"""The bias of a CUDA graph's result, which rides on the copies that replay makes anyway."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._planning import Settings
from ..._runtime.side_stream import SideStream
from ..formulas import channel_sum
from ..op import Op, Tensors
from . import passes


class BiasCopyEpilogue(Op):
    """Operands: the maps and the bias. Its output is the maps as they are, until `copy_out`."""

    def __init__(self, bias: Tensor, settings: Settings) -> None:
        self._settings = settings
        self._bias = bias.detach().clone()  # the graph may go on to change it
        self._bias_grad = torch.empty_like(self._bias)
        self.tensors: tuple[Tensor, ...] = self._bias, self._bias_grad

    def copy_out(self, target: Tensor, result: Tensor) -> None:
        passes.add(result, self._bias, self._settings, target)

    def copy_in(self, target: Tensor, grad: Tensor) -> None:
        self._bias_grad.copy_(self._gradients(grad, target)[1])

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return [operands[0].detach()]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return ()

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        """A captured one runs after `copy_in`."""
        return (grads[0], self._bias_grad) if SideStream.of(grads[0]) else self._gradients(grads[0])

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return grads[0], channel_sum(grads[0])

    def _gradients(self, grad: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        grad, bias_grad = passes.gradient(grad, self._settings, out)
        return grad, channel_sum(grad) if bias_grad is None else bias_grad
