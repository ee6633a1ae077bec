"""The names private to TorchDynamo and `torch.compile`. Each is pinned by a test."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule as CompiledModule
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

__all__ = ["CompiledModule", "is_fx_symbolic_tracing"]

MIN_RECOMPILE_LIMIT = 64  # Dynamo's 8 is shared by every model of a class, in every mode


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Give the backend its name, unless an installed entry point already does."""
    if name not in torch.compiler.list_backends():
        torch._dynamo.register_backend(backend, name=name)


class _CaptureSettings:
    """Dynamo's settings for the length of a fused call.

    Before torch made them per thread they held for the process. There the first of several
    overlapping calls sets them and the last restores them.
    """

    def __init__(self) -> None:
        entry = torch._dynamo.config._config["recompile_limit"]  # type: ignore[attr-defined]
        self._are_per_thread = isinstance(entry.user_override, ContextVar)
        self._lock = threading.Lock()
        self._calls_running = 0
        self._shared = ExitStack()

    def __call__(self, splits_for_ddp: bool) -> AbstractContextManager[Any]:
        config = torch._dynamo.config
        patch: AbstractContextManager[Any] = config.patch(
            skip_nnmodule_hook_guards=False,  # or hooks added after the first call are ignored
            recompile_limit=max(config.recompile_limit, MIN_RECOMPILE_LIMIT),
            optimize_ddp=config.optimize_ddp if splits_for_ddp else False,
        )
        return patch if self._are_per_thread else self._sharing(patch)

    @contextmanager
    def _sharing(self, patch: AbstractContextManager[Any]) -> Iterator[None]:
        with self._lock:
            if not self._calls_running:
                self._shared.enter_context(patch)
            self._calls_running += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls_running -= 1
                if not self._calls_running:
                    self._shared.close()


capture_settings = _CaptureSettings()


def is_tracing_error(error: Exception) -> bool:
    """True for what Dynamo raises as it traces, its rewording of the model's errors included."""
    return isinstance(error, TorchDynamoException) and not isinstance(error, BackendCompilerFailed)


def compile_with_inductor(
    module: GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any]
) -> Callable[..., Any]:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = {**(list_mode_options(mode) if mode else {}), **options}
    compiled: Any = compile_fx(module, inputs, config_patches=patches)
    return compiled  # type: ignore[no-any-return]


def call_override(model: nn.Module) -> Any:
    """What `model(...)` runs in place of its hooks and forward. Copies and pickles drop it."""
    return model._compiled_call_impl


def set_call_override(model: nn.Module, call: Callable[..., Any] | None) -> None:
    model._compiled_call_impl = call


def call_as_written(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The model's hooks and forward, whatever the override."""
    return model._call_impl(*args, **kwargs)


def all_modules(model: nn.Module) -> list[Any]:
    """`model.modules()` in a tenth of the time, with repeats and any None among the children."""
    found: list[Any] = [model]
    for module in found:
        if module is not None:
            found += module._modules.values()
    return found


def example(node: object) -> Any:
    """The fake value that Dynamo saw for a node. Anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def set_example(node: Node, value: object) -> None:
    node.meta["example_value"] = value


def stands_for_plain_tensor(value: object) -> bool:
    """False for subclasses, `torch.func` wrappers and sizes that depend on the data."""
    return type(value) is FakeTensor and not has_free_unbacked_symbols(value)


def storage_id(tensor: Tensor) -> int | None:
    """Equal for a fake tensor's aliases. None where they cannot be told."""
    is_known = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_known else None


def may_hide_writes(target: object) -> bool:
    """True for an operator that declares a mutation, or that runs a graph of its own."""
    if isinstance(target, OpOverloadPacket):
        return any(may_hide_writes(getattr(target, name)) for name in target.overloads())
    if isinstance(target, OpOverload):
        return bool(target._schema.is_mutable)
    return isinstance(target, HigherOrderOperator)


def is_usage_log(node: Node) -> bool:
    """Torchvision's operators each begin with this call, which does nothing by default."""
    return node.target is torch._C._log_api_usage_once


def is_checkpoint(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def checkpoint_context_fn(body: GraphModule) -> Callable[..., Any] | None:
    """The `context_fn` of a selective checkpoint."""
    return body.meta.get("_checkpoint_context_fn")


def calling_module_id(node: Node) -> int | None:
    """The `id` of the innermost module that was running when the node was captured."""
    keys = [key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())]
    return int(keys[-1]) if keys and keys[-1].isdecimal() else None


def file_of_graph_break(module: GraphModule) -> str | None:
    """The source file in which capture stopped, if it stopped before the function's end."""
    reason = getattr(module, "compile_subgraph_reason", None)
    if reason is None or not reason.graph_break or not reason.user_stack:
        return None
    return str(reason.user_stack[-1].filename)
