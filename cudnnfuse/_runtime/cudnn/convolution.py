"""Builds and runs cuDNN's plans for a convolution's passes, with the engines that torch picks.

cuDNN's heuristics finalize each engine configuration that they are asked to list. Torch and the
frontend ask for all of them, which takes about 4 ms, and then use the first. Asking for that one
alone takes about a tenth of the time.
"""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from ctypes import byref, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch

from ..._torch_private import allocate_bytes, current_stream, free_bytes
from .descriptors import ATTRIBUTES, CudnnError, Descriptors, Kind, check, library, read

ALIGNMENT = 32  # in bytes; torch declares no more than this to the heuristics
# Torch bars faulty engines by cuDNN's version, and `_Pass.errata` knows its list up to this one.
NEWEST_VERSION = 92499
DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}

_CROSS_CORRELATION, _HEUR_MODE_INSTANT = 1, 0
_LISTED_CONFIGS = 1, 4, 16  # The first nearly always serves, unless it must be deterministic.
_MAX_NOTES = 32
_UIDS = (c_int64 * 3)(1, 2, 3)  # of the input, the weight and the output, or of their gradients
_PACK_UIDS, _PACK_POINTERS, _PACK_WORKSPACE = (
    ATTRIBUTES[f"VARIANT_PACK_{name}"] for name in ("UNIQUE_IDS", "DATA_POINTERS", "WORKSPACE")
)

# A CUDA graph holds a plan's code without owning it, so these outlive every cache.
_captured: set["ConvolutionPlan"] = set()


class NumericalNote(IntEnum):
    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    NONDETERMINISTIC = 4


class _Pass(NamedTuple):
    kind: Kind
    prefix: str  # of its attributes' names
    tensors: tuple[str, str, str]  # what it calls the input, the weight and the output
    # The engines that torch bars on some GPU or version, each with the major compute capability to
    # which that applies, or with None for all.
    errata: Mapping[int, int | None]


PASSES = {
    "fprop": _Pass(
        Kind.OPERATION_CONVOLUTION_FORWARD,
        "OPERATION_CONVOLUTION_FORWARD",
        ("X", "W", "Y"),
        {5: None, 23: None, 58: 12},
    ),
    "dgrad": _Pass(
        Kind.OPERATION_CONVOLUTION_BACKWARD_DATA,
        "OPERATION_CONVOLUTION_BWD_DATA",
        ("DX", "W", "DY"),
        {23: None, 63: 12},
    ),
    "wgrad": _Pass(
        Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER,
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
        self._tensors = [
            self.finalized(
                Kind.TENSOR,
                TENSOR_UNIQUE_ID=uid,
                TENSOR_DATA_TYPE=DATA_TYPES[dtype],
                TENSOR_BYTE_ALIGNMENT=ALIGNMENT,
                TENSOR_DIMENSIONS=shape,
                TENSOR_STRIDES=strides,
            )
            for uid, (shape, strides) in zip(_UIDS, layouts, strict=True)
        ]
        self._geometry = self.finalized(
            Kind.CONVOLUTION,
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
        return self.finalized(kind, **{f"{prefix}_{name}": x for name, x in values.items()})

    def plan(
        self, pattern: str, index: int, barred: Collection[NumericalNote]
    ) -> "ConvolutionPlan | None":
        """For the current device, which has this index. None if torch must choose the engine."""
        errata = PASSES[pattern].errata
        try:
            with (handle := _handle_for(index)).lock:
                for config in self._configs(pattern, handle):
                    (engine,) = self.filled(config, "ENGINECFG_ENGINE", Kind.ENGINE)
                    if any(x in barred for x in read(engine, "ENGINE_NUMERICAL_NOTE", _MAX_NOTES)):
                        continue
                    (number,) = read(engine, "ENGINE_GLOBAL_INDEX")
                    if number in errata and errata[number] in (None, handle.major_capability):
                        return None
                    return ConvolutionPlan(handle, config, self)
        except CudnnError:  # Torch goes on to other engines, and reports a fault of them all.
            return None
        return None

    def _configs(self, pattern: str, handle: "_Handle") -> Iterator[int]:
        """The engine configurations, best guess first."""
        graph = self.finalized(
            Kind.OPERATIONGRAPH,
            OPERATIONGRAPH_HANDLE=handle.pointer,
            OPERATIONGRAPH_OPS=self.operation(pattern),
        )
        scratch, seen = Descriptors(), 0  # A plan has no more use for the heuristics.
        heuristics = scratch.finalized(
            Kind.ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH=graph, ENGINEHEUR_MODE=_HEUR_MODE_INSTANT
        )
        for count in _LISTED_CONFIGS:
            yield from self.filled(heuristics, "ENGINEHEUR_RESULTS", Kind.ENGINECFG, count)[seen:]
            seen = count


class _Handle:
    """One for each device, which threads take in turns, as with the frontend's `Handle`."""

    def __init__(self, index: int) -> None:
        self.index, self.lock, self._api = index, threading.Lock(), library()
        self.major_capability = torch.cuda.get_device_capability(index)[0]
        check(self._api.create_handle(byref(made := c_void_p())))
        assert made.value is not None
        self.pointer, self._stream = made.value, 0
        self._pointers, self._workspace = (c_void_p * 3)(), (c_void_p * 1)()

    def launch(self, plan: int, addresses: list[Any], workspace: int, stream: int) -> None:
        """The variant pack is spelt out, because `Descriptors` would double its cost."""
        api = self._api
        check(api.create(Kind.VARIANT_PACK, byref(pack := c_void_p())))
        try:
            with self.lock:
                self._pointers[:], self._workspace[0] = addresses, workspace
                if stream != self._stream:
                    check(api.set_stream(self.pointer, stream))
                    self._stream = stream
                check(
                    api.set(pack, *_PACK_UIDS, 3, _UIDS)
                    or api.set(pack, *_PACK_POINTERS, 3, self._pointers)
                    or api.set(pack, *_PACK_WORKSPACE, 1, self._workspace)
                    or api.finalize(pack)
                    or api.execute(self.pointer, plan, pack)
                )
        finally:
            api.destroy(pack)


_handle_for = cache(_Handle)


class ConvolutionPlan:
    def __init__(self, handle: _Handle, config: int, owner: Descriptors) -> None:
        self._handle, self._owner = handle, owner
        self._plan = owner.finalized(
            Kind.EXECUTION_PLAN,
            EXECUTION_PLAN_HANDLE=handle.pointer,
            EXECUTION_PLAN_ENGINE_CONFIG=config,
        )
        (self._workspace_bytes,) = read(self._plan, "EXECUTION_PLAN_WORKSPACE_SIZE")

    def execute(self, input: int, weight: int, output: int) -> bool:
        """Runs on these addresses, on the current stream of the plan's device, which is current.

        False if this engine cannot run, for which torch would take another.
        """
        if (input | weight | output) % ALIGNMENT:
            return False
        # This is a call of CUDA's runtime, so it also gives a new thread its context.
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        stream = current_stream(self._handle.index)
        try:
            workspace = self._workspace_bytes and allocate_bytes(self._workspace_bytes, stream)
        except torch.OutOfMemoryError:
            return False
        try:
            self._handle.launch(self._plan, [input, weight, output], workspace, stream)
        except CudnnError as error:
            if not error.is_refusal:
                raise
            return False
        finally:
            if workspace:
                free_bytes(workspace)  # only later work on this stream can be given it
        return True
