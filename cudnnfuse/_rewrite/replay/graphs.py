"""CUDA graphs that share a pool of memory, captured so that a failure leaves no trace."""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from ..._planning import PlanInfo, report
from ..._runtime import aside
from ..._runtime.cuda.driver import new_stream
from ..._torch_private import abandon_capture

_capturing = threading.Lock()  # torch allows one capture at a time
_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_failed: list[object] = []  # torch's allocators may still call back into these


class Graph:
    def __init__(self) -> None:
        self.native = torch.cuda.CUDAGraph()
        self.plans: list[PlanInfo] = []

    def replay(self) -> None:
        self.native.replay()
        for recording in report.recordings.open:
            recording += self.plans


class Pool:
    """Memory for graphs that never run at the same time, and the streams to capture them on.

    The streams are its own: torch's are shared, so another thread's work could end up in a graph,
    and cuBLAS ties its workspace to the stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._id = device, torch.cuda.graph_pool_handle()
        self._stream, self._side = self._borrowed_stream(), self._borrowed_stream()

    def _borrowed_stream(self) -> torch.cuda.Stream:
        device, spare = self.device, _spare_streams[self.device]
        stream = spare.pop() if spare else torch.cuda.ExternalStream(new_stream(device), device)
        weakref.finalize(self, spare.append, stream)
        return stream

    @contextmanager
    def capturing(self) -> Iterator[Graph]:
        """Nothing in the block runs on the GPU, so no buffer and no random state moves."""
        with _capturing, _without_collection(), torch.cuda.stream(self._stream):
            graph = Graph()
            with report.diverted() as plans:
                _begin(graph, self._id)
                try:
                    with aside.opened(self.device, self._side):
                        yield graph
                finally:
                    self._end(graph)
        graph.plans = [replace(plan, replayed=True) for plan in plans]

    def _end(self, graph: Graph) -> None:
        try:
            graph.native.capture_end()
        except RuntimeError:
            _failed.append(graph.native)
            with suppress(RuntimeError):  # a later torch does this itself
                abandon_capture(self.device.index, self._id)
            # Only a capture that succeeds takes the random generator out of capture mode.
            _begin(trivial := Graph(), None)
            torch.zeros(1, device=self.device)
            trivial.native.capture_end()
            raise

    def blocks_in_use(self) -> dict[int, int]:
        """Sizes by address. Only torch's own allocator tells."""
        is_native = torch.cuda.get_allocator_backend() == "native"
        return {
            block["address"]: block["size"]
            for segment in (torch.cuda.memory_snapshot(self._id) if is_native else ())
            for block in segment["blocks"]
            if block["state"] != "inactive"
        }

    def move_on(self) -> None:
        """Later graphs get other memory."""
        self._id = torch.cuda.graph_pool_handle()


def _begin(graph: Graph, pool: Any) -> None:
    with torch.inference_mode(False):  # the generator's tensors are made now, and kept
        graph.native.capture_begin(pool, capture_error_mode="thread_local")


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting another graph in mid-capture would spoil this one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
