"""Builds and runs cuDNN's plans for a convolution's passes, with the engines that torch picks.

cuDNN's heuristics finalize each engine configuration that they are asked to list. Torch and the
frontend ask for all of them, which takes about 4 ms, and then use the first. Asking for that one
alone takes about a tenth of the time. The choice must keep following torch's, which is made in
aten/src/ATen/native/cudnn/Conv_v8.cpp.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_int64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..._torch_private import allocate_bytes, current_stream, free_bytes
from ..side_stream import keep_for_capture
from .descriptors import ATTRIBUTES, CudnnError, Descriptors, DescriptorType, check, library, read

ALIGNMENT = 32  # in bytes; torch declares no more than this to the heuristics
# Torch bars faulty engines by cuDNN's version, and `PASSES` knows its list up to this one. With a
# newer cuDNN, torch's call plans everything. Raise it once tests/runtime/test_descriptors.py passes
# on the torch that brings that cuDNN.
NEWEST_VERSION = 92499
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}

_CROSS_CORRELATION, _HEUR_MODE_INSTANT = 1, 0
_CONFIG_COUNTS = 1, 4, 16  # The heuristics are asked for more only if none so far is allowed.
_MAX_NOTES = 32
_UIDS = (c_int64 * 3)(1, 2, 3)  # of the input, the weight and the output, or of their gradients
_PACK_UIDS, _PACK_POINTERS, _PACK_WORKSPACE = (
    ATTRIBUTES[f"VARIANT_PACK_{name}"] for name in ("UNIQUE_IDS", "DATA_POINTERS", "WORKSPACE")
)


class NumericalNote(IntEnum):
    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    NONDETERMINISTIC = 4


class _Pass(NamedTuple):
    kind: DescriptorType
    prefix: str  # of its attributes' names
    tensors: tuple[str, str, str]  # what it calls the input, the weight and the output
    # The engines that torch bars on some GPU or version, each with the major compute capability to
    # which that applies, or with None for all.
    errata: Mapping[int, int | None]


PASSES = {
    "fprop": _Pass(
        DescriptorType.OPERATION_CONVOLUTION_FORWARD,
        "OPERATION_CONVOLUTION_FORWARD",
        ("X", "W", "Y"),
        {5: None, 23: None, 58: 12},
    ),
    "dgrad": _Pass(
        DescriptorType.OPERATION_CONVOLUTION_BACKWARD_DATA,
        "OPERATION_CONVOLUTION_BWD_DATA",
        ("DX", "W", "DY"),
        {23: None, 63: 12},
    ),
    "wgrad": _Pass(
        DescriptorType.OPERATION_CONVOLUTION_BACKWARD_FILTER,
        "OPERATION_CONVOLUTION_BWD_FILTER",
        ("X", "DW", "DY"),
        {63: 12},
    ),
}


class Convolution(Descriptors):
    """What the three passes share. It owns their descriptors too."""

    def __init__(
        self,
        dtype: torch.dtype,
        layouts: Sequence[tuple[Sequence[int], Sequence[int]]],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
    ) -> None:
        """`layouts` has the shape and the strides of the input, the weight and the output."""
        super().__init__()
        self.lock = threading.RLock()  # Not every engine's plan may run on two threads at once.
        self._tensors = [
            self.create(
                DescriptorType.TENSOR,
                TENSOR_UNIQUE_ID=uid,
                TENSOR_DATA_TYPE=DATA_TYPES[dtype],
                TENSOR_BYTE_ALIGNMENT=ALIGNMENT,
                TENSOR_DIMENSIONS=shape,
                TENSOR_STRIDES=strides,
            )
            for uid, (shape, strides) in zip(_UIDS, layouts, strict=True)
        ]
        self._geometry = self.create(
            DescriptorType.CONVOLUTION,
            CONVOLUTION_COMP_TYPE=DATA_TYPES[torch.float32],
            CONVOLUTION_CONV_MODE=_CROSS_CORRELATION,
            CONVOLUTION_SPATIAL_DIMS=len(stride),
            CONVOLUTION_FILTER_STRIDES=stride,
            CONVOLUTION_PRE_PADDINGS=padding,
            CONVOLUTION_POST_PADDINGS=padding,
            CONVOLUTION_DILATIONS=dilation,
        )

    def operation(self, pattern: str) -> int:
        kind, prefix, names, _ = PASSES[pattern]
        values = dict(zip(names, self._tensors, strict=True))
        values |= {"CONV_DESC": self._geometry, "ALPHA": 1, "BETA": 0}
        return self.create(kind, **{f"{prefix}_{name}": x for name, x in values.items()})

    def plan(
        self, pattern: str, index: int, excluded_notes: Collection[NumericalNote]
    ) -> "ConvolutionPlan | None":
        """For the current device, which has this index. None if torch must choose the engine."""
        errata, major = PASSES[pattern].errata, torch.cuda.get_device_capability(index)[0]
        with self.lock, suppress(CudnnError):  # Torch goes on to other engines after an error.
            handle = _thread.handle_for(index)
            for config in self._configs(pattern, handle):
                (engine,) = self.get_descriptors(config, "ENGINECFG_ENGINE", DescriptorType.ENGINE)
                notes = read(engine, "ENGINE_NUMERICAL_NOTE", _MAX_NOTES)
                if not any(note in excluded_notes for note in notes):
                    (number,) = read(engine, "ENGINE_GLOBAL_INDEX")
                    may_be_faulty = number in errata and errata[number] in (None, major)
                    return None if may_be_faulty else ConvolutionPlan(handle, config, self)
        return None

    def _configs(self, pattern: str, handle: "_Handle") -> Iterator[int]:
        """The engine configurations, best guess first."""
        graph = self.create(
            DescriptorType.OPERATIONGRAPH,
            OPERATIONGRAPH_HANDLE=handle.pointer,
            OPERATIONGRAPH_OPS=self.operation(pattern),
        )
        scratch, seen = Descriptors(), 0  # A plan has no more use for the heuristics.
        heuristics = scratch.create(
            DescriptorType.ENGINEHEUR,
            ENGINEHEUR_OPERATION_GRAPH=graph,
            ENGINEHEUR_MODE=_HEUR_MODE_INSTANT,
        )
        for count in _CONFIG_COUNTS:
            configs = self.get_descriptors(
                heuristics, "ENGINEHEUR_RESULTS", DescriptorType.ENGINECFG, count
            )
            yield from configs[seen:]
            seen = len(configs)


class _Handle:
    """It serves one thread at a time."""

    def __init__(self, index: int) -> None:
        self.index, self._api = index, library()
        check(self._api.create_handle(byref(made := c_void_p())))
        assert made.value is not None
        self.pointer, self._stream = made.value, 0
        self._pointers, self._workspace = (c_void_p * 3)(), (c_void_p * 1)()

    def launch(self, plan: int, addresses: list[Any], workspace: int, stream: int) -> None:
        """The variant pack is spelt out, because `Descriptors` would double its cost."""
        api, self._pointers[:], self._workspace[0] = self._api, addresses, workspace
        if stream != self._stream:
            check(api.set_stream(self.pointer, stream))
            self._stream = stream
        check(api.create(DescriptorType.VARIANT_PACK, byref(pack := c_void_p())))
        try:
            check(
                api.set(pack, *_PACK_UIDS, 3, _UIDS)
                or api.set(pack, *_PACK_POINTERS, 3, self._pointers)
                or api.set(pack, *_PACK_WORKSPACE, 1, self._workspace)
                or api.finalize(pack)
                or api.execute(self.pointer, plan, pack)
            )
        finally:
            api.destroy(pack)


class _Thread(threading.local):
    """Each thread has its own handles, as in torch.

    Some engines fork onto streams of the handle's. With a shared handle, one thread's capture would
    take in another thread's launches.
    """

    def __init__(self) -> None:
        self._handles: dict[int, _Handle] = {}
        self._lifetime: set[None] = set()  # It dies with the thread.

    def handle_for(self, index: int) -> _Handle:
        if index not in self._handles:
            try:
                handle = _spare_handles[index].pop()
            except IndexError:
                handle = _Handle(index)
            self._handles[index] = handle
            # Plans and CUDA graphs may refer to a handle, so it passes on when its thread is gone.
            weakref.finalize(self._lifetime, _spare_handles[index].append, handle)
        return self._handles[index]


_spare_handles: defaultdict[int, list[_Handle]] = defaultdict(list)
_thread = _Thread()


class ConvolutionPlan:
    def __init__(self, handle: _Handle, config: int, owner: Convolution) -> None:
        self._index, self._owner, self._has_run = handle.index, owner, False
        self._plan = owner.create(
            DescriptorType.EXECUTION_PLAN,
            EXECUTION_PLAN_HANDLE=handle.pointer,
            EXECUTION_PLAN_ENGINE_CONFIG=config,
        )
        (self._workspace_bytes,) = read(self._plan, "EXECUTION_PLAN_WORKSPACE_SIZE")

    def execute(self, input: int, weight: int, output: int) -> bool:
        """Runs on these aligned addresses, on the current stream. Its device must be current.

        False if torch would take another engine: the workspace does not fit, or a first run fails.
        """
        stream = current_stream(self._index)
        # This is a call of CUDA's runtime, so it also gives a new thread its context.
        if torch.cuda.is_current_stream_capturing():
            keep_for_capture(self, stream)
        try:
            workspace = self._workspace_bytes and allocate_bytes(self._workspace_bytes, stream)
        except torch.OutOfMemoryError:
            return False
        try:
            with self._owner.lock:
                handle = _thread.handle_for(self._index)
                handle.launch(self._plan, [input, weight, output], workspace, stream)
            self._has_run = True
        except CudnnError:
            if self._has_run:
                raise
        finally:
            if workspace:
                free_bytes(workspace)  # only later work on this stream can be given it
        return self._has_run
