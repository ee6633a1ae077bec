"""A bare convolution with a backward of our own, which `conv_norm` shares."""

import copy
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import as_dense, is_channels_last
from ..._planning import Settings
from ..._runtime.side_stream import SideStream, may_be_late
from .. import bias as biases
from ..common.epilogue import Window
from ..common.formulas import per_channel
from ..common.op import Op, Tensors
from ..concat import dense_copy
from . import choice
from .bare import Run

# A weight gradient runs on the side stream only if its input and gradient are at most this large.
# Beside larger work, the blocks of a norm in training wait longer at their barrier than the overlap
# saves. A frozen norm has no barrier.
MAX_LATE_BYTES, MAX_LATE_BYTES_IF_FROZEN = 48 << 20, 256 << 20

Backward = Callable[[Tensor, Tensor, Tensor], Tensors]
"""From the output's gradient, the input and the weight, to the gradients of those two."""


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


def _bias_gradient(grad: Tensor) -> Tensor:
    """Pass the gradient as it came, as torch does. A copy in another layout sums to other bits."""
    return grad.sum((0, *range(2, grad.dim())))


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
        if not any(needs := self.needs):
            return None, None, None
        found = self.window.gradients(grad, input, weight, needs)
        return [each if is_needed else None for each, is_needed in zip(found, needs, strict=True)]

    def planned(
        self, grad: Tensor, input: Tensor, weight: Tensor, own: Backward | None = None
    ) -> Tensors:
        """`own` takes the place of cuDNN, and runs on this stream."""
        if self.plans_bias and self.needs[2]:
            grad, bias_grad = biases.gradient(grad, self.settings)
            if bias_grad is not None:
                rest = self._replace(needs=(*self.needs[:2], False))
                return *rest.planned(grad, input, weight, own)[:2], bias_grad
        if own and any(self.needs[:2]):
            return *own(grad, input, weight), _bias_gradient(grad) if self.needs[2] else None
        is_late = any(self.needs[1:]) and grad.nbytes + input.nbytes <= self.late_bytes
        if is_late and (side := SideStream.of(grad)):
            return self._side_by_side(side, grad, input, weight)
        return self._on_this_stream(grad, input, weight)

    def _on_this_stream(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensors:
        """Torch computes the gradients that have no plan, in one call."""
        (for_input, for_weight, for_bias), input = self.needs, self._dense(input)
        operands = input, weight, grad, self.needs
        dgrad, wgrad = choice.backward_plans(self.window, self.settings, *operands)
        if not (dgrad or wgrad):
            return self.in_torch(grad, input, weight)
        dense = as_dense(grad, is_channels_last(input))  # once for both
        input_grad = weight_grad = None
        if any(left := (for_input and not dgrad, for_weight and not wgrad, False)):
            input_grad, weight_grad, _ = self._replace(needs=left).in_torch(dense, input, weight)
        return (
            dgrad(dense, weight) if dgrad else input_grad,
            wgrad(input, dense) if wgrad else weight_grad,
            _bias_gradient(grad) if for_bias else None,
        )

    def _dense(self, input: Tensor) -> Tensor:
        """Only the weight's gradient needs the input's values. The others need its format."""
        if not self.has_gaps:
            return input
        return dense_copy(input, self.settings) if self.needs[1] else torch.empty_like(input)

    def _side_by_side(
        self, side: SideStream, grad: Tensor, input: Tensor, weight: Tensor
    ) -> Tensors:
        """The earlier layers wait only for the input's gradient, so the others may overlap."""
        for_input, for_weight, for_bias = self.needs
        dense = as_dense(grad, channels_last=True) if is_channels_last(input) else grad

        def of_parameters() -> Any:
            own = self._replace(needs=(False, for_weight, False))
            weight_grad = own._on_this_stream(dense, input, weight)[1]
            return weight_grad, _bias_gradient(grad) if for_bias else None

        ready = side.now()
        own = self._replace(needs=(for_input, False, False))
        input_grad = own._on_this_stream(dense, input, weight)[0]
        held = (grad, input, weight) + (dense,) * (dense is not grad)
        return input_grad, *side.late(of_parameters, held, ready)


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

    def forward_for(self, input: Tensor, weight: Tensor) -> Run | None:
        """What convolves these without the bias, or None if torch's call should."""
        own = self.conv_gradients
        return choice.forward_plan(own.window, own.settings, input, weight)

    def backward_for(self, grad: Tensor, input: Tensor, weight: Tensor) -> Backward | None:
        """What computes the gradients of the input and the weight, or None if cuDNN should."""
        return None

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        """Like torch, it adds the bias to the rounded result."""
        (input, weight, bias, *_), own = operands, self.conv_gradients
        run = self.forward_for(input, weight)
        if not (run or own.plans_bias):
            return [own.window.convolve(input, weight, bias)]
        output = (run or own.window.convolve)(input, weight)
        if own.plans_bias:
            return [biases.add(output, bias, own.settings, out=output)]
        return [output if bias is None else output.add_(per_channel(bias, output))]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[4 if self.conv_gradients.has_gaps else 0], operands[1]

    def without_gradients(self, operands: Set[int]) -> Op:
        op = copy.copy(self)
        needs = [each and at not in operands for at, each in enumerate(self.conv_gradients.needs)]
        op.conv_gradients = self.conv_gradients._replace(needs=needs)
        return op

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        grad, (input, weight) = grads[0], saved
        own = self.backward_for(grad, input, weight)
        return self.conv_gradients.planned(grad, input, weight, own)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return self.conv_gradients.in_torch(grads[0], *saved)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return *results, grads[0] if self.is_consumer else None, None
