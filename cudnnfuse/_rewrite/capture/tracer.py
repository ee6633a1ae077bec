"""One run of TorchDynamo's tracer, patched to keep Python's semantics. Its names are private.

Left to itself Dynamo drops `except` blocks, moves asserts to the GPU and freezes random choices.
Here each of those ends the graph instead. Our changes to it last only while we hold its lock.
"""

import inspect
import operator
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import torch
from torch import _meta_registrations, nn
from torch._dynamo import convert_frame, exc, pgo, utils, variables
from torch._dynamo.hooks import Hooks
from torch._dynamo.output_graph import GraphCompileReason, OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import builder
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ..._torch_private import step_aside
from .. import dynamo
from ..call_stack import with_large_chunk
from ..ir import nodes
from ..lift import spellings, upcasts
from . import checkpoints, frames, guards, metadata, norms, reach
from .probing import with_real_strides
from .shape_propagation import propagate_shapes

lock = convert_frame.compile_lock

# These keep a sampler's loop from being unrolled. A head shared by a pyramid's levels stays below.
MAX_CALLS_OF_A_NORM = 32
MAX_REPEATED_CALLS = 128

_SETTINGS = {
    **guards.SETTINGS,
    "allow_unspec_int_on_nn_module": True,  # a counter becomes an input of the graph
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "capture_scalar_outputs": False,
    "nested_graph_breaks": False,
    "error_on_recompile": False,
    "record_runtime_overhead": False,  # It would open a profiler range at every call.
    "recompile_limit": 1 << 30,  # regions keep their own count
    "accumulated_recompile_limit": 1 << 30,
}
NEEDS = (  # see `dynamo.NEEDS`
    *(f"_dynamo.config.{name}" for name in (*_SETTINGS, "disable")),
    *(
        f"_dynamo.exc.{name}"
        for name in ("BackendCompilerFailed", "RestartAnalysis", "SkipFrame", "Unsupported")
    ),
    *(
        f"_dynamo.symbolic_convert.InstructionTranslatorBase.{name}"
        for name in (
            "step",
            "speculate",
            "call_function",
            "inline_user_function_return",
            "prune_dead_locals",
            "push",
        )
    ),
    "_dynamo.convert_frame.convert_frame_assert",
    "_dynamo.output_graph.OutputGraph.compile_subgraph",
    "_dynamo.pgo.CodeState",
    "_dynamo.pgo._CODE_STATE",
    "_dynamo.pgo.auto_dynamic",
    "_dynamo.utils.CleanupManager.instance.values",
    "_dynamo.utils.run_node",
    "_dynamo.variables.BuiltinVariable._call_min_max_binary",
    "_dynamo.variables.ConstantVariable.create",
    "_dynamo.variables.builder.record_automatic_dynamic",
    "_dynamo.variables.tensor.SymNodeVariable.evaluate_expr",
    "_dynamo.variables.TensorVariable",
    "_dynamo.variables.TupleVariable",
    "_dynamo.variables.UserFunctionVariable",
    "_dynamo.variables.WithExitFunctionVariable",
)
_UNWOUND_CONTEXTS = ("GradModeVariable", "AutocastModeVariable", "NullContextVariable")
_TRACING_QUERIES = ("is_compiling", "is_dynamo_compiling", "is_exporting")
_POSITION = "cudnnfuse_position"


class Stop(NamedTuple):
    """A place in the traced function itself at which the graph can end."""

    instruction: int
    operations_before: int
    starts_statement: bool  # otherwise it is a call


class Position(NamedTuple):
    """When an operation was traced."""

    operations_before: int
    is_in_callee: bool


def position(node: Node) -> Position | None:
    return node.meta.get(_POSITION)


def new_history() -> Any:
    """Where Dynamo notes the sizes and numbers that it has seen change."""
    return defaultdict(pgo.CodeState)


def is_disabled() -> bool:
    return bool(torch._dynamo.config.disable)


def discard() -> NoReturn:
    """A backend calls this to have Dynamo keep nothing of the trace."""
    raise exc.SkipFrame("not a region")


class Trace:
    """Traces a frame up to the instruction `stop_at`, and remembers what it passed."""

    def __init__(self, stop_at: int | None, module: Callable[[], nn.Module]) -> None:
        self.stop_at = stop_at
        self._module = module
        self.has_stopped = False
        self.stops: list[Stop] = []
        self.first_norm: int | None = None  # in operations
        self.obstacle = ""  # the last thing that could not be traced
        self.stand_ins = metadata.StandIns()
        self.operations = 0
        self._calls: Counter[int] = Counter()
        self._attempt: object = None
        self._fakes: list[list[Any]] = []
        self._attributes: list[str | None] = []
        self._instruction = 0
        self._pending: list[nn.Module] = []

    def attributes_ahead(self) -> set[str | None]:
        """The attributes that the function reads after the place where the trace ended."""
        return set(self._attributes[self._instruction :])

    def calls_pending(self) -> list[nn.Module]:
        """The modules still to be called, such as `f` if `g` in `f(g(x))` ended the trace."""
        return self._pending

    def run(
        self, frame: frames.Frame, cache: tuple[Any, Any], backend: Any, history: Any
    ) -> frames.Verdict | None:
        """None if the frame cannot be traced, or the backend discards it."""
        convert = convert_frame.convert_frame_assert(backend, one_graph=False)
        names, verdict = set(frame.f_globals), None
        try:
            with self._patched(history):
                verdict = with_large_chunk(lambda: convert(frame, cache[0], Hooks(), cache[1]))
        except exc.BackendCompilerFailed as error:
            # The private names of Inductor and of Dynamo's objects cannot be checked at import.
            if not _is_a_lost_name(error.inner_exception):
                raise
            step_aside(str(error.inner_exception), "batch norms run without what follows them")
            self._note(error.inner_exception)
        except Exception as error:  # An error of the model's own is raised again when it runs.
            self._note(error)
        finally:
            self._attempt = None
            self.stand_ins.clear()
            for fakes in self._fakes:  # they form a cycle through C++, which is never collected
                fakes.clear()
        _remove_leftovers(frame.f_globals, frame.f_globals.keys() - names)
        return verdict if verdict and verdict.guarded_code else None

    @contextmanager
    def _patched(self, history: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(_SETTINGS))
            stack.enter_context(patch.object(pgo, "_CODE_STATE", history))
            # The pools' shape rule divides with a branch, which costs a trace for each remainder.
            stack.enter_context(
                patch.object(_meta_registrations, "div_rtn", operator.floordiv, create=True)
            )
            # Dynamo logs advice at `.item()`, once in a process. That is for torch.compile's users.
            advice = variables.TensorVariable, "_warn_capture_scalar_outputs"
            stack.enter_context(patch.object(*advice, staticmethod(lambda: None), create=True))
            for owner, name, ours in (
                (Translator, "step", self._step),
                (Translator, "speculate", self._speculate),
                (Translator, "call_function", self._call),
                (Translator, "inline_user_function_return", self._inline),
                (OutputGraph, "compile_subgraph", self._end_graph),
                (builder.VariableBuilder, "__call__", self._build_variable),
                (builder, "record_automatic_dynamic", _with_all_sides_changing),
                (utils, "run_node", self._run_node),
                (variables.BuiltinVariable, "_call_min_max_binary", _min_or_max),
                (FakeTensorMode, "_cached_dispatch_impl", propagate_shapes),
            ):
                stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), ours)))
            yield

    def _step(self, step: Any, tx: Any) -> Any:
        if tx.parent is None:
            if tx is not self._attempt:  # after a graph break Dynamo starts again
                self._attempt, self.operations, self.stops, self.first_norm = tx, 0, [], None
                self._calls.clear()
                self._fakes.append(tx.output.tracked_fakes)
                self._attributes = [
                    each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
                    for each in tx.instructions
                ]
            self._instruction = tx.instruction_pointer or 0
        if what := self._objection_to_instruction(tx):
            raise exc.Unsupported(what)
        try:
            return step(tx)
        except (exc.RestartAnalysis, exc.SkipFrame) as error:
            self._note(error.__context__)
            raise

    def _objection_to_instruction(self, tx: Any) -> str | None:
        at = tx.instruction_pointer
        name = None if at is None else tx.instructions[at].opname
        if name == "MATCH_CLASS":
            return self.stand_ins.objection_to_attribute(tx.stack[-3], "__class__", False)
        if name not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            return None
        attribute = tx.instructions[at].argval
        return self.stand_ins.objection_to_attribute(tx.stack[-1], attribute, name == "STORE_ATTR")

    def _build_variable(self, build: Any, maker: Any, value: Any) -> Any:
        return build(maker, self.stand_ins.shown_for(value))

    def _speculate(self, speculate: Any, tx: Any) -> Any:
        entry = speculate(tx)
        if entry._failed and tx.parent is None:
            values = (_field(item.unwrap(), "value") for item in tx.stack if item is not None)
            self._pending = [value for value in values if isinstance(value, nn.Module)][:-1]
        if tx.parent is None and tx.should_compile_partial_graph():
            if tx.stack and tx.maybe_has_backedge():
                return entry
            self.stops.append(Stop(entry.instruction_pointer, self.operations, not tx.stack))
            if entry.instruction_pointer == self.stop_at:
                entry._failed, entry.error_on_graph_break, self.has_stopped = True, False, True
                entry.reason = GraphCompileReason("the region ends", [tx.frame_summary()])
        return entry

    def _call(self, call: Any, tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        try:
            what = _loses_its_meaning(function.realize())
            if what := what or self.stand_ins.objection_to_call(function.realize(), args):
                raise exc.Unsupported(what)
            if _asks_if_traced(function.realize()) and not reach.is_library_code(tx.f_code):
                return tx.push(variables.ConstantVariable.create(False))  # as in the stock model
            call(tx, checkpoints.traceable(function.realize()), args, kwargs)
            if checkpoints.is_reentrant(function.realize(), kwargs) and (
                what := checkpoints.objection_to_reentrant(args, tx.stack[-1])
            ):
                raise exc.Unsupported(what)
        except exc.Unsupported as error:
            self._note(error)
            raise

    def _inline(
        self, inline: Any, tx: Any, function: Any, args: Any, *rest: Any, **more: Any
    ) -> Any:
        if _appends_to_a_default(_field(function, "fn")):
            raise exc.Unsupported("a list that is a default argument")  # torch 2.11 changes a copy
        if _runs_hooks(function.get_code()) and dynamo.has_always_called_hook(args[0].value):
            raise exc.Unsupported(
                "a hook with always_call=True, which must also run after an error"
            )
        if function.get_code() in norms.STOCK_CODE:
            self._count_call(args[0].value)
            if norms.breaks_the_graph(args[0].value):
                function = _traceable_forward(args[0].value, [*args[1:], *rest[0].values()])
        elif args and _is_forward_of_sample_norm(function.get_code(), args[0]):
            self._count_call(args[0].value)
        return inline(tx, function, args, *rest, **more)

    def _count_call(self, norm: nn.Module) -> None:
        self._calls[id(norm)] += 1
        repeats = self._calls.total() - len(self._calls)
        if self._calls[id(norm)] > MAX_CALLS_OF_A_NORM or repeats > MAX_REPEATED_CALLS:
            raise exc.Unsupported("the same norms are called again and again")

    def _run_node(
        self, run: Any, output: Any, node: Node, args: Any, kwargs: Any, module: Any
    ) -> Any:
        tx = output.current_tx
        if what := next(filter(None, map(_handler_around, _callers(tx))), None):
            raise exc.Unsupported(what)
        if spellings.reshapes_in_place(node):
            raise exc.Unsupported(f"`{nodes.name(node)}`, which makes a tensor another view")
        node.meta[_POSITION] = Position(self.operations, tx.parent is not None)
        if self.first_norm is None and spellings.is_norm(node):
            self.first_norm = self.operations
        self.operations += 1
        # Checking a symbolic rate's range would guard on its value. The graph keeps the symbol,
        # and the operator checks the range when it runs.
        if spellings.takes_any_rate(node):
            args, kwargs = map_aggregate((args, kwargs), _present_value)
        result = run(output, node, args, kwargs, module)
        if what := self.stand_ins.objection_to_node(node, result):
            raise exc.Unsupported(what)
        result = upcasts.with_true_dtype(node, result)
        return with_real_strides(
            node, lambda *real: run(output, node, *real, module), (args, kwargs), result
        )

    def _end_graph(self, compile_subgraph: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        guards.hide_unread_values(output.root_tx)
        result = compile_subgraph(output, *args, **kwargs)
        guards.revise_hook_guards(output, self._module())
        self.stand_ins.revise_guards(output)
        return result

    def _note(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, exc.RestartAnalysis):
            self.obstacle = _described(str(error), getattr(error, "real_stack", None))


def _traceable_forward(norm: Any, arguments: list[Any]) -> Any:
    tensors = [x for x in arguments if isinstance(x, variables.TensorVariable)]
    input = dynamo.example(tensors[0].as_proxy().node) if tensors else None
    if (forward := norms.traceable_forward(norm, input)) is None:
        raise exc.Unsupported("a norm with a transposed input, mixed dtypes or tied statistics")
    return variables.UserFunctionVariable(forward)  # type: ignore[arg-type]


def _is_a_lost_name(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        owner = error.obj.__name__ if inspect.ismodule(error.obj) else type(error.obj).__module__
        return owner.startswith("torch._")
    return isinstance(error, ImportError) and (error.name or "").startswith("torch._")


def _with_all_sides_changing(record: Any, *args: Any) -> Any:
    """Once one side of a batch of images has changed, the other sides and the batch are symbols.

    Dynamo would trace again as each of them changes for the first time.
    """
    seen = record(*args)
    sizes = seen.size if isinstance(seen.size, tuple) else ()
    if len(sizes) > 3 and pgo.auto_dynamic in sizes[2:]:
        seen.size = tuple(x if axis == 1 else pgo.auto_dynamic for axis, x in enumerate(sizes))
    return seen


def _min_or_max(call: Any, builtin: Any, tx: Any, first: Any, second: Any) -> Any:
    """Python's `min` and `max` return one of their operands.

    Dynamo computes a new value instead, which turns an int into a float if the other operand is
    one, and splits the gradient between two equal tensors.
    """
    operands = first, second
    if any(isinstance(each, variables.TensorVariable) for each in operands):
        raise exc.Unsupported("a branch on a tensor's value")
    is_symbolic = any(isinstance(each, SymNodeVariable) for each in operands)
    if not is_symbolic or None in operands or first.python_type() is second.python_type():
        return call(builtin, tx, first, second)
    compare = variables.BuiltinVariable(operator.gt if builtin.fn is max else operator.lt)
    wins: Any = compare.call_function(tx, [second, first], {})
    is_second = wins.as_python_constant() if wins.is_python_constant() else wins.evaluate_expr()
    return second if is_second else first


def _remove_leftovers(scope: dict[str, Any], new_names: set[str]) -> None:
    """Dynamo removes the globals that it adds only if the attempt got as far as generating code.

    It does so when that code is freed, even if building the guards has failed since.
    """
    cleanups = list(utils.CleanupManager.instance.values.values())
    owned = {hook.name for hooks in cleanups for hook in hooks}
    for name in new_names - owned:
        if name.startswith(("__builtins_dict__", "__compiled_fn")):
            scope.pop(name, None)  # a collection may have freed that code just now


def _around(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: ours(original, *args, **kwargs)


def _present_value(value: Any) -> Any:
    is_known = isinstance(value, torch.SymFloat) and value.node.hint is not None
    return value.node.hint if is_known else value


def _callers(tx: Any) -> Iterator[Any]:
    while tx is not None:
        yield tx
        tx = tx.parent


def _handler_around(tx: Any) -> str | None:
    """What would catch an error of the present instruction, or clean up after it."""
    # The handler in `nn.Module` is for `always_call` hooks, at which a region ends anyway.
    if tx.f_code.co_filename == inspect.getfile(nn.Module):
        return None
    for item in tx.stack:
        is_exit = type(item) is variables.WithExitFunctionVariable
        if is_exit and type(item.ctx).__name__ not in _UNWOUND_CONTEXTS:
            return "a `with` block"
    if any(block.inst.opname == "SETUP_FINALLY" for block in tx.block_stack):  # Python 3.10
        return "a `try` block"
    entry = tx.current_instruction.exn_tab_entry
    while entry is not None:
        first, second = tx.instructions[tx.indexof[entry.target] :][:2]
        if first.opname == "PUSH_EXC_INFO" and second.opname != "WITH_EXCEPT_START":
            return "a `try` block"
        entry = first.exn_tab_entry
    return None


def _loses_its_meaning(function: Any) -> str | None:
    receiver = _field(function, "obj")
    receiver = None if receiver is None else receiver.realize()
    value = _field(function, "value")
    owner = (
        value.__self__
        if inspect.isroutine(value) and hasattr(value, "__self__")
        else _field(receiver, "value")
    )
    if isinstance(owner, random.Random) or type(receiver).__name__ == "RandomVariable":
        return "a random choice in Python"
    if type(receiver).__name__ == "AutogradFunctionVariable" and torch.is_grad_enabled():
        return "an autograd.Function, whose backward must run as written"
    if _field(function, "name") == "register_hook":
        return "a tensor hook, which must run as written"
    cached = _field(function, "wrapper_obj")
    if hasattr(cached, "cache_info") and not cached.__module__.startswith("torch."):
        return "a cached function"
    return None


def _is_forward_of_sample_norm(code: CodeType, receiver: Any) -> bool:
    """A subclass's `forward` counts, and the `super().forward` that it may call does not."""
    module = _field(receiver.realize(), "value") if code.co_name == "forward" else None
    if not isinstance(module, reach.SAMPLE_NORMS):
        return False
    return code is getattr(inspect.unwrap(type(module).forward), "__code__", None)


def _runs_hooks(code: CodeType) -> bool:
    return code.co_name == "_call_impl" and code.co_filename == inspect.getfile(nn.Module)


def _asks_if_traced(function: Any) -> bool:
    value = _field(function, "value")
    is_torch_s = inspect.isfunction(value) and (value.__module__ or "").startswith("torch.")
    return is_torch_s and value.__name__ in _TRACING_QUERIES


def _appends_to_a_default(function: Any) -> bool:
    defaults = getattr(function, "__defaults__", None) or ()
    has_list = any(type(default) is list for default in defaults)
    return has_list and not {"append", "extend", "insert"}.isdisjoint(function.__code__.co_names)


def _field(variable: object, name: str) -> Any:
    """Avoids `getattr`, for which some of Dynamo's variables compute the attribute, and fail."""
    return getattr(variable, "__dict__", {}).get(name)


def _described(reason: str, stack: Any) -> str:
    text = reason.strip().partition("\n")[0]
    return f"{text}, at {Path(stack[-1].filename).name}:{stack[-1].lineno}" if stack else text


def graph_break(module: GraphModule) -> str | None:
    """Why and where the graph ends, if it does so before its function."""
    reason: Any = module.compile_subgraph_reason
    if not reason.graph_break:
        return None
    is_branch = reason.reason.startswith("generic_jump")
    return _described(
        "a branch on a tensor's value" if is_branch else reason.reason, reason.user_stack
    )
