"""The convolution's problem, as `record`, `plan_for` and manifests show it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..._kernels.layout import as_dense, is_channels_last
from ..._planning.encoding import Fields
from ..._planning.problem import Choice, Problem
from ..._runtime.plan import Run
from ..epilogue import Window
from ..memo import problem_for
from . import rules

Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""From input, weight and bias to the output. Autograd differentiates it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvForward(Problem[Convolve]):
    op, pattern = "resnet_unit", "conv"

    window: Window

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.window.output_shape(self.shape)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.window.filters, self.channels // self.window.groups, *self.window.size

    def own_fields(self) -> Fields:
        return {"convolution": self.window.fields()}

    def torch_only(self) -> Choice:
        # cuDNN's `genstats` would save the norm a pass, but it sums uncentred squares.
        return Choice("torch", "cuDNN's fused sums would lose the variance of offset data")


@dataclass(frozen=True, eq=False, kw_only=True)
class GemmProblem(Problem[Run]):
    def torch_only(self) -> Choice | None:
        """A manifest may list it for a GPU on which no call poses it."""
        if self.device.type == "cuda" and not rules.has_products(self.device):
            return Choice("torch", "the kernels' matrix products cannot run on this GPU")
        return super().torch_only()


def describe(input: Tensor, window: Window) -> tuple[ConvForward, Tensor]:
    """The problem, and the input made dense."""
    channels_last = is_channels_last(input)
    return problem_for(ConvForward, as_dense(input, channels_last), channels_last, window=window)
