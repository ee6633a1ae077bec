"""The names private to torch that eager calls rely on. Each is pinned by a test.

A newer torch may lack any of them. They are looked for once, at import, and the feature that needs
a missing one steps aside. List a new name in `NEEDS`, and read it only in a function or by `_bare`.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNorm
else:
    BatchNorm, InstanceNorm = nn.BatchNorm2d.__base__, nn.InstanceNorm2d.__base__

__all__ = [
    "LACKS",
    "NEEDS",
    "BatchNorm",
    "InstanceNorm",
    "OwnMode",
    "add_to_each",
    "allocate_bytes",
    "allocating_from",
    "below_autograd",
    "check_input_rank",
    "copy_each",
    "current_backward",
    "current_device",
    "current_own_mode",
    "current_stream",
    "direct_apply",
    "disown",
    "empty_on_gpu",
    "free_bytes",
    "group_named",
    "guard_for",
    "has_dispatch_mode",
    "has_global_hooks",
    "has_gradient_hooks",
    "has_hooks",
    "has_saved_tensor_hooks",
    "has_storage",
    "is_exporting",
    "is_inside_backward",
    "is_jit_tracing",
    "is_ordinary_call",
    "is_plain_backward",
    "is_plain_tensor",
    "is_profiling",
    "is_recomputing",
    "is_transforming",
    "is_view",
    "keeps_graph",
    "kernel_settings",
    "materialised",
    "missing",
    "profiler_range",
    "scale_each",
    "step_aside",
    "storage_at",
    "too_new",
    "tree_leaves",
    "tree_map_only",
    "version_of",
    "will_reach",
    "wrap_device_wide_calls",
]

_PLAIN_TYPES = (Tensor, nn.Parameter)

_ON_GPU = (
    "_C._cuda_getDevice",
    "_C._cuda_getCurrentRawStream",
    "_C._cuda_cudaCachingAllocator_raw_alloc",
    "_C._cuda_cudaCachingAllocator_raw_delete",
    "_C._dynamo.guards._empty_strided_cuda",
)
_IN_CAPTURE = (
    "_C._cuda_beginAllocateCurrentStreamToPool",
    "_C._cuda_emptyCache",
    "_C._cuda_endAllocateToPool",
    "_C._cuda_synchronize",
    "_C._free_And_Remove_DeleterFn",
    "_C._has_Standard_Deleter",
)
_HAS_CUDA, _HAS_GROUPS = torch.backends.cuda.is_built(), torch.distributed.is_available()

NEEDS = {
    "plans": (
        "_C._are_functorch_transforms_active",
        "_C._current_graph_task_id",
        "_C._dynamo.guards.TensorGuards",
        "_C._get_dispatch_stack_at",
        "_C._has_storage",
        "_C._is_tracing",
        "_C._len_torch_dispatch_stack",
        "_foreach_add_",
        "_foreach_mul_",
        "Tensor._is_zerotensor",
        "autograd.forward_ad._current_level",
        "nn.BatchNorm2d._check_input_dim",
        "nn.modules.module._global_backward_hooks",
        "nn.modules.module._global_backward_pre_hooks",
        "nn.modules.module._global_forward_hooks",
        "nn.modules.module._global_forward_pre_hooks",
        *(_ON_GPU if _HAS_CUDA else ()),
        *(["_C._distributed_c10d._resolve_process_group"] if _HAS_GROUPS else ()),
    ),
    "fuse": ("_C._autograd._top_saved_tensors_default_hooks", "_foreach_copy_"),
    "replay": (
        "_C._AutoDispatchBelowADInplaceOrView",
        "_C._DisableAutocast",
        "_C._autograd._get_current_graph_task_keep_graph",
        "_C._construct_storage_from_data_pointer",
        "_C._will_engine_execute_node",
        "Tensor._backward_hooks",
        "Tensor._is_view",
        "Tensor._post_accumulate_grad_hooks",
        "Tensor._version",
        "autograd._is_checkpoint_valid",
        "utils._pytree.tree_leaves",
        "utils._pytree.tree_map_only",
        *(_IN_CAPTURE if _HAS_CUDA else ()),
    ),
}
"""The paths below `torch` that each feature cannot do without."""

_DEVICE_WIDE_CALLS = (
    "_accelerator_emptyCache",
    "_accelerator_synchronizeDevice",
    "_cuda_clearCublasWorkspaces",
    "_cuda_emptyCache",
    "_cuda_synchronize",
)

# A torch that lacks one of these getters lacks the setting too. A test looks for new ones.
KERNEL_SETTINGS = (
    "_C._cuda_get_cudnn_benchmark_limit",
    "_C._get_blas_preferred_backend",
    "_C._get_cublas_allow_bf16_reduced_precision_reduction",
    "_C._get_cublas_allow_fp16_accumulation",
    "_C._get_cublas_allow_fp16_reduced_precision_reduction",
    "_C._get_cublaslt_prefer_grouped_gemm",
    "_C._get_cudnn_benchmark",
    "_C._get_cudnn_depthwise_kernel",
    "_C._get_cudnn_deterministic",
    "_C._get_cudnn_enabled",
    "_C._get_cudnn_sdp_enabled",
    "_C._get_deterministic_algorithms",
    "_C._get_deterministic_algorithms_warn_only",
    "_C._get_deterministic_fill_uninitialized_memory",
    "_C._get_fa3_sdp_enabled",
    "_C._get_fa4_sdp_enabled",
    "_C._get_flash_sdp_enabled",
    "_C._get_math_sdp_allow_fp16_bf16_reduction",
    "_C._get_math_sdp_enabled",
    "_C._get_mem_efficient_sdp_enabled",
    "_C._get_overrideable_sdp_enabled",
    "_C._get_sm_carveout_experimental",
    "nn.attention.current_flash_attention_impl",
)

_warned: set[str] = set()


def missing(paths: Iterable[str]) -> list[str]:
    absent = []
    for path in paths:
        try:
            attrgetter(path)(torch)
        except AttributeError:
            absent.append(f"torch.{path}")
    return absent


def too_new(lack: str) -> str:
    return f"cudnnfuse needs a name that torch {torch.__version__} lacks ({lack})"


def step_aside(lack: str, outcome: str) -> None:
    """Warn, once for each outcome."""
    if outcome not in _warned:
        _warned.add(outcome)
        warnings.warn(f"{too_new(lack)}, so {outcome}. Look for a newer cudnnfuse.", stacklevel=2)


def _bare(path: str) -> Any:
    """The function itself or, if torch lacks it, one that says so when called."""

    def absent(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(too_new(f"torch.{path}"))

    return absent if missing([path]) else attrgetter(path)(torch)


LACKS = {feature: ", ".join(missing(paths)) for feature, paths in NEEDS.items()}
"""Empty for a feature that can run."""

# The C functions behind torch.cuda and torch.empty, bare: a cached call is mostly these.
# Memory comes from torch's allocator, on the current device.
current_device: Callable[[], int] = _bare("_C._cuda_getDevice")
current_stream: Callable[[int], int] = _bare("_C._cuda_getCurrentRawStream")
allocate_bytes: Callable[[int, int], int] = _bare("_C._cuda_cudaCachingAllocator_raw_alloc")
free_bytes: Callable[[int], None] = _bare("_C._cuda_cudaCachingAllocator_raw_delete")
empty_on_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _bare(
    "_C._dynamo.guards._empty_strided_cuda"
)
has_storage: Callable[[Tensor], bool] = _bare("_C._has_storage")

# In place on a list of tensors, in one launch.
copy_each: Callable[..., object] = _bare("_foreach_copy_")
scale_each: Callable[..., object] = _bare("_foreach_mul_")
add_to_each: Callable[..., object] = _bare("_foreach_add_")

# From an address, a device and a size in bytes. It does not own the memory.
storage_at: Callable[..., torch.UntypedStorage] = _bare("_C._construct_storage_from_data_pointer")
version_of: Callable[[Tensor], int] = attrgetter("_version")

# Of the backward pass that is running. A plain one is asked for every gradient.
keeps_graph: Callable[[], bool] = _bare("_C._autograd._get_current_graph_task_keep_graph")
current_backward: Callable[[], int] = _bare("_C._current_graph_task_id")
is_plain_backward: Callable[[], bool] = _bare("autograd._is_checkpoint_valid")

# The range appears in torch's profiler as an operator does, and no dispatch mode sees it.
is_profiling: Callable[[], bool] = _bare("_C._autograd._profiler_enabled")
profiler_range: Callable[[str], Any] = _bare("_C._profiler._RecordFunctionFast")

# For captures, `explain`, warm-up and tuning. No eager call needs them.
tree_leaves: Callable[[Any], list[Any]] = _bare("utils._pytree.tree_leaves")
tree_map_only: Callable[..., Any] = _bare("utils._pytree.tree_map_only")


_KERNEL_SETTING_READERS = [_bare(path) for path in KERNEL_SETTINGS if not missing([path])]
_attention_order: Callable[[], list[int]] = getattr(torch._C, "_get_sdp_priority_order", list)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def will_reach(node: Any) -> bool:
    """True if the running backward needs the gradient that goes to this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch's answer for a leaf that `autograd.grad` was asked about
        return True


def saved_without_checks(ctx: Any) -> list[Tensor | None]:
    """`ctx.saved_tensors` without the version check. Under hooks, autograd makes none anyway."""
    slots = ctx._raw_saved_tensors
    has_hooks = any(slot.unpack_hook for slot in slots)
    return list(ctx.saved_tensors) if has_hooks else [slot.data for slot in slots]


def reshaped(fresh: Tensor, *shape: int) -> Tensor:
    """`view`, of a tensor that nobody else holds. To autograd the result is no view, so it allows
    `detach_`, and a write with gradients after it was made without."""
    result: Tensor = torch.ops.aten._unsafe_view.default(fresh, shape)
    return result


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def allocating_from(device: int, pool: Any) -> Iterator[None]:
    """The current stream allocates from this private pool, which is never released afterwards."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def disown(storage: torch.UntypedStorage) -> None:
    """Free the storage's memory, if it owns any, and leave its tensors pointing there."""
    if torch._C._has_Standard_Deleter(storage._cdata):
        torch._C._free_And_Remove_DeleterFn(storage._cdata)


def wrap_device_wide_calls(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace the bindings that synchronise a GPU or free cached memory. torch looks them up at
    each call, so this also reaches a program that has imported the public functions by name."""
    for name in _DEVICE_WIDE_CALLS:
        if hasattr(torch._C, name):
            setattr(torch._C, name, wrap(getattr(torch._C, name)))


def kernel_settings() -> tuple[object, ...]:
    """Every global setting with which torch chooses a GPU kernel."""
    precisions = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return (
        *[read() for read in _KERNEL_SETTING_READERS],
        *[each.fp32_precision for each in precisions],
        *_attention_order(),
    )


def is_inside_backward() -> bool:
    """True while autograd runs a backward pass, which is when checkpoints recompute."""
    return torch._C._current_graph_task_id() != -1


def is_recomputing() -> bool:
    """True while a checkpoint repeats a forward pass, but not in a gradient hook.

    A reentrant checkpoint recomputes in its Function's `backward`, and the other kind as it unpacks
    a saved tensor. Torch keeps no flag for either, so the frames that the engine called are read.
    """
    frame = inspect.currentframe() if is_inside_backward() else None
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code.co_name in ("backward", "unpack_hook"):
            return True
        frame = frame.f_back
    return False


def is_transforming() -> bool:
    """True under a `torch.func` transform or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which on 2.11 is also true under plain `torch.compile`."""
    return torch.compiler._is_exporting_flag


class OwnMode:
    """The base of our own dispatch modes, which unlike other modes must not turn fusion off."""


def current_own_mode() -> Any:
    """Our own dispatch mode, if it is this thread's only one. Backward inherits the modes."""
    if torch._C._len_torch_dispatch_stack() != 1:
        return None
    mode = torch._C._get_dispatch_stack_at(0)
    return mode if isinstance(mode, OwnMode) else None


def has_dispatch_mode() -> bool:
    """True under fake tensors, selective checkpointing and any other `TorchDispatchMode`."""
    return torch._C._len_torch_dispatch_stack() > 0 and current_own_mode() is None


@contextmanager
def below_autograd() -> Iterator[None]:
    """Operators skip autocast and autograd, track no views, and leave versions as they are."""
    with torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def is_ordinary_call() -> bool:
    """True outside recomputation, dispatch modes and transforms: three of the above in one call."""
    return not (
        torch._C._current_graph_task_id() != -1
        or (torch._C._len_torch_dispatch_stack() and current_own_mode() is None)
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_jit_tracing() -> bool:
    return torch._C._is_tracing()


def is_plain_tensor(tensor: Tensor) -> bool:
    """True if its values lie at its data pointer: no subclass, wrapper or implicit zeros."""
    return type(tensor) in _PLAIN_TYPES and has_storage(tensor) and not tensor._is_zerotensor()


def guard_for(tensors: list[Tensor]) -> Callable[..., bool]:
    """A test, in C++, that as many other tensors are like these in all but values and address."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def materialised(grad: Tensor) -> Tensor:
    """Some derivatives, such as that of `sgn`, are zeros with no memory behind them."""
    return grad.clone() if grad._is_zerotensor() else grad


def has_hooks(module: nn.Module) -> bool:
    """True if calling the module would run a hook of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def check_input_rank(bn: BatchNorm, input: Tensor) -> None:
    """Raise the module's own ValueError if it does not take inputs of this rank."""
    bn._check_input_dim(input)


def group_named(name: Any) -> Any:
    """The process group with this `group_name`. Registered ops can only be given the name."""
    return torch._C._distributed_c10d._resolve_process_group(name)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python wrappers that serve `torch.func` and `vjp` methods."""
    if hasattr(function, "_backward_cls"):
        function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return,misc]


def _always(answer: object) -> Callable[..., Any]:
    return lambda *_: answer


if missing(["compiler._is_exporting_flag"]):  # by then the public function tells the two apart
    is_exporting = torch.compiler.is_exporting

if missing(["autograd._is_checkpoint_valid", "_C._will_engine_execute_node"]):
    is_plain_backward = _always(True)  # an eager op then computes every gradient, as is safe

if missing(["_C._autograd._profiler_enabled", "_C._profiler._RecordFunctionFast"]):
    is_profiling = _always(False)

if LACKS["plans"]:
    step_aside(LACKS["plans"], "everything runs unfused, on torch's own operations")
    # Every call is then taken for one under a transform, which needs no private name.
    is_transforming = has_global_hooks = _always(True)
    is_ordinary_call = is_plain_tensor = is_jit_tracing = has_dispatch_mode = _always(False)
    guard_for, current_own_mode = _always(_always(False)), _always(None)
    if missing(["_C._current_graph_task_id"]):
        is_inside_backward = _always(False)
    if missing(["nn.BatchNorm2d._check_input_dim"]):
        check_input_rank = _always(None)
