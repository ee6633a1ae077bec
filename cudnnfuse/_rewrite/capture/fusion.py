"""A fused model: the entries on its modules, and how a call passes through them."""

import threading
import warnings
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from ..._ops import Norm
from ..._torch_private import (
    has_dispatch_mode,
    has_global_hooks,
    has_hooks,
    has_saved_tensor_hooks,
    is_exporting,
    is_inside_backward,
    is_jit_tracing,
    is_transforming,
)
from .. import backend, dynamo
from ..backend import Options, activity
from . import entries, frames, guards, heads, metadata, norms, reach, regions
from .deferral import Deferral
from .entries import CALL, Attachment, Entry, attachment_of, stock_method
from .journal import Journal
from .snapshots import Snapshots

_NOTHING_FUSED = (
    "it ran no batch, group or instance norm that can be fused; "
    "cudnnfuse.explain(model, *inputs) lists them"
)
_NO_NORM = (
    "fuse looks for batch, group and instance norms, as modules or as calls of "
    "torch.nn.functional, and this model has none"
)
_DEFERRED = "a rare call, such as a short last batch or an early validation, is not worth a trace"
_OUTER_COMPILER = (
    "torch.compile has taken over. To have both, call cudnnfuse.fuse(model, inductor=True) in "
    "place of torch.compile"
)


class _Thread(threading.local):
    fusion: "Fusion | None" = None  # of the innermost call that is running
    is_capturing = False
    is_deferred = False  # the rest of the outermost call runs as stock
    unchecked: nn.Module | None = None  # the called module, until it is checked for new children


_thread = _Thread()


def obstacle_to_capture() -> str | None:
    """Why no model can run fused just now."""
    if has_global_hooks():
        return "global module hooks are registered"
    if not torch.cuda.is_initialized() and has_saved_tensor_hooks() and torch.cuda.is_available():
        return "tracing would start CUDA, which a checkpoint forbids; call torch.cuda.init() first"
    return "a TorchDispatchMode is active" if has_dispatch_mode() else None


def _is_being_traced() -> bool:
    return (
        is_exporting() or is_transforming() or is_jit_tracing() or dynamo.is_fx_symbolic_tracing()
    )


def fusion_of(model: nn.Module) -> "Fusion | None":
    """The result of `fuse` on this model itself. None if only a model around it was fused."""
    member: Member | None = attachment_of(model)
    return member.fusion if member and member.is_root else None


class Fusion:
    """One call of `fuse`. The modules own it through their entries, so it is freed with them."""

    def __init__(self, model: nn.Module, options: Options, is_op_by_op: bool = False) -> None:
        self.options, self.hook_count, self.lone_norms = options, 0, 0
        self.replayers = None if is_op_by_op else options.replayers()
        self.snapshots = Snapshots()
        self.deferral, self.results = Deferral(), heads.Results()
        self._has_regions = self._has_heads = False
        self._outline: reach.Outline | None = None  # of a model that has nothing to fuse
        self._name, self._has_warned = type(model).__name__, False
        self._members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._lock, self.journal = threading.Lock(), Journal()
        self._attach(model)

    def _attach(self, model: nn.Module) -> None:
        entries.drop_inherited(model)
        root = Member(model, self, is_root=True)
        self._members.add(root)
        self.root = root.reference
        for name in reach.methods(model):
            root.add_method(name)
        self._adopt_children(model)

    def _adopt_children(self, model: nn.Module) -> None:
        with self._lock:
            with_norms = reach.modules_with_norms(model)
            may_be_heads = heads.candidates(with_norms)
            self._has_heads |= bool(may_be_heads)
            for module in (*with_norms, *may_be_heads):
                entries.drop_inherited(module)
                if (member := attachment_of(module)) and member.fusion.root() is None:
                    member.undo()  # The model that this module was fused in no longer exists.
                if self.may_take(module):
                    self._members.add(Member(module, self))
                if (member := attachment_of(module)) and member.fusion is self:
                    member.note_norms(module not in may_be_heads)

    def may_take(self, module: nn.Module) -> bool:
        """False for a child that the user has compiled or fused separately."""
        is_compiled = isinstance(module, dynamo.CompiledModule | torch.jit.ScriptModule)
        return dynamo.call_override(module) is None and not is_compiled

    def follow_changes(self, model: nn.Module) -> None:
        modules = dynamo.all_modules(model)
        self.hook_count = dynamo.count_hooks(modules)
        for module in modules:
            if entries.drop_inherited(module) or (
                isinstance(module, reach.NORMS) and self.may_take(module)
            ):
                for member in list(self._members):
                    member.expect_norms()
                return self._adopt_children(model)

    def note_unfused_call(self, model: nn.Module) -> None:
        if self._has_regions or self.lone_norms or reach.may_have_a_norm(model):
            self.warn_once(_NOTHING_FUSED, stacklevel=5)
        else:
            self._outline = reach.Outline(model)
            self.warn_once(_NO_NORM, stacklevel=5)

    def is_idle(self, model: nn.Module, name: str) -> bool:
        """True while the model is as it was when it was found to have nothing to fuse."""
        if (outline := self._outline) is None:
            return False
        is_checked_later = name == CALL and _is_entry(vars(model).get("forward"), "forward")
        if not (is_checked_later or outline.fits(model)):
            self._outline = None
        return self._outline is not None

    def detach(self) -> None:
        for member in list(self._members):
            member.undo()
        self.snapshots.clear()

    def warn_once(self, reason: str, stacklevel: int = 1) -> None:
        self.journal.unfused[reason] = None
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self._name} runs unfused: {reason}.", stacklevel=stacklevel + 1)

    def finish(self, module: GraphModule) -> Callable[..., Any]:
        compiler = dynamo.inductor(None, {}) if self.options.inductor else None
        function = backend.finish(module, self.options, self.replayers, compiler, self.inspect)
        function = function or backend.as_captured(module, self.inspect)
        return self.results.noting(function) if self._has_heads else function

    def defer(self) -> None:
        _thread.is_deferred = True
        self.journal.unfused[_DEFERRED] = None

    def inspect(self, graph: Graph) -> None:
        """Subclasses may look at each graph, and add to it, just before it is lowered."""

    def report(self, outcome: regions.Outcome) -> None:
        """Called after each attempt to capture a function. `explain` overrides it."""
        self._has_regions |= outcome.graph is not None
        self.journal.note(outcome)

    def watch_norm(self, norm: Norm, owner: object, reason: str | None) -> None:
        activity.fused_runs += reason is None
        self.lone_norms += 1


class Member(Attachment):
    """One module of a fused model."""

    def __init__(self, module: nn.Module, fusion: Fusion, is_root: bool = False) -> None:
        self.fusion, self.is_root = fusion, is_root
        self._functions: dict[CodeType, regions.Function | None] = {}
        self._checkpoint_ran_fused, self._is_head = True, False
        super().__init__(module)

    def note_norms(self, has_norms: bool) -> None:
        """A module without any may be a head. That changes if it is given a norm later."""
        if self._is_head == has_norms:
            self._is_head = not has_norms
            self._functions.clear()

    def detach(self) -> None:
        """Also called when the module dies, so that no collection is needed to free the graphs."""
        super().detach()
        if self.is_root and self.fusion.replayers:
            self.fusion.replayers.release()

    def undo(self) -> None:
        self.is_undone = True
        self.detach()
        self._functions.clear()

    def expect_norms(self) -> None:
        for function in filter(None, list(self._functions.values())):
            function.expect_norms()

    def add_method(self, name: str) -> None:
        """Give a method an entry, unless the user has overridden it on the instance."""
        current = vars(self.module()).get(name)
        is_free = current is None or (_is_entry(current, name) and current.owner is not self)
        if is_free and dynamo.plain_method(self.module(), name):
            self.add(name, Entry)

    def note_outer_compiler(self) -> None:
        if not _thread.is_capturing and not is_exporting():
            self.fusion.warn_once(_OUTER_COMPILER)

    def steps_aside(self, name: str, callback: object) -> bool:
        if callback and callback is not _on_frame:
            self.note_outer_compiler()
            return True
        return (self.is_root and self.fusion.is_idle(self.module(), name)) or _is_being_traced()

    def enter(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, outer = self.module(), _thread.fusion
        if (
            is_recomputation := is_inside_backward()
        ):  # a recomputation must save what its forward did
            is_fused = self._checkpoint_ran_fused
        else:
            is_fused = (obstacle := obstacle_to_capture()) is None
            if has_saved_tensor_hooks():
                self._checkpoint_ran_fused = is_fused
            elif _thread.is_deferred:
                is_fused = False
            if obstacle:
                self.fusion.warn_once(obstacle, stacklevel=4)
        if not is_fused:
            return stock_method(module, name)(*args, **kwargs)
        if outer is not self.fusion:
            _thread.unchecked = module
            self.fusion.deferral.calls += 1
        _thread.fusion, runs_before = self.fusion, activity.fused_runs
        try:
            if is_recomputation:
                with metadata.as_in_forward((*args, *kwargs.values())):
                    return self._call(module, name, args, kwargs)
            result = self._call(module, name, args, kwargs)
        except BaseException:
            if outer is None:
                regions.retry_recent_failures()
            raise
        finally:
            _thread.fusion, is_deferred = outer, _thread.is_deferred
            if outer is not self.fusion:
                _thread.unchecked = None
            if outer is None:
                regions.failures.recent.clear()
                _thread.is_deferred = False
        if activity.fused_runs == runs_before and self.is_root and name == CALL and not is_deferred:
            self.fusion.note_unfused_call(module)
        return result

    def _call(self, module: nn.Module, name: str, args: Any, kwargs: Any) -> Any:
        if name == CALL:
            if is_hooked := has_hooks(module):
                self.add_method("forward")  # so that the hooks run as written, around a region
            is_hooked = is_hooked or guards.global_hooks_are_due()
            own = vars(module).get("forward")
            if is_hooked or not (own is None or (_is_entry(own, "forward") and own.owner is self)):
                return _watched(stock_method(module, CALL), args, kwargs)
            name = "forward"
        function = dynamo.plain_method(module, name)
        if function is None:
            return _watched(stock_method(module, name), args, kwargs)
        return self.run(function, (module, *args), kwargs)

    def function_for(self, code: CodeType) -> regions.Function | None:
        """This module's own copy of the code. None if the code is unlikely to run a norm."""
        if code not in self._functions:
            is_wanted = reach.may_run_a_norm(code, self.module())
            is_wanted &= code.co_name == "forward" or not self._is_head
            copy = (
                regions.Function(
                    code.replace(), code.co_name, self.reference, self.fusion, self._is_head
                )
                if is_wanted
                else None
            )
            self._functions.setdefault(code, copy)
        return self._functions[code]

    def run(self, function: FunctionType, args: Any, kwargs: Any) -> Any:
        if function.__code__ in norms.STOCK_CODE:
            return norms.run_alone(function, args, kwargs, self.fusion.watch_norm)
        if self._is_head and has_saved_tensor_hooks():  # A checkpoint recomputes from copies.
            return function(*args, **kwargs)
        self.fusion.lone_norms += isinstance(self.module(), reach.SAMPLE_NORMS)
        own = self.function_for(function.__code__)
        if own is None:
            return _watched(function, args, kwargs)
        if own.has_captures and has_dispatch_mode() and guards.is_non_reentrant_recomputation():
            with backend.modes_in_graphs_alone():
                return _watched(own.standing_for(function), args, kwargs)
        lone_norms = self.fusion.lone_norms
        result = _watched(own.standing_for(function), args, kwargs)
        if self.fusion.lone_norms != lone_norms:
            own.expect_norms()
        return result


def _is_entry(value: Any, name: str) -> bool:
    return type(value) is Entry and value.name == name


def _watched(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    frames.set_callback(_on_frame)
    try:
        return function(*args, **kwargs)
    finally:
        frames.set_callback(None)


def _member_among(values: Any) -> Member | None:
    for value in values:
        for each in value[:2] if type(value) is tuple else (value,):  # a decorator's `*args`
            if (member := attachment_of(each)) is not None:
                return member  # type: ignore[no-any-return]
    return None


def _on_frame(frame: frames.Frame, *cache: Any) -> frames.Verdict:
    """Dynamo calls this for each Python frame of a fused call for which it has no code."""
    code = frame.f_code
    if function := regions.function_of(code):
        if has_dispatch_mode() or has_global_hooks() or _is_being_traced():
            return frames.AS_WRITTEN
        if _thread.unchecked is not None and _thread.fusion is not None:
            # The model can have changed only if a guard has failed, as one just has.
            _thread.fusion.follow_changes(_thread.unchecked)
            _thread.unchecked = None
        _thread.is_capturing = True
        try:
            verdict = function.on_miss(frame, cache)
            if _thread.fusion is not None:
                _thread.fusion.snapshots.speed_up(verdict, frame.f_locals)
            return verdict
        finally:
            _thread.is_capturing = False
    if code is norms.FUNCTIONAL_CODE or code in norms.STOCK_CODE:
        return frames.redirect(code, _on_redirected_call)
    if code in norms.SAMPLE_FUNCTIONAL_CODE and _thread.fusion is not None:
        _thread.fusion.lone_norms += 1
    member = _member_among(frame.f_locals.values())
    if member is None:
        return frames.AS_WRITTEN_WITH_CALLEES
    if member.function_for(code) is None:
        return frames.AS_WRITTEN
    return frames.redirect(code, _on_redirected_call)


def _on_redirected_call(function: FunctionType, args: Any, kwargs: Any) -> Any:
    callback, fusion = frames.set_callback(None), _thread.fusion
    try:
        if callback is not _on_frame or fusion is None or _is_being_traced():
            return function(*args, **kwargs)
        if function.__code__ is norms.FUNCTIONAL_CODE or function.__code__ in norms.STOCK_CODE:
            return norms.run_alone(function, args, kwargs, fusion.watch_norm)
        member = _member_among((*args, *kwargs.values(), *entries.captured_by(function)))
        if member is None or member.function_for(function.__code__) is None:
            return function(*args, **kwargs)  # With our callback, this would recurse.
        return member.run(function, args, kwargs)
    finally:
        frames.set_callback(callback)


frames.hide(_on_redirected_call)
