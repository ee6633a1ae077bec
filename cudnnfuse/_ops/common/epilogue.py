"""The optional steps that end an op, and their forms in patterns and in stored files.

`pool(activation(sample_scale * value + residual) + post_add)`
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._planning.encoding import Fields
from .operands import Source

Residual = Literal["plain"] | Source
"""What is added before the activation: a tensor as it is, or one with a norm of its own."""

MAX_WINDOW_PIXELS = 256  # The tap that holds a window's maximum is kept in one byte.

_backward = torch.ops.aten.convolution_backward.default


class Window(NamedTuple):
    """A sliding window over height and width: a max-pool's, or a convolution's.

    That of a bare convolution may have a third axis, for depth, before the other two.
    """

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int] = (1, 1)
    filters: int = 0  # a convolution's output channels
    groups: int = 1

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        batch, channels, *sides = shape
        axes = zip(sides, self.size, self.stride, self.padding, self.dilation, strict=True)
        return (
            batch,
            self.filters or channels,
            *(
                (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1
                for side, size, stride, padding, dilation in axes
            ),
        )

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Torch's convolution."""
        _, stride, padding, dilation, _, groups = self
        function = torch.conv2d if len(stride) == 2 else torch.conv3d
        return function(input, weight, bias, stride, padding, dilation, groups)

    def gradients(
        self, grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Torch's gradients of the input, the weight and the bias, where `needs` says so."""
        _, stride, padding, dilation, filters, groups = self
        geometry = stride, padding, dilation, False, (0,) * len(stride), groups
        found: Sequence[Tensor] = _backward(grad, input, weight, [filters], *geometry, needs)
        return found

    def fields(self) -> Fields:
        items = list(self._asdict().items())[: None if self.filters else 3]
        return {key: list(value) if isinstance(value, tuple) else value for key, value in items}

    def tiles(self, shape: Sequence[int]) -> bool:
        """True if every pixel lies in exactly one window."""
        is_even = all(side % size == 0 for side, size in zip(shape[2:], self.size, strict=True))
        return is_even and self.size == self.stride and self.padding == (0, 0)


class Epilogue(NamedTuple):
    residual: Residual | None = None
    activation: Activation = IDENTITY
    pool: Window | None = None
    sample_scale: bool = False
    post_add: bool = False  # there is then no residual, and plans take the addend in its place
    learned_slope: bool = False

    @property
    def has_steps(self) -> bool:
        return self.sample_scale or self.post_add or self.learned_slope

    @property
    def adds(self) -> bool:
        return self.residual is not None or self.post_add

    def words(self) -> list[str]:
        steps = (
            (self.residual, "add"),
            (self.activation != IDENTITY, "prelu" if self.learned_slope else self.activation.word),
            (self.post_add, "add"),
            (self.pool, "maxpool"),
        )
        return [word for is_present, word in steps if is_present]

    def fields(self) -> Fields:
        name, slope = self.activation
        fields = {
            "activation": "none" if name == "identity" else name,
            "slope": None if self.activation.row.slope is None else slope,
            "residual": self.residual,
            "max_pool": self.pool and self.pool.fields(),
            "sample_scale": self.sample_scale or None,
        }
        if self.learned_slope:
            fields |= {"activation": "prelu", "slope": None}
        if self.post_add:
            fields |= {"residual": "plain", "residual_position": "after_activation"}
        return {key: value for key, value in fields.items() if value is not None}
