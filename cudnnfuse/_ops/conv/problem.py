"""The bases of the problems that hold a convolution, and the problem of torch's own."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor

from ..._kernels.gemm.launch import Kernels
from ..._kernels.layout import as_dense, is_channels_last
from ..._planning.encoding import Fields
from ..._planning.problem import Choice, Problem
from ..._runtime import BuildOptions, Plan, Refusal
from ..._runtime.plan import Run
from ..common.epilogue import Window
from ..common.memo import problem_for
from . import rules


@dataclass(frozen=True, eq=False, kw_only=True)
class WindowProblem(Problem[Run]):
    window: Window

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return self.window.output_shape(self.shape)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.window.filters, self.channels // self.window.groups, *self.window.size

    def own_fields(self) -> Fields:
        return {"convolution": self.window.fields()}


class GemmProblem(Problem[Run]):
    def torch_only(self) -> Choice | None:
        """A manifest may list the problem even on a GPU where no call would use it."""
        if self.device.type == "cuda" and not rules.has_gemm_kernels(self.device):
            return Choice("torch", "the GEMM kernels cannot run on this GPU")
        return super().torch_only()


class KernelOnlyProblem(GemmProblem[Run]):
    """A problem for which cuDNN has no graph. Its methods are the other two backends."""

    cudnn_refusal: ClassVar[str]

    @abstractmethod
    def cuda_plan(self, kernels: Kernels) -> Plan[Run]: ...

    @abstractmethod
    def reference(self, *operands: Any, **named: Any) -> Any: ...

    def backend(self, name: str) -> Any:
        def build(_: object, options: BuildOptions) -> Plan[Any]:
            if name == "cudnn":
                raise Refusal(self.cudnn_refusal)
            if name == "torch":
                return Plan(self.reference)
            return self.cuda_plan(Kernels(self, options))

        return SimpleNamespace(forward=build, backward=build)


@dataclass(frozen=True, eq=False, kw_only=True)
class PointwiseProblem(KernelOnlyProblem[Run]):
    """A 1x1 convolution with something fused into it."""

    filters: int

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.filters, *self.shape[2:]

    def rule(self) -> Choice:
        return Choice("cuda", "only the kernels fuse this pattern")

    def own_fields(self) -> Fields:
        return {"filters": self.filters}


class ConvForward(WindowProblem[Callable[[Tensor, Tensor, Tensor | None], Tensor]]):
    """The convolution of `resnet_unit`, which `record`, `plan_for` and manifests show.

    Its plan is torch's convolution of the input, the weight and the bias.
    """

    op, pattern = "resnet_unit", "conv"

    def torch_only(self) -> Choice:
        # cuDNN's `genstats` would save the norm a pass, but it sums uncentred squares.
        return Choice("torch", "cuDNN's fused sums would lose the variance of offset data")

    def backend(self, name: str) -> Any:
        return SimpleNamespace(forward=lambda *_: Plan(self.window.convolve))


def describe(input: Tensor, window: Window) -> tuple[ConvForward, Tensor]:
    """The problem, and the input made dense."""
    channels_last = is_channels_last(input)
    return problem_for(ConvForward, as_dense(input, channels_last), channels_last, window=window)
