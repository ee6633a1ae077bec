"""Decides how much of a function is captured, and when to stop trying."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.parameter import is_lazy

from ..._runtime.progress import waiting
from .. import dynamo
from ..backend import match
from . import frames, heads, metadata, reach, tracer
from .deferral import Deferral
from .tails import Tail

MAX_CAPTURES_PER_MODE = 8  # past these the function runs as written, and its callees are regions
MAX_CAPTURES = 64
MAX_RETRIES = 3

_LOSS_FOLLOWS = "what follows holds no norm, and depends on other inputs"
_TAIL_CHANGES = "what follows holds no norm, and differs from call to call"


class Outcome(NamedTuple):
    """What became of one attempt to capture a function."""

    module: nn.Module
    function: str
    graph: GraphModule | None  # None if the function runs as written
    ending: str


class Compiler(Protocol):
    """What regions need of a fused model."""

    hook_count: int
    deferral: Deferral
    results: heads.Results

    def defer(self) -> None: ...

    def finish(self, module: GraphModule) -> Callable[..., Any]: ...

    def report(self, outcome: Outcome) -> None: ...


class _Mode(NamedTuple):
    """The state that programs normally switch. Each mode has its own limit of captures."""

    training: bool
    grad: bool
    autocast: bool
    hooks: int


class _Failures(threading.local):
    def __init__(self) -> None:
        self.recent: list[tuple[weakref.ref[Function], _Mode | None]] = []


failures = _Failures()
_by_code: weakref.WeakValueDictionary[int, "Function"] = weakref.WeakValueDictionary()


def function_of(code: CodeType) -> "Function | None":
    return _by_code.get(id(code))


def retry_recent_failures() -> None:
    """Call this after a call has raised, since that error may be why its tracing failed."""
    for reference, mode in failures.recent:
        if (function := reference()) and function.retries < MAX_RETRIES:
            function.retries += 1
            function.given_up.discard(mode)


class Function:
    """One module's own copy of a function, or of the rest of one after a graph break."""

    def __init__(
        self,
        code: CodeType,
        name: str,
        module: Callable[[], Any],
        compiler: Compiler,
        is_head: bool = False,
    ) -> None:
        self.code, self.name, self._is_head = code, name, is_head
        self.given_up: set[_Mode | None] = set()  # None stands for every mode
        self.retries = 0
        self._module, self._compiler = module, compiler
        self._history = tracer.new_history()
        self._captures: Counter[_Mode] = Counter()
        self._stop_at: dict[_Mode, tuple[int, str]] = {}
        self._fixed: dict[tuple[_Mode, int | None], list[frames.Verdict]] = {}  # by where they stop
        self._operations = 0  # of its last capture
        self._tails: dict[_Mode, list[str]] = {}
        self._continuations: list[Function] = []
        _by_code[id(code)] = self
        self._verdicts: list[frames.Verdict] = []
        weakref.finalize(self, frames.forget, code, self._verdicts).atexit = False

    @property
    def has_captures(self) -> bool:
        return bool(self._captures)

    def standing_for(self, original: FunctionType) -> FunctionType:
        """The copy as a function. It is not kept, as its closure or defaults may hold the model."""
        function = FunctionType(
            self.code, original.__globals__, None, original.__defaults__, original.__closure__
        )
        function.__kwdefaults__ = original.__kwdefaults__
        return function

    def expect_norms(self) -> None:
        """A norm is new, or has run outside any graph. So retry, if the trace had found none."""
        if None in self.given_up and self.retries < MAX_RETRIES:
            self.retries += 1
            self.given_up.discard(None)

    def on_miss(self, frame: frames.Frame, cache: tuple[Any, Any]) -> frames.Verdict:
        """Decides what to do with a call that no earlier capture fits."""
        module = self._module()
        if None in self.given_up or module is None or tracer.is_disabled():
            return frames.AS_WRITTEN
        if self._is_head and not self._compiler.results.are_all(frame.f_locals.values()):
            return frames.AS_WRITTEN_WITH_CALLEES
        autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        mode = _Mode(module.training, torch.is_grad_enabled(), autocast, self._compiler.hook_count)
        # Dynamo would initialise a lazy module, and then take back the random numbers.
        if mode in self.given_up or any(map(is_lazy, (*module.parameters(), *module.buffers()))):
            return frames.AS_WRITTEN
        with tracer.lock:
            if cache[0] is None:  # `torch.compiler.reset` drops the graphs
                self._captures.clear()
                self._fixed.clear()
            total = self._captures.total() + len(self.given_up)
            if self._captures[mode] >= MAX_CAPTURES_PER_MODE or total >= MAX_CAPTURES:
                return self._give_up(mode, "something that it reads keeps changing")
            if self._defers(mode):
                self._compiler.defer()
                return frames.AS_WRITTEN_WITH_CALLEES
            self._compiler.deferral.note_trace()
            with waiting(f"tracing {type(module).__name__}.{self.name}"):
                return self._capture(frame, cache, mode)

    def _defers(self, mode: _Mode) -> bool:
        has_trained = any(each.grad for each in self._captures)
        is_validation = has_trained and not (mode.grad or self._captures[mode])
        validation = mode if is_validation else None
        return self._compiler.deferral.defers(self._module(), self._operations, validation)

    def _capture(self, frame: frames.Frame, cache: tuple[Any, Any], mode: _Mode) -> frames.Verdict:
        stop_at, why_stop = self._stop_at.get(mode, (None, ""))
        trace, attributes = (
            tracer.Trace(stop_at, self._module),
            reach.attributes_to_norms(self._module()),
        )
        graphs: list[GraphModule] = []
        has_symbols = False

        def norms_lie_ahead() -> bool:
            is_named = not attributes.isdisjoint(trace.attributes_ahead())
            is_pending = any(map(reach.modules_with_norms, trace.calls_pending()))
            return not trace.has_stopped and (is_named or is_pending)

        def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            nonlocal has_symbols
            has_symbols = dynamo.has_symbolic_sizes(graph.graph)
            if any(map(dynamo.switches_inference_mode, graph.graph.nodes)):
                trace.obstacle = "a change of inference mode, which an error would leave on"
                tracer.discard()
            goes_on = tracer.graph_break(graph) is not None and norms_lie_ahead()
            origins = metadata.Origins(graph.graph, trace.stand_ins.positions_in(inputs))
            has_norm = match(graph)
            is_whole_head = self._is_head and tracer.graph_break(graph) is None
            is_region = has_norm or (is_whole_head and heads.has_convolutions(graph.graph))
            if not (is_region or goes_on):
                tracer.discard()
            # Ending early would lose the patterns of later norms, so it needs a second capture.
            may_end_early = has_norm and (not goes_on or self._captures[mode])
            if may_end_early and self._finds_loss(graph, trace, mode):
                tracer.discard()
            if origins.obstacle:
                trace.obstacle = origins.obstacle
                tracer.discard()
            graphs.extend([graph] * is_region)
            return origins.labelling(self._compiler.finish(graph))

        verdict = trace.run(frame, cache, backend, self._history)
        self._verdicts += [verdict] if verdict else []
        self._adopt_continuations(worth_trying=norms_lie_ahead())
        if verdict and (graphs or (norms_lie_ahead() and self._continuations)):
            self._captures[mode] += 1
            self._operations = trace.operations
            # A graph for fixed sizes keeps serving them, with its own choices and CUDA graphs.
            fixed = self._fixed.setdefault((mode, stop_at), [])
            if has_symbols:
                frames.yield_to(fixed, verdict)
            else:
                fixed.append(verdict)
            for graph in graphs:
                ending = why_stop if trace.has_stopped else tracer.graph_break(graph)
                if ending and ending.startswith("step_unsupported"):
                    ending = trace.obstacle
                self._compiler.report(Outcome(self._module(), self.name, graph, ending or ""))
            return verdict
        if self._stop_at.get(mode, (None,))[0] == stop_at:
            self._stop_before_obstacle(trace, mode)
        if self._stop_at.get(mode, (None,))[0] != stop_at:
            return self._capture(frame, cache, mode)
        reason = why_stop if trace.has_stopped else trace.obstacle
        return self._give_up(mode if reason else None, reason)

    def _finds_loss(self, graph: GraphModule, trace: tracer.Trace, mode: _Mode) -> bool:
        tail = Tail(graph.graph)
        keeps_changing = self._tails.setdefault(mode, tail.outline) != tail.outline
        stop_at = tail.stop_before_loss(trace.stops, keeps_changing)
        # An earlier stop has itself changed the tail, so that stop's reason still holds.
        _, why_changed = self._stop_at.get(mode, (None, _TAIL_CHANGES))
        reason = _LOSS_FOLLOWS if tail.reads_new_input else why_changed
        return stop_at is not None and self._stop_earlier(mode, stop_at, reason)

    def _stop_before_obstacle(self, trace: tracer.Trace, mode: _Mode) -> None:
        """An obstacle in a loop makes Dynamo drop the function, even the network before it."""
        statements = [stop for stop in trace.stops if stop.starts_statement]
        if trace.obstacle and statements and trace.first_norm is not None:
            last = statements[-1]
            if last.operations_before > trace.first_norm:
                self._stop_earlier(mode, last.instruction, trace.obstacle)

    def _stop_earlier(self, mode: _Mode, instruction: int, reason: str) -> bool:
        """The stop only ever moves earlier, which bounds the number of attempts."""
        is_earlier = mode not in self._stop_at or instruction < self._stop_at[mode][0]
        if is_earlier:
            self._stop_at[mode] = instruction, reason
        return is_earlier

    def _adopt_continuations(self, worth_trying: bool) -> None:
        for code in frames.continuations(self.code):
            if function_of(code) is None:
                rest = Function(code, self.name, self._module, self._compiler)
                rest.given_up = set() if worth_trying else {None}
                self._continuations.append(rest)

    def _give_up(self, mode: _Mode | None, reason: str) -> frames.Verdict:
        self.given_up.add(mode)
        failures.recent.append((weakref.ref(self), mode))
        if reason:
            self._compiler.report(Outcome(self._module(), self.name, None, reason))
        return frames.AS_WRITTEN
