"""The unit's two problems, and the signatures of their plans.

Data is channels-last and 16-bit, or *wide*: fp32, as a frozen norm written by hand leaves it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..conv.problem import GemmProblem
from ..epilogue import IDENTITY, Activation, Epilogue, Window
from ..operands import Norm
from .halves import Halves

Width = Literal["narrow", "wide"]
Residual = Literal["narrow", "wide", "halves"]
Outputs = Literal["narrow", "wide", "both", "halves"]

POINTWISE = Window((1, 1), (1, 1), (0, 0))


class Branch(NamedTuple):
    """`norm(conv(input, weight, bias))`. Plans get a norm that is fixed."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    norm: Norm


class Results(NamedTuple):
    narrow: Tensor | None
    wide: Tensor | None  # or the remainder, of which `narrow` is the other half
    mask: Tensor | None
    scale: Tensor  # each norm's, one after the other


Convolve = Callable[[tuple[Branch, ...], Tensor | Halves | None, Tensor | None], Results]
"""From the branches, the residual and an fp32 scale for each sample."""


class Incoming(NamedTuple):
    """The gradients of a unit's result, by way of its readers."""

    first: Tensor | None = None
    second: Tensor | None = None
    follower: tuple[Tensor, Tensor] | None = None  # of a 1x1 convolution's output, and its weight


class Gate(NamedTuple):
    """What backward knows of forward: the mask, or a branch to compute again."""

    mask: Tensor | None = None
    branch: Branch | None = None
    scale: Tensor | None = None  # one after the other, if there are two
    sample_scale: Tensor | None = None


Gradient = Callable[[Incoming, Gate], tuple[Tensor | None, Tensor | None]]
"""The gradient ahead of the activation, and in 16 bits that times the gate's scales."""


def is_pointwise(window: Window) -> bool:
    return (window.size, window.padding, window.groups) == ((1, 1), (0, 0), 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitProblem(GemmProblem[Run]):
    op, is_tunable = "conv_norm_act", True

    activation: Activation = IDENTITY
    sample_scale: bool = False

    def rule(self) -> Choice:
        return Choice("cuda", "the kernel is as fast, and cuDNN compiles for a second a shape")

    def _fields(self, **others: Any) -> Fields:
        others["sample_scale"] = self.sample_scale
        given = {key: value for key, value in others.items() if value}
        return Epilogue(activation=self.activation).fields() | given


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitForward(UnitProblem[Convolve]):
    window: Window
    projection: int = 0  # the channels of a second branch, whose convolution is 1x1 of stride 1
    residual: Residual | None = None
    spread: int = 1  # each of the residual's pixels is repeated so often, down and across
    outputs: Outputs = "narrow"
    mask: bool = False

    @property
    def pattern(self) -> str:
        norms = ["conv"] + ["bn"] * (self.spread == 1)  # a pyramid's lateral has no norm
        norms += ["mul"] * self.sample_scale + ["conv", "bn"] * bool(self.projection)
        residual: Any = "plain" if self.residual or self.projection else None
        return "+".join(norms + Epilogue(residual, self.activation).words())

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return self.window.output_shape(self.shape)

    @property
    def residual_shape(self) -> tuple[int, ...]:
        return *self.output_shape[:2], *(side // self.spread for side in self.output_shape[2:])

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.window.filters, self.channels // self.window.groups, *self.window.size

    @cached_property
    def branches(self) -> list[tuple[Window, tuple[int, ...], tuple[int, ...]]]:
        """Each one's window, and the shapes of its input and its weight."""
        (batch, filters, *sides), channels = self.output_shape, self.projection
        shapes = (batch, channels, *sides), (filters, channels, 1, 1)
        second = [(POINTWISE._replace(filters=filters), *shapes)] * bool(channels)
        return [(self.window, self.shape, self.weight_shape), *second]

    @property
    def reserve_bytes(self) -> int:
        return self.mask * math.prod(self.output_shape) // 8

    def own_fields(self) -> Fields:
        return self._fields(
            convolution=self.window.fields(),
            projection=self.projection,
            residual=self.residual,
            spread=self.spread > 1 and self.spread,
            outputs=self.outputs != "narrow" and self.outputs,
            mask=self.mask,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitBackward(UnitProblem[Gradient]):
    """Its shape is that of forward's result."""

    direction = "backward"

    first: bool = False
    second: Width | None = None
    spread: int = 1  # the second gradient has only every so many pixels
    follower: int = 0  # its filters
    recomputes: int = 0  # the channels of the branch, for an activation that no mask describes
    gated: Width | None = "narrow"
    channel_scale: bool = False
    second_scale: bool = False  # on the gated result, which goes to a frozen projection

    @property
    def pattern(self) -> str:
        terms = self.first + bool(self.second) + bool(self.follower)
        convolves = bool(self.follower or self.recomputes)
        steps = Epilogue("plain" if terms > 1 else None, self.activation).words()
        return "+".join(["conv"] * convolves + steps + ["scale"] * self.is_scaled)

    @property
    def is_scaled(self) -> bool:
        return self.channel_scale or self.sample_scale

    @property
    def has_mask(self) -> bool:
        return self.activation.row.passes is not None

    @property
    def reserve_bytes(self) -> int:
        return self.has_mask * self.numel // 8

    @property
    def second_shape(self) -> tuple[int, ...]:
        return *self.shape[:2], *(-(-side // self.spread) for side in self.shape[2:])

    def with_channels(self, channels: int) -> tuple[int, ...]:
        return self.shape[0], channels, *self.shape[2:]

    def own_fields(self) -> Fields:
        return self._fields(
            first=self.first,
            second=self.second,
            spread=self.spread > 1 and self.spread,
            follower=self.follower,
            recomputes=self.recomputes,
            gated=self.gated,
            channel_scale=self.channel_scale,
            second_scale=self.second_scale,
        )
