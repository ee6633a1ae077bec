"""cuDNN's backend API through ctypes, for the one query that the frontend cannot make.

The enumerations hold the values of cudnn_graph.h, under its names without their prefixes.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch


class DescriptorType(IntEnum):
    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


class AttributeType(IntEnum):
    HANDLE = 0
    DATA_TYPE = 1
    INT64 = 3
    FLOAT = 4
    VOID_PTR = 6
    CONVOLUTION_MODE = 7
    HEUR_MODE = 8
    NUMERICAL_NOTE = 11
    BACKEND_DESCRIPTOR = 15


_C_TYPES: dict[int, Any] = {  # The other types are enumerations.
    **dict.fromkeys(
        (AttributeType.HANDLE, AttributeType.VOID_PTR, AttributeType.BACKEND_DESCRIPTOR), c_void_p
    ),
    AttributeType.INT64: c_int64,
    AttributeType.FLOAT: c_float,
}


class Attribute(NamedTuple):
    number: int
    type: AttributeType


ATTRIBUTES = {
    "CONVOLUTION_COMP_TYPE": Attribute(100, AttributeType.DATA_TYPE),
    "CONVOLUTION_CONV_MODE": Attribute(101, AttributeType.CONVOLUTION_MODE),
    "CONVOLUTION_DILATIONS": Attribute(102, AttributeType.INT64),
    "CONVOLUTION_FILTER_STRIDES": Attribute(103, AttributeType.INT64),
    "CONVOLUTION_POST_PADDINGS": Attribute(104, AttributeType.INT64),
    "CONVOLUTION_PRE_PADDINGS": Attribute(105, AttributeType.INT64),
    "CONVOLUTION_SPATIAL_DIMS": Attribute(106, AttributeType.INT64),
    "ENGINEHEUR_MODE": Attribute(200, AttributeType.HEUR_MODE),
    "ENGINEHEUR_OPERATION_GRAPH": Attribute(201, AttributeType.BACKEND_DESCRIPTOR),
    "ENGINEHEUR_RESULTS": Attribute(202, AttributeType.BACKEND_DESCRIPTOR),
    "ENGINECFG_ENGINE": Attribute(300, AttributeType.BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_HANDLE": Attribute(400, AttributeType.HANDLE),
    "EXECUTION_PLAN_ENGINE_CONFIG": Attribute(401, AttributeType.BACKEND_DESCRIPTOR),
    "EXECUTION_PLAN_WORKSPACE_SIZE": Attribute(402, AttributeType.INT64),
    "OPERATION_CONVOLUTION_FORWARD_ALPHA": Attribute(700, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_BETA": Attribute(701, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_FORWARD_CONV_DESC": Attribute(702, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_W": Attribute(703, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_X": Attribute(704, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_FORWARD_Y": Attribute(705, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_ALPHA": Attribute(706, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_BETA": Attribute(707, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC": Attribute(708, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_W": Attribute(709, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DX": Attribute(710, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_DATA_DY": Attribute(711, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_ALPHA": Attribute(712, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_BETA": Attribute(713, AttributeType.FLOAT),
    "OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC": Attribute(714, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DW": Attribute(715, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_X": Attribute(716, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATION_CONVOLUTION_BWD_FILTER_DY": Attribute(717, AttributeType.BACKEND_DESCRIPTOR),
    "OPERATIONGRAPH_HANDLE": Attribute(800, AttributeType.HANDLE),
    "OPERATIONGRAPH_OPS": Attribute(801, AttributeType.BACKEND_DESCRIPTOR),
    "TENSOR_BYTE_ALIGNMENT": Attribute(900, AttributeType.INT64),
    "TENSOR_DATA_TYPE": Attribute(901, AttributeType.DATA_TYPE),
    "TENSOR_DIMENSIONS": Attribute(902, AttributeType.INT64),
    "TENSOR_STRIDES": Attribute(903, AttributeType.INT64),
    "TENSOR_UNIQUE_ID": Attribute(906, AttributeType.INT64),
    "VARIANT_PACK_UNIQUE_IDS": Attribute(1000, AttributeType.INT64),
    "VARIANT_PACK_DATA_POINTERS": Attribute(1001, AttributeType.VOID_PTR),
    "VARIANT_PACK_WORKSPACE": Attribute(1003, AttributeType.VOID_PTR),
    "ENGINE_GLOBAL_INDEX": Attribute(1301, AttributeType.INT64),
    "ENGINE_NUMERICAL_NOTE": Attribute(1303, AttributeType.NUMERICAL_NOTE),
}


class CudnnError(RuntimeError):
    def __init__(self, status: int) -> None:
        name = library().get_error_string(status).decode()
        super().__init__(f"cuDNN has failed with {name}")


def check(status: int) -> None:
    if status:
        raise CudnnError(status)


class Library:
    """The cuDNN that torch has loaded. Its functions return a status."""

    def __init__(self) -> None:
        # Taking the GIL back can cost milliseconds, so only calls that may wait for the GPU let go.
        name, mode = "libcudnn.so.9", os.RTLD_NOLOAD
        holding, releasing = ctypes.PyDLL(name, mode), ctypes.CDLL(name, mode)

        def declared(function: Any, *types: Any) -> Any:
            function.argtypes = types
            return function

        attribute = c_void_p, c_int, c_int, c_int64
        self.create_handle = declared(releasing.cudnnCreate, c_void_p)
        self.set_stream = declared(holding.cudnnSetStream, c_void_p, c_void_p)
        self.create = declared(holding.cudnnBackendCreateDescriptor, c_int, c_void_p)
        self.set = declared(holding.cudnnBackendSetAttribute, *attribute, c_void_p)
        self.get = declared(holding.cudnnBackendGetAttribute, *attribute, c_void_p, c_void_p)
        self.finalize = declared(holding.cudnnBackendFinalize, c_void_p)
        self.destroy = declared(holding.cudnnBackendDestroyDescriptor, c_void_p)
        self.execute = declared(releasing.cudnnBackendExecute, c_void_p, c_void_p, c_void_p)
        self.get_error_string = declared(holding.cudnnGetErrorString, c_int)
        self.get_error_string.restype = ctypes.c_char_p


library = cache(Library)


@cache
def version() -> int | None:
    """The version of torch's cuDNN. None unless it is a shared library of major version 9."""
    try:
        library()
        return torch.backends.cudnn.version()  # type: ignore[no-any-return]
    except (OSError, AttributeError, RuntimeError):
        return None


class Descriptors:
    """Makes descriptors, and destroys them all with itself, since they refer to each other."""

    def __init__(self) -> None:
        self._all: list[int] = []
        weakref.finalize(self, _destroy, self._all).atexit = False

    def _create_empty(self, kind: DescriptorType) -> int:
        check(library().create(kind, byref(made := c_void_p())))
        assert made.value is not None
        self._all.append(made.value)
        return made.value

    def create(self, kind: DescriptorType, **attributes: float | Sequence[int]) -> int:
        api, descriptor = library(), self._create_empty(kind)
        for name, value in attributes.items():
            attribute = ATTRIBUTES[name]
            values = [value] if isinstance(value, (int, float)) else value
            array = _array_type(attribute.type, len(values))(*values)
            check(api.set(descriptor, *attribute, len(values), array))
        check(api.finalize(descriptor))
        return descriptor

    def get_descriptors(
        self, descriptor: int, name: str, kind: DescriptorType, max_count: int = 1
    ) -> list[int]:
        """An attribute that holds descriptors. cuDNN copies those into empty ones of the caller."""
        return read(
            descriptor, name, max_count, [self._create_empty(kind) for _ in range(max_count)]
        )


def read(descriptor: int, name: str, max_count: int = 1, initial: Sequence[int] = ()) -> list[int]:
    attribute, count = ATTRIBUTES[name], c_int64()
    array = _array_type(attribute.type, max_count)(*initial)
    check(library().get(descriptor, *attribute, max_count, byref(count), array))
    return list(array[: count.value])


@cache  # ctypes keeps an array's type only weakly, and is slow to make it again.
def _array_type(element: int, length: int) -> Any:
    return _C_TYPES.get(element, c_int) * length


def _destroy(descriptors: list[int]) -> None:
    while descriptors:
        library().destroy(descriptors.pop())
