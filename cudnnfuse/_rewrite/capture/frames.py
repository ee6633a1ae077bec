"""TorchDynamo's hook on Python frames, used without `torch.compile`. All names here are private.

Dynamo keeps graphs, verdicts and limits on code objects. So we only ever hand it copies of the
user's code: no model's captures reach another's, or the user's own `torch.compile`.
"""

import inspect
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._dynamo import utils
from torch._dynamo.guards import CheckFunctionManager, GuardManagerWrapper
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import (
    ConvertFrameReturn,
    GuardedCode,
    wrap_guarded_code,
)
from torch._guards import CompileId

NEEDS = (  # see `dynamo.NEEDS`
    "_C._dynamo.eval_frame.reset_code",
    "_dynamo.resume_execution.ContinueExecutionCache.cache._remove_id",
    "_dynamo.resume_execution.ContinueExecutionCache.generated_code_metadata",
    "_dynamo.utils.guard_failures",
)

Frame = Any  # has f_code, f_locals and f_globals, and has not started
Verdict = ConvertFrameReturn

set_callback: Callable[[Any], Any] = eval_frame.set_eval_frame
"""Have this thread's frames shown to a callback, or to none. Returns the earlier one."""

_WATCH_CALLEES = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)

# Dynamo must not store these verdicts on the code object, which may be the user's.
AS_WRITTEN = Verdict(_WATCH_CALLEES, apply_to_code=False)
AS_WRITTEN_WITH_CALLEES = Verdict(
    FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False
)

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def hide(function: Callable[..., Any]) -> None:
    """Hide one of our own functions from every frame callback. Dynamo may still inline it."""
    eval_frame.set_code_exec_strategy(function.__code__, _WATCH_CALLEES)


def continuations(code: CodeType) -> list[CodeType]:
    """The functions that Dynamo has made to go on with this one after a graph break."""
    return list(ContinueExecutionCache.cache.get(code, {}).values())


def forget(code: CodeType, verdicts: list[Verdict]) -> None:
    """Free the graphs of a copied code object, which the garbage collector cannot reach."""
    guards = {id(each.guarded_code.guard_manager) for each in verdicts if each.guarded_code}
    # Otherwise a guard would live as long as the classes and functions that it checks.
    for finalizer, entry in weakref.finalize._registry.copy().items() if guards else ():  # type: ignore[attr-defined]
        owner = getattr(getattr(entry.func, "func", None), "__self__", None)
        if type(owner) is CheckFunctionManager and id(vars(owner).get("guard_manager")) in guards:
            finalizer.detach()
    eval_frame.reset_code(code)
    utils.guard_failures.pop(code, None)
    for table in (ContinueExecutionCache.cache, ContinueExecutionCache.generated_code_metadata):
        table._remove_id(id(code))


def yield_to(earlier: list[Verdict], verdict: Verdict) -> None:
    """Have the verdict's graph refuse the calls that an earlier one fits.

    Dynamo tries the graph that it used last first, and one with symbolic sizes fits them all.
    """
    others: list[Any] = [each.guarded_code.guard_manager for each in earlier if each.guarded_code]
    if others and verdict.guarded_code:
        guards: Any = verdict.guarded_code.guard_manager

        def fits_no_other(scope: Any) -> bool:
            return not any(each.check(scope) for each in others)

        guards.root.add_lambda_guard(fits_no_other, ["no earlier graph fits"], None)


def can_redirect(code: CodeType) -> bool:
    names = (*code.co_varnames[: code.co_argcount], *code.co_cellvars, *code.co_freevars)
    return not code.co_flags & _SUSPENDS and all(map(str.isidentifier, names))


def redirect(code: CodeType, target: Callable[..., Any]) -> Verdict:
    """Under this callback, run `target(function, args, kwargs)` in place of the code's frames.

    The redirection is all that we store on the user's code object, and it refers to no model.
    """
    original = weakref.ref(code)

    def forward(witness: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        code = original()
        assert code is not None
        cells: dict[str, CellType] = dict(
            zip(witness.__code__.co_freevars, witness.__closure__ or (), strict=True)
        )
        closure = tuple(cells[name] for name in code.co_freevars)
        return target(FunctionType(code, witness.__globals__, None, None, closure), args, kwargs)

    hide(forward)
    stub = _stub_like(code)
    constants = tuple(forward if each == "forward()" else each for each in stub.co_consts)
    always: Any = GuardManagerWrapper()
    # Dynamo counts an entry towards a user's recompile limit only if these match the frame.
    always.id_matched_objs = {"": weakref.ref(redirect)}
    entry = GuardedCode(
        stub.replace(co_consts=constants),
        always,
        CompileId(frame_id=None, frame_compile_id=None),
        "",
    )
    return wrap_guarded_code(entry)


def _stub_like(code: CodeType) -> CodeType:
    """Code with the same arguments and cells, as Dynamo requires, that passes them all on."""
    spec = inspect.getargs(code)
    positional, named = spec.args[: code.co_argcount], spec.args[code.co_argcount :]
    starred = [f"*{spec.varargs}"] if spec.varargs else []
    rest = [f"**{spec.varkw}"] if spec.varkw else []
    parameters = [*positional, *(starred or ["*"] * bool(named)), *named, *rest]
    own_cells = set(code.co_cellvars) - {*spec.args, spec.varargs, spec.varkw}
    args = "".join(f"{name}, " for name in (*positional, *starred))
    kwargs = ", ".join([*(f"{name!r}: {name}" for name in named), *rest])
    source = f"""
def enclosing({", ".join(code.co_freevars)}):
    def stub({", ".join(parameters)}):
        {"".join(f"{name} = " for name in own_cells)}None
        return 'forward()'.__call__(
            lambda: [{", ".join(code.co_cellvars + code.co_freevars)}], ({args}), {{{kwargs}}}
        )
    return stub
"""
    scope: dict[str, Any] = {}
    exec(compile(source, "<cudnnfuse>", "exec"), scope)
    stub: CodeType = scope["enclosing"](*code.co_freevars).__code__
    return stub
