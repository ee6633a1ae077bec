"""The names private to TorchDynamo and `torch.compile`. Each is pinned by a test."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from itertools import chain, count
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.comptime import comptime as at_trace_time
from torch._dynamo.eval_frame import OptimizedModule as CompiledModule
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from .._runtime.progress import waiting
from .._torch_private import has_saved_tensor_hooks

__all__ = ["CompiledModule", "DispatchMode", "at_trace_time", "is_fx_symbolic_tracing"]

CALL_OVERRIDE = "_compiled_call_impl"

_IS_ATTRIBUTE = "cudnnfuse_is_attribute"
_inductor_graphs = count(1)

NEEDS = (  # The import checks that `torch` has these, which are read only later.
    "_C._log_api_usage_once",
    "_C._set_grad_enabled",
    "_dynamo.comptime.ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker",
    "_dynamo.register_backend",
    "autograd.grad_mode._enter_inference_mode",
    "nn.Module._call_impl",
    "nn.Module._compiled_call_impl",
    "nn.parallel.DistributedDataParallel._get_active_ddp_module",
    "utils._python_dispatch._disable_current_modes",
    "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._push_mode",
)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Give the backend its name, unless an installed entry point already does."""
    if name not in torch.compiler.list_backends():
        torch._dynamo.register_backend(backend, name=name)


def local_at_trace_time(context: Any, name: str) -> Any:
    """The object that a local variable stands for, in a function given to `at_trace_time`."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return variable.realize().value


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Yields the modes, innermost first."""
    return _python_dispatch._disable_current_modes()


@contextmanager
def under_dispatch_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Pushes the modes without entering them again, which would reset a FLOP counter."""
    with ExitStack() as stack:
        for mode in reversed(modes):
            _python_dispatch._push_mode(mode)
            stack.callback(_python_dispatch._pop_mode)
        yield


@contextmanager
def outside_the_trace() -> Iterator[None]:
    """Operators run on real tensors, and are dispatched as in an eager call."""
    with without_dispatch_modes(), no_python_dispatcher():
        yield


def is_under_static_ddp() -> bool:
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and bool(ddp.static_graph)


def inductor(
    mode: str | None, options: dict[str, Any]
) -> Callable[[GraphModule], Callable[..., Any]]:
    """A `torch.compile` for parts of a graph. Its guards check what the fused ops really return."""
    from torch._functorch import config
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    patches = {**(list_mode_options(mode) if mode else {}), **options}

    def compile_part(*args: Any, **kwargs: Any) -> Any:
        # Left unset, the list would later be taken for one that is not empty.
        torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]
        with waiting(f"compiling graph {next(_inductor_graphs)} with Inductor"):
            return compile_fx_inner(*args, **kwargs)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        # A backward that overwrites what forward saved could not run twice.
        with config.patch(donated_buffer=False):
            return compile_fx(module, inputs, compile_part, patches)

    @cache
    def compiled(module: GraphModule) -> Callable[..., Any]:
        module.recompile()  # Dynamo skips the code that was generated while it was compiling.
        return torch.compile(module, backend=backend)

    return lambda module: lambda *inputs: compiled(module)(*inputs)


def call_override(model: nn.Module) -> Any:
    """What `model(...)` runs in place of its hooks and forward. Dynamo looks past it."""
    return model._compiled_call_impl


def hooks_and_forward(model: nn.Module) -> Callable[..., Any]:
    return model._call_impl


def plain_method(model: nn.Module, name: str) -> FunctionType | None:
    """The class's function of that name, unless it is some other kind of callable."""
    found = next(vars(kind)[name] for kind in type(model).__mro__ if name in vars(kind))
    return found if type(found) is FunctionType else None


def all_modules(model: nn.Module) -> list[nn.Module]:
    """`model.modules()` in a fifth of the time."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def ids_of_children(modules: Sequence[nn.Module]) -> list[int]:
    tables = map(attrgetter("_modules"), modules)
    return list(map(id, chain.from_iterable(map(dict.values, filter(None, tables)))))


def count_hooks(modules: Sequence[nn.Module]) -> int:
    forward = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in modules]
    backward = [len(each._backward_hooks) + len(each._backward_pre_hooks) for each in modules]
    return sum(forward) + sum(backward)


def hook_options(module: nn.Module) -> list[tuple[bool, ...]]:
    """For each hook, the `with_kwargs` and `always_call` that it was registered with, if any."""
    options: list[tuple[bool, ...]] = [
        (key in module._forward_hooks_with_kwargs, key in module._forward_hooks_always_called)
        for key in module._forward_hooks
    ]
    options += [
        (key in module._forward_pre_hooks_with_kwargs,) for key in module._forward_pre_hooks
    ]
    return options + [()] * (len(module._backward_hooks) + len(module._backward_pre_hooks))


def has_always_called_hook(module: nn.Module) -> bool:
    return bool(module._forward_hooks_always_called)


def example(node: object) -> Any:
    """The fake value that Dynamo saw for a node. Anything else stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def set_example(node: Node, value: object) -> None:
    node.meta["example_value"] = value


def fake_mode_of(node: Node) -> AbstractContextManager[Any]:
    """In it, new tensors are fake like the node's example."""
    mode: AbstractContextManager[Any] = example(node).fake_mode
    return mode


def new_fake_mode() -> AbstractContextManager[Any]:
    """It raises for an operator that could find its results' shapes only by running."""
    return FakeTensorMode(allow_fallback_kernels=False)


def example_again(node: Node, fake: Any) -> Any:
    """What Dynamo would find for the operands' present examples. None if they do not fit."""
    operands: Any = map_arg((node.args, node.kwargs), example)
    args, kwargs = operands
    call: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    with fake.fake_mode, enable_python_dispatcher(), suppress(RuntimeError, TypeError):
        return call(*args, **kwargs)
    return None


def usual(size: int | torch.SymInt) -> int:
    """What a size was in the call that was captured. It adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def expression(size: int | torch.SymInt) -> Any:
    """The size in sympy, in terms of the symbols of the graph's inputs. A fixed one is an int."""
    found = size if isinstance(size, int) else size.node.expr
    return int(found) if getattr(found, "is_Integer", False) else found


def has_symbolic_sizes(graph: Graph) -> bool:
    """True if the graph serves several sizes of one of its input tensors."""
    inputs = map(example, graph.find_nodes(op="placeholder"))
    shapes = (each.shape for each in inputs if isinstance(each, Tensor))
    return any(type(expression(size)) is not int for shape in shapes for size in shape)


def decisive_sizes(shape: Sequence[Any]) -> list[Any]:
    """The sizes on which to base a choice that changes what is saved for backward.

    A checkpoint may recompute with a later capture than it first ran. So inside one the sizes stay
    symbolic: each comparison becomes a guard, and all captures make the same choice.
    """
    return list(shape if has_saved_tensor_hooks() else map(usual, shape))


def is_call_input(node: Node) -> bool:
    """True for a tensor that is passed to the graph, and is no attribute of a module."""
    if node.op != "placeholder" or not isinstance(example(node), Tensor):
        return False
    argument = node.meta.get("grapharg")
    if argument is None:
        return not node.meta.get(_IS_ATTRIBUTE)
    kind = argument.source.guard_source  # a method on torch 2.9
    return not (kind() if callable(kind) else kind).is_unspecialized_nn_module()


def is_wrapped_number(node: Node) -> bool:
    """True for the tensor in which a float that changes comes into the graph."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def switches_mode(node: Node) -> bool:
    """True for the calls that `no_grad` and `autocast` blocks become."""
    name = getattr(node.target, "__name__", "")
    return switches_grad_mode(node) or "autocast" in name


def switches_grad_mode(node: Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def enters_autocast(node: Node) -> bool:
    """Its arguments are those of `torch.autocast`."""
    return getattr(node.target, "__name__", "") == "_enter_autocast"


def exits_autocast(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "_exit_autocast"


def is_foreign_operator(node: Node) -> bool:
    """True for a registered operator that is not ATen's, such as a collective."""
    name = getattr(node.target, "_qualified_op_name", None) or getattr(node.target, "_name", "")
    return isinstance(node.target, OpOverload | OpOverloadPacket) and not name.startswith("aten::")


def switches_inference_mode(node: Node) -> bool:
    return node.target is torch.autograd.grad_mode._enter_inference_mode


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


def checkpoint_body(node: Node) -> GraphModule:
    attribute: Any = node.args[0]
    body: GraphModule = getattr(node.graph.owning_module, attribute.target)
    return body


def mark_attributes_in_block(checkpoint: Node) -> None:
    """Dynamo passes a block the model's tensors as it does any other. See `is_call_input`."""
    inputs = checkpoint_body(checkpoint).graph.find_nodes(op="placeholder")
    operands: Any = checkpoint.args[1:]
    for input, operand in zip(inputs, operands, strict=True):
        is_input = isinstance(operand, Node) and operand.op == "placeholder"
        input.meta[_IS_ATTRIBUTE] = is_input and not is_call_input(operand)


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
