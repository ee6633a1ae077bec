"""The stem's two problems.

The images are *packed*: cast, padded, and filled up so that a stride is a chunk long. A line of a
window is then a run of whole chunks, and the convolution is one matrix product that reads its
windows in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from ..._kernels.gemm.matrices import CHUNK
from ..._planning.encoding import Fields
from ..._planning.problem import Choice
from ..._runtime.plan import Run
from ..conv.problem import GemmProblem
from ..epilogue import Window

CHANNELS = 4
MAX_SIZES = {(1, 1): 3, (2, 2): 16}  # by stride

Convolve = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the images, of any strides, and the weight, to the output and the packed images."""

WeightGradient = Callable[[Tensor, Tensor], Tensor]
"""From the output's gradient and the packed images."""


def is_stem(channels: int, window: Window) -> bool:
    return (
        channels <= CHANNELS
        and (window.dilation, window.groups) == ((1, 1), 1)
        and max(window.size) <= MAX_SIZES.get(window.stride, 0)
        and window.filters % CHUNK == 0
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class StemProblem(GemmProblem[Run]):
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
        """A window of the packed images. Its width is whole strides."""
        (height, width), stride = self.window.size, self.window.stride[0]
        return height, width + -width % stride, CHUNK // stride

    @cached_property
    def packed_shape(self) -> tuple[int, ...]:
        """(N, H, W, C)"""
        batch, _, down, across = self.output_shape
        (height, width, channels), stride = self.taps_shape, self.window.stride[0]
        return batch, stride * (down - 1) + height, stride * (across - 1) + width, channels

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
