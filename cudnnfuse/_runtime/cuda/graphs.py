"""Stream capture and graph launch through the driver.

`torch.cuda.CUDAGraph` is not used, for two reasons. It puts the default random generator into
capture mode for every thread. And it allocates from a private pool, which torch's allocator cannot
free when it runs out of memory.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._torch_private import current_stream
from .driver import checked, gpu
from .libraries import driver


class Executable:
    """An instantiated graph. It may be dropped while a launch is still running."""

    def __init__(self, device: torch.device, graph: Any) -> None:
        api, self._gpu = driver(), gpu(device)
        # Without this flag a graph in which a library allocates could be launched only once.
        flags = api.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
        self._handle = checked(api.cuGraphInstantiate(graph, int(flags)))
        weakref.finalize(self, api.cuGraphExecDestroy, self._handle).atexit = False

    def __call__(self) -> None:
        """Launch it on torch's current stream."""
        with self._gpu.current():
            checked(driver().cuGraphLaunch(self._handle, current_stream(self._gpu.index)))


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """A finaliser that runs during a capture, such as an old graph's, may invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def begin_capture(stream: torch.cuda.Stream) -> None:
    """The mode is relaxed because torch's allocator, unaware of the capture, queries events."""
    mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with gpu(stream.device).current():
        checked(driver().cuStreamBeginCapture(stream.cuda_stream, mode))


def end_capture(stream: torch.cuda.Stream) -> Executable:
    api = driver()
    with gpu(stream.device).current():
        graph = checked(api.cuStreamEndCapture(stream.cuda_stream))
        try:
            return Executable(stream.device, graph)
        finally:
            api.cuGraphDestroy(graph)


def abandon_capture(stream: torch.cuda.Stream) -> None:
    """Leave the stream outside any capture, whether its capture is valid, broken or over."""
    api = driver()
    with gpu(stream.device).current():
        status, graph = api.cuStreamEndCapture(stream.cuda_stream)
        if not status:
            api.cuGraphDestroy(graph)
