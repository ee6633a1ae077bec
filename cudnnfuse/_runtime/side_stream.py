"""A capture's side stream, whose work becomes a branch beside the graph's main chain of kernels.

Torch's allocator knows of one stream for each tensor. So whatever one stream made and the other
reads is held here, until the first has waited for the second.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._torch_private import current_stream

T = TypeVar("T")

MAX_PENDING = 4

_open: list["SideStream"] = []  # there is one capture at a time
_kept_for_good: set[object] = set()


class _Pending(NamedTuple):
    done: Any
    operands: Sequence[Tensor]


class SideStream:
    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device, self._side, self._main = device, stream, torch.cuda.current_stream(device)
        self._start: Any = None
        self._pending: deque[_Pending] = deque()
        self._early: list[object] = []
        self.kept: set[object] = set()  # see `keep_for_capture`

    @staticmethod
    def of(tensor: Tensor) -> "SideStream | None":
        """The side stream of the capture that this thread's work on the tensor is part of."""
        for each in _open:
            is_near = tensor.device == each._device
            if is_near and current_stream(each._device.index) == each._main.cuda_stream:
                return each
        return None

    def begin(self) -> None:
        """Call this first in each graph of a capture."""
        self._start = self.now()

    def join(self) -> None:
        """Call this last in each graph, since a capture cannot end while its streams are forked."""
        while self._pending:
            self._await_oldest()

    def now(self) -> Any:
        return self._main.record_event()

    def early(self, work: Callable[[], T]) -> T:
        """Run work whose operands the graph never writes. The main stream waits for it here."""
        result, done = self._run(work, self._start)
        self._main.wait_event(done)
        self._early.append(result)
        return result

    def late(self, work: Callable[[], T], operands: Sequence[Tensor], ready: Any) -> T:
        """Run work whose result the graph never reads, once the event `ready` has happened."""
        result, done = self._run(work, ready)
        self._pending.append(_Pending(done, operands))
        if len(self._pending) > MAX_PENDING:
            self._await_oldest()
        return result

    def _run(self, work: Callable[[], T], ready: Any) -> tuple[T, Any]:
        self._side.wait_event(ready)
        try:
            with torch.cuda.stream(self._side):
                return work(), self._side.record_event()
        except BaseException:
            self._main.wait_stream(self._side)  # or the capture could not end
            raise

    def _await_oldest(self) -> None:
        self._main.wait_event(self._pending.popleft().done)


@contextmanager
def opened(device: torch.device, stream: torch.cuda.Stream) -> Iterator[SideStream]:
    """Around a capture on the current stream."""
    _open.append(side := SideStream(device, stream))
    try:
        yield side
    finally:
        _open.pop()


def keep_for_capture(plan: object, stream: int) -> None:
    """A CUDA graph holds a library plan's code without owning it, so the plan must outlive it.

    A graph of ours takes the plan along. When a user's graph ends is unknown.
    """
    own = (x.kept for x in _open if stream in (x._main.cuda_stream, x._side.cuda_stream))
    next(own, _kept_for_good).add(plan)


def may_be_late(*parameters: Tensor | None) -> bool:
    """True if their gradients go only to an autograd node that `ends_graph`, and so never runs."""
    return all(
        getattr(each.grad_fn, "ends_graph", False)
        for each in parameters
        if each is not None and each.requires_grad
    )
