"""Torch's convolution with a backward of our own, which `conv_norm` shares."""

import copy
from collections.abc import Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import as_dense, is_channels_last
from ..._planning import Settings
from ..._runtime.side_stream import SideStream, may_be_late
from .. import bias as biases
from ..common.epilogue import Window
from ..common.op import Op, Tensors
from ..concat import dense_copy

# A weight gradient runs on the side stream only if its input and gradient are at most this large.
# Beside larger work, the blocks of a norm in training wait longer at their barrier than the overlap
# saves. A frozen norm has no barrier.
MAX_LATE_BYTES, MAX_LATE_BYTES_IF_FROZEN = 48 << 20, 256 << 20

_convolution_backward = torch.ops.aten.convolution_backward.default


def late_bytes(window: Window, weight: Tensor, bias: Tensor | None, is_frozen: bool = False) -> int:
    """The most operand bytes for which the weight's gradient runs on the side stream.

    A grouped convolution is memory-bound, as its neighbours are, and so gains nothing there.
    """
    # Without cuDNN torch uses cuBLAS, which has a workspace for each stream.
    if not (SideStream.of(weight) and torch.backends.cudnn.enabled):
        return 0
    most = MAX_LATE_BYTES_IF_FROZEN if is_frozen else MAX_LATE_BYTES
    return most if window.groups == 1 and may_be_late(weight, bias) else 0


def needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


class ConvGradients(NamedTuple):
    """Computes the gradients of a convolution's input, weight and bias, where `needs` says so."""

    window: Window
    needs: Sequence[bool]
    settings: Settings
    plans_bias: bool = False  # our kernel sums the bias's gradient
    late_bytes: int = 0  # see the function of that name
    has_gaps: bool = False  # the input is not dense

    def in_torch(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensors:
        """Differentiable."""
        window, needs = self.window, self.needs
        if not any(needs):
            return None, None, None
        geometry = window.stride, window.padding, window.dilation, False, (0, 0), window.groups
        found = _convolution_backward(grad, input, weight, [window.filters], *geometry, needs)
        return [each if is_needed else None for each, is_needed in zip(found, needs, strict=True)]

    def planned(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensors:
        if self.plans_bias and self.needs[2]:
            grad, bias_grad = biases.gradient(grad, self.settings)
            if bias_grad is not None:
                rest = self._replace(needs=(*self.needs[:2], False))
                return *rest.planned(grad, input, weight)[:2], bias_grad
        is_late = any(self.needs[1:]) and grad.nbytes + input.nbytes <= self.late_bytes
        if is_late and (side := SideStream.of(grad)):
            return self._side_by_side(side, grad, input, weight)
        return self.in_torch(grad, self._dense(input), weight)

    def _dense(self, input: Tensor) -> Tensor:
        return dense_copy(input, self.settings) if self.has_gaps else input

    def _side_by_side(
        self, side: SideStream, grad: Tensor, input: Tensor, weight: Tensor
    ) -> Tensors:
        """The earlier layers wait only for the input's gradient, so the others may overlap."""
        dense = as_dense(grad, channels_last=True) if is_channels_last(input) else grad
        for_input, for_weight, for_bias = self.needs

        def of_parameters() -> Any:
            own = self._replace(needs=(False, for_weight, False))
            weight_grad = own.in_torch(dense, self._dense(input), weight)[1]
            return weight_grad, grad.sum((0, 2, 3)) if for_bias else None

        ready = side.now()
        placeholder = torch.empty_like(input) if self.has_gaps else input  # only its format is read
        input_grad = self._replace(needs=(for_input, False, False)).in_torch(
            dense, placeholder, weight
        )
        operands = (grad, input, weight) + (dense,) * (dense is not grad)
        return input_grad[0], *side.late(of_parameters, operands, ready)


class ConvolutionOp(Op):
    """Operands: the input, the weight, the bias, a proxy, and a slice with the input's values.

    Given the proxy output of a `ConvNormOp`, it leaves its input's gradient to that op. Given a
    slice, it saves that and not the input.
    """

    can_skip_gradients = True

    def __init__(
        self, window: Window, operands: Tensors, plans_bias: bool, settings: Settings
    ) -> None:
        input, weight, bias, proxy, saved_slice = operands
        needs = (
            needs_gradient(input) and proxy is None,
            needs_gradient(weight),
            needs_gradient(bias),
        )
        self.is_consumer = proxy is not None
        most = late_bytes(window, weight, bias)
        self.conv_gradients = ConvGradients(
            window, needs, settings, plans_bias, most, saved_slice is not None
        )

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        (input, weight, bias, *_), own = operands, self.conv_gradients
        if not own.plans_bias:
            return [own.window.convolve(input, weight, bias)]
        output = own.window.convolve(input, weight)
        return [biases.add(output, bias, own.settings, out=output)]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[4 if self.conv_gradients.has_gaps else 0], operands[1]

    def without_gradients(self, operands: Set[int]) -> Op:
        op = copy.copy(self)
        needs = [each and at not in operands for at, each in enumerate(self.conv_gradients.needs)]
        op.conv_gradients = self.conv_gradients._replace(needs=needs)
        return op

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self.conv_gradients.planned(grads[0], *saved)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self.conv_gradients.in_torch(grads[0], *saved)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return *results, grads[0] if self.is_consumer else None, None
