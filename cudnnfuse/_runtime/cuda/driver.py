"""Loads cubins and launches them, in torch's context and on its current stream."""

import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from struct import Struct
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ..._torch_private import (
    allocate_bytes,
    current_device,
    current_stream,
    empty_on_gpu,
    free_bytes,
)
from ..plan import Refusal, Run
from ..recording import are_launches_skipped, current_recorder, may_compile_in_background
from ..store import CacheMiss
from . import compiler, tensor_maps
from .compiler import Variant
from .libraries import driver
from .tensor_maps import TensorMap

Built = TypeVar("Built")

OLDEST_CAPABILITY = (7, 5)

_CANNOT_RUN_PTX = (
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    "CUDA_ERROR_JIT_COMPILATION_DISABLED",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
)

Launch = Callable[..., None]


class Limits(NamedTuple):
    """What a launch may use of a GPU."""

    sms: int
    shared_bytes: int  # for one block
    l2_bytes: int
    cooperative: bool
    clusters: bool
    sm_bandwidth: float = 0  # a multiprocessor's share of the peak, in bytes per µs; 0 if unknown


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cooperative: bool = False
    cluster: int = 1
    workspace_bytes: int = 0
    starts_early: bool = False  # as the kernel before ends, so it must `await_earlier_kernel`


class Kernel(NamedTuple):
    function: Any
    from_disk: bool
    can_await: bool = False  # it was compiled for a GPU that has `await_earlier_kernel`
    # This is set while the kernel is still being compiled. It waits, and returns the loaded kernel.
    resolve: Callable[[], "Kernel"] | None = None


def checked(returned: tuple[Any, ...]) -> Any:
    status = returned[0]
    if status == 0:
        return returned[-1]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError("CUDA out of memory while loading or launching a kernel")
    if status.name in _CANNOT_RUN_PTX:
        raise Refusal(
            f"NVRTC does not know this GPU, and the driver will not run its PTX ({status.name}); "
            "install a newer NVRTC",
            about_machine=True,
        )
    raise RuntimeError(f"the CUDA driver failed: {status.name}")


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
        checked(api.cuInit(0))
        device = checked(api.cuDeviceGet(index))

        def attribute(name: str) -> int:
            code = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(api.cuDeviceGetAttribute(code, device)))

        def peak_bandwidth() -> float:
            try:  # kHz and bits, with two transfers a cycle
                return attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4000
            except (AttributeError, RuntimeError):  # CUDA's runtime has dropped the clock already
                return 0

        self.index = index
        self.name: str = properties.name
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.context = checked(api.cuDevicePrimaryCtxRetain(device))
        self.limits = Limits(
            sms=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            cooperative=bool(attribute("COOPERATIVE_LAUNCH")),
            clusters=bool(attribute("CLUSTER_LAUNCH")),
            sm_bandwidth=peak_bandwidth() / attribute("MULTIPROCESSOR_COUNT"),
        )
        self._kernels: dict[Variant, Kernel] = {}

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(driver().cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            checked(driver().cuCtxPopCurrent())

    @staticmethod
    def empty(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Allocates on the current device, so call it from a function that `selected` wraps."""
        tensor = empty_on_gpu(sizes, strides, dtype)
        if recorder := current_recorder():
            recorder.note_allocation(tensor)
        return tensor

    def selected(self, run: Run) -> Run:
        """`run`, with this as torch's current device."""
        index = self.index

        def run_here(*operands: object, **options: object) -> object:
            if current_device() == index:
                return run(*operands, **options)
            with torch.cuda.device(index):
                return run(*operands, **options)

        return cast(Run, run_here)

    def kernel(self, variant: Variant, purpose: object) -> Kernel:
        """`purpose` is shown to the user. It is made a string only if the kernel is new."""
        if variant not in self._kernels:
            architecture = compiler.architecture_for(self.capability)
            # The first kernel is loaded at once, to find out whether any can run on this machine.
            is_async = self._kernels and may_compile_in_background()
            if is_async and compiler.compile_later(variant, architecture, str(purpose)):
                return Kernel(None, False, resolve=partial(self.kernel, variant, purpose))
            api, cubin = driver(), compiler.cubin_for(variant, architecture, str(purpose))
            asked = api.CUfunction_attribute
            max_shared = asked.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.current():
                module = checked(api.cuModuleLoadData(cubin.image))
                function = checked(api.cuModuleGetFunction(module, cubin.symbol.encode()))
                checked(api.cuFuncSetAttribute(function, max_shared, self.limits.shared_bytes))
                version = checked(
                    api.cuFuncGetAttribute(asked.CU_FUNC_ATTRIBUTE_PTX_VERSION, function)
                )
            self._kernels[variant] = Kernel(function, cubin.from_disk, can_await=version >= 90)
        return self._kernels[variant]

    def tensor_map(
        self, address: int, columns: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> TensorMap | None:
        """See `tensor_maps.encode`. None on any GPU but Hopper."""
        if self.capability != (9, 0):
            return None

        def encode(address: int) -> Any:
            with self.current():
                return checked(tensor_maps.encode(address, columns, sizes, strides))

        return TensorMap(address, encode)

    def launcher(
        self,
        kernel: Kernel,
        grid: Grid,
        constants: list[bytes],
        operands: Struct,
        if_too_large: Callable[[], Launch] | None = None,
    ) -> Launch:
        if (resolve := kernel.resolve) is None:
            return Launcher(self, kernel, grid, constants, operands, if_too_large).launch
        launcher = cache(lambda: self.launcher(resolve(), grid, constants, operands, if_too_large))

        def launch(*values: float) -> None:
            if not are_launches_skipped():
                launcher()(*values)

        return launch


def is_nvidia(device: torch.device) -> bool:
    """A ROCm build of torch also calls its devices "cuda"."""
    return device.type == "cuda" and not torch.version.hip


@cache
def gpu(device: torch.device) -> Gpu:
    return Gpu(device.index or 0)


def build_if_possible(build: Callable[[Gpu], Built], device: torch.device) -> Built | None:
    """For a kernel that torch operations can replace. None if it cannot run or may not be built."""
    if not is_nvidia(device):
        return None
    try:
        return build(gpu(device))
    except (Refusal, CacheMiss):
        return None


def new_stream(device: torch.device) -> int:
    """One that torch hands to no one else, and that does not wait for the default stream."""
    with gpu(device).current():
        return int(checked(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))


def fingerprint(device: torch.device) -> dict[str, str]:
    return {"gpu": gpu(device).name, **compiler.fingerprint()}


class Launcher:
    """Launches with everything packed ahead but the operands.

    Kernels take two structs by value: constants of the plan, and the operands of the call, which
    begin with the workspace. There is one launch for each set of constants.
    `if_too_large` gives a stand-in for a cooperative grid that does not fit, as under MPS.
    """

    def __init__(
        self,
        gpu: Gpu,
        kernel: Kernel,
        grid: Grid,
        constants: list[bytes],
        operands: Struct,
        if_too_large: Callable[[], Launch] | None,
    ) -> None:
        self.gpu, self.packer, self.workspace_bytes = gpu, operands, grid.workspace_bytes
        self._if_too_large = if_too_large
        self._stand_in: Launch | None = None
        self._launch_kernel = driver().cuLaunchKernelEx
        self._function = kernel.function
        self._configure = partial(_launch_config, grid._replace(workspace_bytes=0), kernel)
        self._stream, self._config = -1, None
        self._pack = operands.pack_into
        self._operands = array("B", bytes(operands.size))
        self._constants = [array("B", each) for each in constants]
        self._pointers = self._pointers_to(self._operands)
        self._parameters = list(map(_address, self._pointers))
        self._lock = threading.Lock()  # the driver reads the buffers with the GIL released

    def _pointers_to(self, operands: "array[int]") -> list["array[int]"]:
        return [array("Q", (_address(each), _address(operands))) for each in self._constants]

    def launch(self, *operands: float) -> None:
        if (recorder := current_recorder()) and recorder.skips_launches:
            return recorder.note_launch(self, operands)
        stream = current_stream(self.gpu.index)
        workspace = self.workspace_bytes and allocate_bytes(self.workspace_bytes, stream)
        try:
            with self._lock:
                self._pack(self._operands, 0, workspace, *operands)
                if stream != self._stream:
                    self._stream, self._config = stream, self._configure(stream)
                for parameters in self._parameters:
                    (status,) = self._launch_kernel(self._config, self._function, parameters, 0)
                    if status and not self._launch_again(status, parameters):
                        return self._launch_stand_in(operands)
        finally:
            if workspace:
                free_bytes(workspace)  # only later work on this stream can be given it
        if recorder:
            recorder.note_launch(self, operands)

    def _launch_again(self, status: Any, parameters: int) -> bool:
        """Retries a launch that failed for lack of a context, and raises any other error.

        Returns False instead if a cooperative grid is too large and a fallback can run.
        """
        if status.name in ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE"):
            with self.gpu.current():  # a new thread has none until torch makes a CUDA call on it
                (status,) = self._launch_kernel(self._config, self._function, parameters, 0)
        if status.name == "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE" and self._if_too_large:
            return False
        checked((status,))
        return True

    def _launch_stand_in(self, operands: tuple[float, ...]) -> None:
        assert self._if_too_large is not None
        self._stand_in = self._stand_in or self._if_too_large()
        self._stand_in(*operands)

    def bound_to(self, operands: "array[int]") -> list[Callable[[], tuple[Any]]]:
        """See `recording.Launcher`."""
        config = self._configure(current_stream(self.gpu.index))
        calls: list[Callable[[], tuple[Any]]] = []
        for pointers in self._pointers_to(operands):
            call = partial(self._launch_kernel, config, self._function, _address(pointers), 0)
            # The call holds only their addresses, so it must keep the arrays alive.
            vars(call)["arrays"] = pointers, operands, self._constants
            calls.append(call)
        return calls


def _address(buffer: "array[int]") -> int:
    return buffer.buffer_info()[0]


@lru_cache(4096)
def _launch_config(grid: Grid, kernel: Kernel, stream: int = 0) -> Any:
    """It is never changed, so the plans of all sizes that have this grid share it."""
    api = driver()
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = grid.threads, 1, 1
    config.sharedMemBytes = grid.shared_bytes
    config.hStream = stream
    attributes, ids = [], api.CUlaunchAttributeID

    def attribute(name: str) -> Any:
        attributes.append(added := api.CUlaunchAttribute())
        added.id = getattr(ids, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return added.value

    if grid.cooperative:
        attribute("COOPERATIVE").cooperative = 1
    if grid.cluster > 1:
        size = attribute("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = grid.cluster, 1, 1
    if grid.starts_early and kernel.can_await:
        attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config
