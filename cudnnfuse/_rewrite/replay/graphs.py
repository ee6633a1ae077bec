"""Captures a block of code as CUDA graphs, with eager steps between them where it must."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..._planning import PlanInfo, report
from ..._runtime import side_stream
from ..._runtime.cuda.graphs import abandon_capture, begin_capture, end_capture
from ..._torch_private import current_stream
from .pool import Pool


class Graph:
    """One CUDA graph, or several, and the random draws that go with them."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.plans: list[PlanInfo] = []
        self.kept: set[object] = set()  # the library plans whose kernels it launches

    def replay(self) -> None:
        for step in self.steps:
            step()
        if report.recordings.open:
            report.note(self.plans)


class Capture:
    def __init__(self, pool: Pool, graph: Graph, side: side_stream.SideStream) -> None:
        self.pool, self._graph, self._side = pool, graph, side

    def begin(self) -> None:
        begin_capture(self.pool.stream)
        self._side.begin()

    def end(self) -> None:
        self._side.join()
        self._graph.steps.append(end_capture(self.pool.stream))

    def insert(self, step: Callable[[], object]) -> None:
        """Each replay calls `step` after the work captured so far, and before what follows."""
        self.end()
        self._graph.steps.append(step)
        self.begin()

    def prepend(self, step: Callable[[], object]) -> None:
        """Each replay calls `step` after the earlier steps, and before the graph now captured."""
        self._graph.steps.append(step)


class _Current(threading.local):
    capture: Capture | None = None


current = _Current()


@contextmanager
def capturing(pool: Pool) -> Iterator[Graph]:
    """Nothing in the block runs on the GPU, so no buffer and no random state changes.

    The pool's stream must be the current one.
    """

    def is_captured() -> bool:
        return current_stream(pool.device.index) in (pool.stream.cuda_stream, pool.side.cuda_stream)

    graph = Graph()
    with report.diverted(is_captured) as plans, side_stream.opened(pool.device, pool.side) as side:
        try:
            current.capture = capture = Capture(pool, graph, side)
            capture.begin()
            yield graph
            capture.end()
        except BaseException:
            with suppress(RuntimeError):  # it fails if the capture is invalid already
                side.join()
            abandon_capture(pool.stream)
            raise
        finally:
            current.capture = None
    graph.kept = side.kept
    graph.plans = [replace(plan, replayed=True) for plan in plans]
