"""Describes matrices to Hopper's tensor memory accelerator (TMA). The C++ is `TensorMap`."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from struct import calcsize
from typing import Any

from .libraries import driver
from .structs import TENSOR_MAP

_BYTES, _PANEL_SIDE = calcsize(TENSOR_MAP), 64


class TensorMap(bytes):
    """An encoded `CUtensorMap`. `encode` builds one with the same layout for another address."""

    address: int
    encode: Callable[[int], bytes]

    def __new__(cls, address: int, encode: Callable[[int], bytes]) -> "TensorMap":
        encoded = super().__new__(cls, encode(address))
        encoded.address, encoded.encode = address, encode
        return encoded


@cache
def _library() -> Any:
    """The driver needs an aligned map, and not every release of its bindings allocates one."""
    return ctypes.CDLL("libcuda.so.1")


def _array(kind: Any, *values: int) -> Any:
    return (kind * len(values))(*values)


def encode(
    address: int, columns: int, sizes: Sequence[int], strides: Sequence[int]
) -> tuple[Any, bytes]:
    """The driver's status, and the map of a 16-bit matrix. The strides are in bytes.

    The sizes are those of the rows, or of the images, lines and pixels that the rows run through.
    """
    api, buffer, rank = driver(), ctypes.create_string_buffer(2 * _BYTES), 1 + len(sizes)
    aligned = ctypes.addressof(buffer) // _BYTES * _BYTES + _BYTES
    function = _library().cuTensorMapEncodeTiled
    box = [_array(ctypes.c_uint32, _PANEL_SIDE, _PANEL_SIDE)]
    if rank > 2:  # A window of one pixel, with no padding.
        function = _library().cuTensorMapEncodeIm2col
        box = [_array(ctypes.c_int, 0, 0)] * 2 + [_PANEL_SIDE] * 2
    status = function(
        ctypes.c_void_p(aligned),
        int(api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        rank,
        ctypes.c_void_p(address),
        _array(ctypes.c_uint64, columns, *reversed(sizes)),
        _array(ctypes.c_uint64, *reversed(strides)),
        *box,
        _array(ctypes.c_uint32, *[1] * rank),
        int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    return api.CUresult(status), ctypes.string_at(aligned, _BYTES)
