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
from .rules import AMPERE

PassType = type[Fprop | Dgrad | Wgrad]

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
    """For channels-last data. A setting can make torch run a depthwise one without cuDNN."""
    is_depthwise = window.groups > 1 and window.groups == shape[1]
    return len(shape) == 4 and not is_depthwise and _is_available(device)


@cache
def _is_available(device: torch.device) -> bool:
    if not is_nvidia(device) or any(map(os.environ.get, _TORCH_VARIABLES)):
        return False
    version = descriptors.version()
    is_known = version is not None and version <= convolution.NEWEST_VERSION
    # On an older GPU, torch keeps bf16 away from cuDNN.
    return is_known and torch.cuda.get_device_capability(device) >= AMPERE


def count_call(shape: Sequence[int], window: Window) -> int:
    """The number of earlier calls. Layers of one geometry share a count, as they share plans."""
    return next(_calls(shape, window))


@lru_cache(MAX_REMEMBERED)
def _calls(shape: Sequence[int], window: Window) -> Iterator[int]:
    return count()


class HeuristicConvolution:
    """Each pass is planned at its first call. If that fails, torch's call runs it."""

    def __init__(self, problem: Fprop) -> None:
        self.problem, self._index = problem, problem.device.index
        self._plans: dict[PassType, ConvolutionPlan | None] = {}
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

    def _run(self, kind: PassType, first: Tensor, second: Tensor) -> Tensor:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self._run(kind, first, second)
        problem, dense = self.problem, (as_dense(first, True), as_dense(second, True))
        if _are_readable(*dense) and self._plan(kind):
            tensors = *dense, Gpu.empty(*problem.layouts[kind.result], problem.dtype)
            if recorder := current_recorder():
                if not recorder.skips_launches:
                    with recorder.paused():
                        self._write(kind, tensors)
                    recorder.note_call(self._write, kind, tensors)
                return tensors[-1]
            if self._execute(kind, tensors):
                return tensors[-1]
            del tensors  # Torch's call may need that memory.
        return self._in_torch(kind, *dense)

    def _plan(self, kind: PassType) -> ConvolutionPlan | None:
        if kind not in self._plans:
            # Torch excludes the engines that have these notes.
            problem, notes = self.problem, [NumericalNote.DOWN_CONVERT_INPUTS]
            if problem.deterministic:
                notes.append(NumericalNote.NONDETERMINISTIC)
            if problem.dtype == torch.float32 and not problem.tf32:
                notes.append(NumericalNote.TENSOR_CORE)
            shared = self._convolution
            self._plans[kind] = shared.plan(kind.pattern, self._index, notes) if shared else None
        return self._plans[kind]

    def _execute(self, kind: PassType, tensors: Sequence[Tensor]) -> bool:
        """`tensors` has the two operands, and then the result. A plan that fails is dropped."""
        plan = self._plans[kind]
        if plan and plan.execute(*map(Tensor.data_ptr, _BY_NAME[kind](tensors))):
            return True
        self._plans[kind] = None
        return False

    def _write(self, kind: PassType, tensors: Sequence[Tensor]) -> None:
        """For a launch list, which has allocated the result, and may give other operands."""
        first, second, result = tensors
        if not (_are_readable(first, second) and self._execute(kind, tensors)):
            result.copy_(self._in_torch(kind, first, second))

    def _in_torch(self, kind: PassType, first: Tensor, second: Tensor) -> Tensor:
        return in_torch(kind(**self.problem.values()), first, second)


def _are_readable(first: Tensor, second: Tensor) -> bool:
    is_aligned = (first.data_ptr() | second.data_ptr()) % convolution.ALIGNMENT == 0
    return is_aligned and not (first.is_neg() or second.is_neg())
