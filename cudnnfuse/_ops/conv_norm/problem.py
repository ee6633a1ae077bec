"""The op's two problems. Each declares its epilogue once, for all three backends."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._ir import Expr, fma, gradients
from ..._ir.activations import IDENTITY, SLOPE, Activation
from ..._kernels.gemm.epilogue import (
    ACCUMULATOR,
    LOW_PART,
    SCALE,
    SECOND_SHIFT,
    SHIFT,
    GemmEpilogue,
    Operand,
)
from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..common.epilogue import Epilogue, Window
from ..common.operands import Norm
from ..conv.problem import GemmProblem, WindowProblem
from .split import join

POINTWISE = Window((1, 1), (1, 1), (0, 0))

MASK = Operand("mask", torch.bool)
_SAMPLE_SCALE = Operand("sample_scale", layout="per_sample").load()
_SLOPES = Operand("slopes", layout="per_channel").load()
_SHORTCUT_SCALE = Operand("shortcut_scale", layout="per_channel").load()

Named = dict[str, Any]
"""The tensors of an epilogue's operands, by their names."""


class Branch(NamedTuple):
    """`norm(conv(input, weight, bias))`. Plans get a norm whose statistics are fixed."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    norm: Norm


class Results(NamedTuple):
    output: Tensor
    second_output: Tensor | None
    mask: Tensor | None
    saved_conv: Tensor | None
    coefficients: Tensor  # each norm's scale and then its shift


class Gradients(NamedTuple):
    preactivation_grad: Tensor | None = None  # also the residual's, or the shortcut convolution's
    scaled_grad: Tensor | None = None  # that times the frozen norm's scale and the sample's
    summed_grad: Tensor | None = None  # the sum of the incoming gradients
    slopes_grad: Tensor | None = None
    bias_grad: Tensor | None = None  # the convolution's, if the same pass has summed it

    def of_branch(self, index: int) -> Any:
        return self.preactivation_grad if index or self.scaled_grad is None else self.scaled_grad


def is_pointwise(window: Window) -> bool:
    return (window.size, window.padding, window.groups) == ((1, 1), (0, 0), 1)


def dtype_name(dtype: torch.dtype | None) -> object:
    return "split_float32" if dtype == LOW_PART else dtype and str(dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvNormProblem(GemmProblem[Run]):
    op, is_tunable = "conv_norm_act", True

    activation: Activation = IDENTITY
    learned_slope: bool = False
    sample_scale: bool = False
    concat: bool = False  # the first output, or its gradient, is a slice of a concatenation
    factor: int = 1  # by which forward's residual is upsampled, or backward's last gradient strided

    @abstractmethod
    def epilogue(self, conv: Expr = ACCUMULATOR) -> GemmEpilogue:
        """`conv` stands for the convolution's result."""

    @cached_property
    def has_mask(self) -> bool:
        """True if one bit for each element describes the activation's gradient."""
        return self.activation.row.passes is not None and not self.learned_slope

    @property
    def needs_preactivation(self) -> bool:
        return not self.has_mask and self.activation != IDENTITY

    @property
    def stored_conv(self) -> Expr:
        """The convolution's output, where it comes from memory and not from the GEMM."""
        return Operand("conv", self.dtype).load()

    @property
    def _slope(self) -> Expr:
        return _SLOPES if self.learned_slope else SLOPE

    def _steps(self, adds: bool = False, post_add: bool = False) -> Epilogue:
        residual: Literal["plain"] | None = "plain" if adds else None
        return Epilogue(
            residual, self.activation, post_add=post_add, learned_slope=self.learned_slope
        )

    def rule(self) -> Choice:
        return Choice("cuda", "the kernel is as fast, and cuDNN compiles for a second a shape")

    def _fields(self, **own: object) -> Fields:
        own |= {"sample_scale": self.sample_scale, "concat": self.concat}
        return self._steps().fields() | {key: value for key, value in own.items() if value}


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvNormForward(
    WindowProblem[Callable[[tuple[Branch, ...], Named], Results]],
    ConvNormProblem[Callable[[tuple[Branch, ...], Named], Results]],
):
    """`activation(sample_scale * norm(conv(input)) + residual or shortcut)`"""

    outputs: tuple[torch.dtype, ...]  # the result is stored once in each
    shortcut_channels: int = 0  # of a second branch, whose convolution is 1x1 with stride 1
    residual: torch.dtype | None = None  # LOW_PART if it comes as a high and a low part
    post_add: bool = False  # the residual is added after the activation
    saves: Literal["mask", "convolution"] | None = None  # for backward

    def preactivation(self, conv: Expr) -> Expr:
        if self.shortcut_channels:
            shift = SHIFT * _SAMPLE_SCALE if self.sample_scale else SHIFT
            return fma(conv, SCALE, shift + SECOND_SHIFT)
        value = fma(conv, SCALE, SHIFT)
        value = value * _SAMPLE_SCALE if self.sample_scale else value
        return value if self.post_add else self._plus_residual(value)

    def _plus_residual(self, value: Expr) -> Expr:
        if self.residual is None:
            return value
        residual = Operand("residual", self.residual, "upsampled" if self.factor > 1 else "dense")
        if self.residual != LOW_PART:
            return value + residual.load()
        high, low = residual._replace(dtype=self.dtype), residual._replace(name="residual_low")
        return value + join(high.load(), low.load())

    def epilogue(self, conv: Expr = ACCUMULATOR) -> GemmEpilogue:
        value, passes = self.preactivation(conv), self.activation.row.passes
        result = self.activation(value, self._slope)
        result = self._plus_residual(result) if self.post_add else result
        stores = {MASK: passes(value)} if passes and self.saves == "mask" else {}
        stores[Operand("output", self.outputs[0], "pitched" if self.concat else "dense")] = result
        stores |= {Operand("second_output", dtype): result for dtype in self.outputs[1:]}
        return GemmEpilogue(stores)

    @cached_property
    def pattern(self) -> str:
        words = ["conv"] + ["bn"] * (self.factor == 1)  # a pyramid's lateral has no norm
        words += ["mul"] * self.sample_scale + ["conv", "bn"] * bool(self.shortcut_channels)
        adds = bool(self.residual or self.shortcut_channels) and not self.post_add
        return "+".join(words + self._steps(adds, self.post_add).words() + ["cat"] * self.concat)

    @property
    def reserve_bytes(self) -> int:
        bits = {None: 0, "mask": 1, "convolution": 16}[self.saves]
        return bits * math.prod(self.output_shape) // 8

    def own_fields(self) -> Fields:
        return super().own_fields() | self._fields(
            shortcut_channels=self.shortcut_channels,
            residual=dtype_name(self.residual),
            residual_position=self.post_add and "after_activation",
            upsample=self.factor > 1 and self.factor,
            outputs=self.outputs != (self.dtype,) and list(map(dtype_name, self.outputs)),
            saves=self.saves,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvNormBackward(ConvNormProblem[Callable[[Named], Gradients]]):
    """From the gradients of forward's result, whose shape it has, back through the activation.

    Besides the epilogue's operands, a plan takes forward's "scale_and_shift", and the "input" and
    "weight" of any GEMM. For a consumer convolution, that input is its output's gradient.
    """

    direction = "backward"

    gradients: tuple[torch.dtype, ...] = ()  # one for each output that has one
    consumer_filters: int = 0  # of a 1x1 convolution of the result, whose input gradient is added
    input_channels: int = 0  # of forward's convolution, if that is computed again and was not saved
    frozen_norms: int = 0  # the gradient is multiplied by each one's scale
    preactivation_gradient: torch.dtype | None = None
    summed_gradient: torch.dtype | None = None  # for a residual that was added after the activation

    @property
    def k_size(self) -> int:
        return self.consumer_filters or self.input_channels

    @property
    def is_scaled(self) -> bool:
        return bool(self.frozen_norms or self.sample_scale)

    @property
    def reads_coefficients(self) -> bool:
        return bool(self.frozen_norms) or self.needs_preactivation

    @property
    def incoming(self) -> list[Operand]:
        operands = list(map(Operand, ("grad", "second_grad"), self.gradients))
        if self.concat:
            operands[0] = operands[0]._replace(layout="pitched")
        if self.factor > 1:
            operands[-1] = operands[-1]._replace(layout="strided")
        return operands

    def preactivation(self, conv: Expr = ACCUMULATOR) -> Expr:
        return fma(conv if self.input_channels else self.stored_conv, SCALE, SHIFT)

    def epilogue(self, conv: Expr = ACCUMULATOR) -> GemmEpilogue:
        terms = [each.load() for each in self.incoming] + [conv] * bool(self.consumer_filters)
        grad = total = sum(terms[1:], terms[0])
        value, slope = self.preactivation(conv), self._slope
        if self.has_mask:
            grad = self.activation.masked(total, MASK.load(), slope)
        elif self.needs_preactivation:
            grad = self.activation.backward(total, value, slope)
        stores = {}
        if self.summed_gradient:
            stores[Operand("summed_grad", self.summed_gradient)] = total
        if self.preactivation_gradient:
            own = grad * _SHORTCUT_SCALE if self.frozen_norms == 2 else grad
            stores[Operand("preactivation_grad", self.preactivation_gradient)] = own
        if scales := [SCALE] * bool(self.frozen_norms) + [_SAMPLE_SCALE] * self.sample_scale:
            stores[Operand("scaled_grad", self.dtype)] = math.prod(scales, start=grad)
        learned = [_SLOPES] * self.learned_slope
        return GemmEpilogue(stores, tuple(gradients(self.activation(value, slope), total, learned)))

    @cached_property
    def pattern(self) -> str:
        steps = self._steps(len(self.gradients) + bool(self.consumer_filters) > 1).words()
        return "+".join(["conv"] * bool(self.k_size) + steps + ["scale"] * self.is_scaled)

    @property
    def reserve_bytes(self) -> int:
        reads_conv = self.needs_preactivation and not self.input_channels
        return (16 if reads_conv else self.has_mask) * self.numel // 8

    def own_fields(self) -> Fields:
        return self._fields(
            gradients=list(map(dtype_name, self.gradients)),
            gradient_stride=self.factor > 1 and self.factor,
            consumer_filters=self.consumer_filters,
            input_channels=self.input_channels,
            frozen_norms=self.frozen_norms,
            preactivation_gradient=dtype_name(self.preactivation_gradient),
            summed_gradient=dtype_name(self.summed_gradient),
        )
