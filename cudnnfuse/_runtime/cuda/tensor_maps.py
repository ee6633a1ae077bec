"""Describes matrices to Hopper's tensor memory accelerator (TMA). The C++ is `TensorMap`."""

import ctypes
from functools import cache
from struct import calcsize
from typing import Any

from .libraries import driver
from .structs import TENSOR_MAP

_BYTES = calcsize(TENSOR_MAP)
_PANEL, _EVERY_ELEMENT = (ctypes.c_uint32 * 2)(64, 64), (ctypes.c_uint32 * 2)(1, 1)


@cache
def _encoder() -> Any:
    """The driver needs an aligned map, and not every release of its bindings allocates one."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


def encode(address: int, rows: int, columns: int, pitch: int) -> tuple[Any, bytes]:
    """The driver's status, and the map of a 16-bit matrix whose rows lie `pitch` bytes apart."""
    api, buffer = driver(), ctypes.create_string_buffer(2 * _BYTES)
    aligned = ctypes.addressof(buffer) // _BYTES * _BYTES + _BYTES
    status = _encoder()(
        ctypes.c_void_p(aligned),
        int(api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16),
        len(_PANEL),
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 2)(columns, rows),
        (ctypes.c_uint64 * 1)(pitch),
        _PANEL,
        _EVERY_ELEMENT,
        int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    return api.CUresult(status), ctypes.string_at(aligned, _BYTES)
