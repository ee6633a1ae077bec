"""The stem's two problems.

The images are *packed*: cast, padded, and filled up to four channels. A line of a window is then a
run of whole chunks, and the convolution is one matrix product that reads its windows in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..epilogue import Window
from ..matrix.images import CHUNK
from ..matrix.problem import MatrixProblem

CHANNELS, MAX_SIZE = 4, 16

Convolve = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the images, of any strides, and the weight, to the output and the packed images."""

WeightGradient = Callable[[Tensor, Tensor], Tensor]
"""From the output's gradient and the packed images."""


def is_stem(channels: int, window: Window) -> bool:
    return (
        channels <= CHANNELS
        and (window.stride, window.dilation, window.groups) == ((2, 2), (1, 1), 1)
        and max(window.size) <= MAX_SIZE
        and window.filters % CHUNK == 0
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class StemProblem(MatrixProblem[Run]):
    op, pattern = "stem", "conv"

    window: Window
    wide: bool = False  # the images are fp32

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return self.window.output_shape(self.shape)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.window.filters, self.channels, *self.window.size

    @property
    def taps_shape(self) -> tuple[int, int, int]:
        """A window of the packed images. Its width is even."""
        height, width = self.window.size
        return height, width + width % 2, CHANNELS

    @cached_property
    def packed_shape(self) -> tuple[int, ...]:
        """(N, H, W, 4)"""
        batch, _, down, across = self.output_shape
        height, width, _ = self.taps_shape
        return batch, 2 * (down - 1) + height, 2 * (across - 1) + width, CHANNELS

    def rule(self) -> Choice:
        return Choice("cuda", "cuDNN is slow on so few channels")

    def own_fields(self) -> Fields:
        return {"convolution": self.window.fields()} | ({"wide": True} if self.wide else {})


@dataclass(frozen=True, eq=False, kw_only=True)
class StemForward(StemProblem[Convolve]):
    def backward(self) -> "StemBackward":
        return StemBackward(**self.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class StemBackward(StemProblem[WeightGradient]):
    direction = "backward"
