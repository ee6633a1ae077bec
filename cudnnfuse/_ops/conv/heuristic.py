"""A bare convolution whose size keeps changing, on the engine that torch's call would run.

Planning a new size is most of such a step's time in torch. These plans are built about ten times
as fast. They are never stored or tuned, and `record` does not show them.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count
from operator import itemgetter

import torch
from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, as_dense
from ..._planning import Settings
from ..._runtime.cuda.driver import Gpu, is_nvidia
from ..._runtime.cudnn import convolution, descriptors
from ..._runtime.cudnn.convolution import Convolution, ConvolutionPlan, NumericalNote
from ..._runtime.recording import current_recorder
from ..._torch_private import current_device
from ..common.epilogue import Window
from .bare import Dgrad, Fprop, Name, Wgrad, in_torch

Kind = type[Fprop | Dgrad | Wgrad]

# Torch's own autograd node saves the host about 0.1 ms a step, and takes 10 ms longer to plan.
CALLS_TO_REPAY_PLANNING = 100

# With any of these, torch chooses its engines in another way.
_TORCH_VARIABLES = (
    "CUDNN_ERRATA_JSON_FILE",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
    "TORCH_CUDNN_V8_API_DISABLED",
)
_NAMES: tuple[Name, ...] = "input", "weight", "output"
# For each pass, from its operands and its result to the tensors of those names.
_BY_NAME = {
    kind: itemgetter(*map((*kind.operands, kind.result).index, _NAMES))
    for kind in (Fprop, Dgrad, Wgrad)
}


def is_wanted(settings: Settings) -> bool:
    """False under `cudnn.benchmark`, where torch's search beats the heuristics' engine."""
    cudnn = torch.backends.cudnn
    is_allowed = settings.sizes_change and settings.backend in ("auto", "cuda")
    return is_allowed and cudnn.enabled and not cudnn.benchmark


def may_serve(shape: Sequence[int], device: torch.device, window: Window) -> bool:
    """For channels-last data. Torch has kernels of its own for some depthwise convolutions."""
    return len(shape) == 4 and not 1 < window.groups == shape[1] and _is_available(device)


@cache
def _is_available(device: torch.device) -> bool:
    if not is_nvidia(device) or any(map(os.environ.get, _TORCH_VARIABLES)):
        return False
    version = descriptors.version()
    return version is not None and version <= convolution.NEWEST_VERSION


def is_rare(shape: Sequence[int], window: Window) -> bool:
    """Counts a call of such a convolution. False once they would have repaid torch's planning."""
    return next(_calls(shape, window)) < CALLS_TO_REPAY_PLANNING


@lru_cache(MAX_REMEMBERED)
def _calls(shape: Sequence[int], window: Window) -> Iterator[int]:
    return count()


class Passes:
    """Each pass is planned at its first call. If that fails, torch's call runs it."""

    def __init__(self, problem: Fprop) -> None:
        self.problem, self._index = problem, problem.device.index
        self._plans: dict[Kind, ConvolutionPlan | None] = {}
        self._convolution: Convolution | None = None
        _, stride, padding, dilation, *_ = problem.window
        layouts = [problem.layouts[name] for name in _NAMES]
        with suppress(descriptors.CudnnError):
            self._convolution = Convolution(problem.dtype, layouts, stride, padding, dilation)

    def fprop(self, input: Tensor, weight: Tensor) -> Tensor:
        return self._run(Fprop, input, weight)

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self._run(Dgrad, grad, weight)

    def wgrad(self, input: Tensor, grad: Tensor) -> Tensor:
        return self._run(Wgrad, input, grad)

    def _run(self, kind: Kind, first: Tensor, second: Tensor) -> Tensor:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._run(kind, first, second)
        if kind not in self._plans:
            self._plans[kind] = self._plan(kind)
        problem = self.problem
        if self._plans[kind] is None:
            return in_torch(kind(**problem.values()), first, second)
        result = Gpu.empty(*problem.layouts[kind.result], problem.dtype)
        tensors = as_dense(first, True), as_dense(second, True), result
        if (recorder := current_recorder()) is None:
            self._write(kind, tensors)
        elif not recorder.skips_launches:
            with recorder.paused():
                self._write(kind, tensors)
            recorder.note_call(self._write, kind, tensors)
        return result

    def _plan(self, kind: Kind) -> ConvolutionPlan | None:
        """It bars the engines that torch does."""
        problem, barred = self.problem, [NumericalNote.DOWN_CONVERT_INPUTS]
        if problem.deterministic:
            barred.append(NumericalNote.NONDETERMINISTIC)
        if problem.dtype == torch.float32 and not problem.tf32:
            barred.append(NumericalNote.TENSOR_CORE)
        shared = self._convolution
        return shared.plan(kind.pattern, self._index, barred) if shared else None

    def _write(self, kind: Kind, tensors: Sequence[Tensor]) -> None:
        """`tensors` has the two operands, and then the result."""
        plan, (first, second, result) = self._plans[kind], tensors
        if not (plan and plan.execute(*map(Tensor.data_ptr, _BY_NAME[kind](tensors)))):
            result.copy_(in_torch(kind(**self.problem.values()), first, second))
