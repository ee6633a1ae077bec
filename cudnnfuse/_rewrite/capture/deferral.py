"""Lets a rare call of a running job run as stock, because a trace for it would never be repaid.

The choice depends on counts and not on times, so that two runs of a job give the same bits.
"""

from collections import Counter, deque
from collections.abc import Hashable

import torch
from torch import nn

from ..._planning.report import recordings
from ..._torch_private import has_saved_tensor_hooks, is_inside_backward
from ..replay import memory

MIN_OPERATIONS = 64  # a smaller function is traced in a fraction of a second
STEADY_CALLS = 16  # without a trace; a job that has made these is no longer starting
MAX_RARE_CALLS, WINDOW = 3, 64  # what comes more often in so many calls is the job's new normal
MAX_VALIDATION_CALLS = 256  # by then, running as stock has cost about as much as a trace
STOCK_OVER_FUSED = 3  # a generous bound on the ratio of their memory


class Deferral:
    """It belongs to one fused model, which counts its calls here."""

    def __init__(self) -> None:
        self.calls = self._last_trace = 0
        self._rare: deque[int] = deque(maxlen=MAX_RARE_CALLS)
        self._validations: Counter[Hashable] = Counter()

    def note_trace(self) -> None:
        self._last_trace = self.calls

    def defers(self, module: nn.Module, operations: int, validation: Hashable | None) -> bool:
        """For a call that no trace fits. `validation` is its mode, if it is a first validation."""
        is_steady = self.calls - self._last_trace >= STEADY_CALLS
        # A checkpoint must recompute as it computed, and `record` asks what the fused model runs.
        is_bound = has_saved_tensor_hooks() or is_inside_backward() or recordings.open
        if operations < MIN_OPERATIONS or not is_steady or is_bound:
            return False
        if validation is not None:
            self._validations[validation] += 1
            return self._validations[validation] <= MAX_VALIDATION_CALLS
        is_rare = len(self._rare) < MAX_RARE_CALLS or self.calls - self._rare[0] > WINDOW
        self._rare.append(self.calls)
        return is_rare and not (torch.is_grad_enabled() and _may_run_out_of_memory(module))


def _may_run_out_of_memory(module: nn.Module) -> bool:
    """A batch may fit only because the model is fused."""
    devices = {each.device for each in module.parameters() if each.is_cuda}
    needs = ((STOCK_OVER_FUSED * torch.cuda.memory_reserved(x), x) for x in devices)
    return any(nbytes > memory.capacity(device) for nbytes, device in needs)
