"""Loads cubins and launches them, in torch's context and on its current stream."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from struct import Struct
from typing import Any, NamedTuple

import torch

from ..._torch_private import current_stream
from ..plan import Refusal
from .compiler import cubin_for
from .geometry import Grid, Limits
from .libraries import driver
from .variant import Variant

OLDEST_CAPABILITY = (7, 5)


class DriverError(RuntimeError):
    pass


class GridTooLarge(DriverError):
    """Not all the blocks of a cooperative launch fit, as under MPS. Nothing was launched."""


class Kernel(NamedTuple):
    function: Any
    from_disk: bool


def _checked(returned: tuple[Any, ...]) -> Any:
    status = returned[0]
    if status == 0:
        return returned[-1]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("CUDA out of memory while loading or launching a kernel")
    too_large = status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE"
    raise (GridTooLarge if too_large else DriverError)(f"the CUDA driver failed: {status.name}")


class Gpu:
    """One device. Its kernels stay loaded for good: there are few, and graphs may hold them."""

    def __init__(self, index: int) -> None:
        api = driver()
        if not torch.cuda.is_available():
            raise Refusal("torch finds no CUDA GPU", about_machine=True)
        properties = torch.cuda.get_device_properties(index)
        if (properties.major, properties.minor) < OLDEST_CAPABILITY:
            raise Refusal(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}; "
                "the kernels need 7.5 or newer",
                about_machine=True,
            )
        _checked(api.cuInit(0))
        device = _checked(api.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(api.cuDeviceGetAttribute(code, device)))

        self.index = index
        self.name: str = properties.name
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.context = _checked(api.cuDevicePrimaryCtxRetain(device))
        self.limits = Limits(
            sms=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            cooperative=bool(attribute("COOPERATIVE_LAUNCH")),
            clusters=bool(attribute("CLUSTER_LAUNCH")),
        )
        self._kernels: dict[Variant, Kernel] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked(driver().cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            _checked(driver().cuCtxPopCurrent())

    def kernel(self, variant: Variant, purpose: str) -> Kernel:
        if variant not in self._kernels:
            api, cubin = driver(), cubin_for(variant, self.architecture, purpose)
            most_shared = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.current():
                module = _checked(api.cuModuleLoadData(cubin.image))
                function = _checked(api.cuModuleGetFunction(module, cubin.symbol.encode()))
                _checked(api.cuFuncSetAttribute(function, most_shared, self.limits.shared_bytes))
            self._kernels[variant] = Kernel(function, cubin.from_disk)
        return self._kernels[variant]

    def launcher(
        self, kernel: Kernel, grid: Grid, constants: bytes, operands: Struct
    ) -> "Launcher":
        return Launcher(self, kernel, grid, constants, operands)


@cache
def gpu(device: torch.device) -> Gpu:
    return Gpu(device.index or 0)


class Launcher:
    """A launch with everything packed ahead but the operands.

    Kernels take two structs by value: constants of the plan, and operands of the call.
    """

    def __init__(
        self, gpu: Gpu, kernel: Kernel, grid: Grid, constants: bytes, operands: Struct
    ) -> None:
        self._api = driver()
        self._gpu = gpu
        self._context = int(gpu.context)
        self._function = kernel.function
        self._config = _launch_config(grid)
        self._stream = 0
        self._pack = operands.pack_into
        self._constants = ctypes.create_string_buffer(constants)
        self._operands = ctypes.create_string_buffer(operands.size)
        self._pointers = (ctypes.c_void_p * 2)(
            ctypes.addressof(self._constants), ctypes.addressof(self._operands)
        )
        self._parameters = ctypes.addressof(self._pointers)
        self._lock = threading.Lock()  # the driver reads the buffers with the GIL released

    def __call__(self, *operands: float) -> None:
        api = self._api
        if int(api.cuCtxGetCurrent()[1]) != self._context:  # another GPU's, or a new thread's none
            with self._gpu.current():
                return self(*operands)
        stream = current_stream(self._gpu.index)
        with self._lock:
            self._pack(self._operands, 0, *operands)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            returned = api.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        _checked(returned)


def _launch_config(grid: Grid) -> Any:
    api = driver()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = grid.threads, 1, 1
    config.sharedMemBytes = grid.shared_bytes
    config.hStream = 0
    attribute = api.CUlaunchAttribute()
    if grid.cooperative:
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    elif grid.cluster > 1:
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = grid.cluster, 1, 1
    else:
        return config
    config.attrs, config.numAttrs = [attribute], 1
    return config
