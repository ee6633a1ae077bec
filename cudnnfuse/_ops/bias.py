"""The bias of a convolution that no norm follows.

Either pass can copy the images as it goes, which would take torch a further pass. Each leaves to
torch what no plan takes, or what no warm-up has stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from .._ir import Expr
from .._kernels.layout import MAX_REMEMBERED, fits_both_formats, is_dense_channels_last
from .._kernels.stream import MAX_PIXELS, Arguments, Pass, image, in_either_format, per_channel
from .._planning import Settings, prepare_if_allowed
from .._planning.encoding import Fields
from .._planning.problem import VECTOR_BYTES
from .._runtime.side_stream import SideStream
from .common.formulas import channel_sum
from .common.formulas import per_channel as over_channels
from .common.op import Op, Tensors
from .pointwise import Pointwise


@dataclass(frozen=True, eq=False, kw_only=True)
class Bias(Pointwise):
    op: str = "bias"
    expression: Expr = image("a") + per_channel("b")

    def own_fields(self) -> Fields:
        return {}

    def backward_passes(self) -> list[Pass]:
        (own,), (grad,) = super().backward_passes(), self.incoming_gradients
        return in_either_format(own, grad)


@lru_cache(MAX_REMEMBERED)
def _problem(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Bias | None:
    problem = Bias(tuple(shape), dtype, device)
    is_served = 0 < problem.per_channel <= MAX_PIXELS and not fits_both_formats(shape)
    return problem if is_served else None


def _run(images: Tensor, settings: Settings, arguments: Arguments) -> Arguments | None:
    problem = _problem(images.shape, images.dtype, images.device)
    if problem is None or images.data_ptr() % VECTOR_BYTES:
        return None
    plan = prepare_if_allowed(problem.backward if "grad0" in arguments else problem, settings)
    return plan.run(arguments) if plan else None


def add(images: Tensor, bias: Tensor, settings: Settings, out: Tensor) -> Tensor:
    """`out` is the images themselves, or is new and laid out as they are."""
    arguments = {"a": images, "b": bias.contiguous(), "output": out}
    if is_dense_channels_last(images) and _run(images, settings, arguments):
        return out
    return torch.add(images, over_channels(bias, images), out=out)


def gradient(
    grad: Tensor, settings: Settings, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The output's gradient in channels-last, in any `out`, and the bias's gradient.

    Without a plan, the first keeps its format and the second is None.
    """
    is_dense = is_dense_channels_last(grad)
    arguments = {"grad0": grad} | ({"a_grad": out} if is_dense or out is not None else {})
    is_served = (is_dense or grad.is_contiguous()) and (out is None or is_dense_channels_last(out))
    if found := is_served and _run(grad, settings, arguments):
        return grad if found["a_grad"] is None else found["a_grad"], found["b_grad"]
    return grad if out is None else out.copy_(grad), None


class BiasCopyEpilogue(Op):
    """The bias of a CUDA graph's result, added in the copy that replay makes anyway.

    Its operands are the images and the bias. Its output lacks the bias until `copy_out`.
    """

    def __init__(self, bias: Tensor, settings: Settings) -> None:
        self._settings = settings
        self._bias = bias.detach().clone()  # the graph may go on to change it
        self._bias_grad = torch.empty_like(self._bias)
        self.tensors: tuple[Tensor, ...] = self._bias, self._bias_grad

    def copy_out(self, target: Tensor, result: Tensor) -> None:
        add(result, self._bias, self._settings, target)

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
        grad, bias_grad = gradient(grad, self._settings, out)
        return grad, channel_sum(grad) if bias_grad is None else bias_grad
