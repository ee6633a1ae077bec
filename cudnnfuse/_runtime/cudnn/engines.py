"""From a graph to an executable plan: cuDNN's heuristics, the disk store, and execution."""

import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import current_stream
from .. import source, store
from ..plan import BuildOptions, Knobs, Refusal
from ..progress import waiting
from ..recording import are_launches_skipped, current_recorder
from ..side_stream import keep_for_capture
from .builder import Builder, Problem, uid_of
from .frontend import frontend, handle_for

Operands = dict[str, Tensor | float | None]

_uid_of = cache(uid_of)


class Graph(NamedTuple):
    problem: Problem
    add_nodes: Callable[[Builder], None]
    constants: Mapping[str, float] = {}  # scalars that every execution is given
    has_reductions: bool = False
    barred_notes: Sequence[str] = ()  # no engine may have one of these numerical or behaviour notes
    max_workspace_bytes: int | None = None


def fingerprint(device: torch.device) -> dict[str, str]:
    cudnn = frontend()
    handle_for(device)
    return {
        "gpu": torch.cuda.get_device_name(device),
        "cudnn": str(cudnn.backend_version()),
        "frontend": cudnn.__version__,
        "graph_source": source.digest("_ops/**/*.py", "_ir/*.py", "_runtime/cudnn/*.py"),
    }


def operation_graph(graph: Graph, **options: Any) -> Any:
    """The frontend's validated graph. This much needs no GPU."""
    builder = Builder(graph.problem, **options)
    graph.add_nodes(builder)
    builder.graph.validate()
    builder.graph.build_operation_graph()
    return builder.graph


def _check_expressible(graph: Graph, options: BuildOptions) -> None:
    """Refuse what cuDNN has no way to be asked."""
    if (alignment := graph.problem.alignment) < 16:
        raise Refusal(f"its graphs need operands aligned to 16 bytes, not {alignment}")
    if options.deterministic and graph.has_reductions:
        raise Refusal("its reductions are not deterministic")


def _ask_heuristics(graph: Any) -> None:
    graph.create_execution_plans([frontend().heur_mode.A, frontend().heur_mode.FALLBACK])


def _bar_engines(graph: Any, described: Graph) -> None:
    """Call it after the engines have been listed, since it filters only those."""
    for kind, bar in (
        (frontend().numerical_note, graph.deselect_numeric_notes),
        (frontend().behavior_note, graph.deselect_behavior_notes),
    ):
        if notes := [x for name, x in kind.__members__.items() if name in described.barred_notes]:
            bar(notes)
    if described.max_workspace_bytes is not None:
        graph.deselect_workspace_greater_than(described.max_workspace_bytes)


def _builds(graph: Any, index: int) -> bool:
    try:
        graph.build_plan_at_index(index)
    except (RuntimeError, ValueError, frontend().cudnnGraphNotSupportedError):
        return False
    return True


def candidates(described: Graph, options: BuildOptions, most: int | None = None) -> list[Knobs]:
    """The heuristics' engines and their settings, best guess first."""
    _check_expressible(described, options)
    with handle_for(described.problem.device).borrowed() as handle:
        graph = operation_graph(described, handle=handle)
        _ask_heuristics(graph)
        _bar_engines(graph, described)
        every = range(graph.get_execution_plan_count())
        # The frontend goes on listing a barred engine, and only a build tells.
        allowed = (at for at in every if not described.barred_notes or _builds(graph, at))
        found = map(graph.get_engine_and_knobs_at_index, islice(allowed, most))
        return [
            {"engine": engine, **{knob.name: value for knob, value in knobs.items()}}
            for engine, knobs in found
        ]


def _select(graph: Any, knobs: Knobs) -> None:
    kinds = frontend().knob_type.__members__
    try:
        settings = {kinds[name]: value for name, value in knobs.items() if name != "engine"}
        graph.create_execution_plan(knobs["engine"], settings)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = f"{knobs} does not describe one of its engines: {error}"
        # A RuntimeError may as well be a failing device.
        raise Refusal(reason, about_machine=isinstance(error, RuntimeError)) from error


@lru_cache(maxsize=256)
def _by_value(number: float) -> Tensor:
    return torch.full((1, 1, 1, 1), number, dtype=torch.float32, device="cpu")


def _deserialize(graph: Any, handle: Any, blob: bytes) -> None:
    try:
        graph.deserialize(handle, blob, run_warmup=False)
    except TypeError:  # frontend 1.28 takes a list, and has no such option
        graph.deserialize(handle, list(blob))


class Engine:
    """A built plan, run on tensors and numbers given by name."""

    def __init__(self, graph: Graph, options: BuildOptions) -> None:
        _check_expressible(graph, options)
        problem = graph.problem
        self._device, self._handle = problem.device, handle_for(problem.device)
        key = json.dumps([problem.fields(), options.knobs], sort_keys=True)
        label = "cudnn_plan", key, fingerprint(self._device)
        self._graph = self._restore(store.load(*label))
        self.from_disk = self._graph is not None
        if self._graph is None:
            store.check_may_build(str(problem))
            with waiting(f"building cuDNN's plan for {problem}"):
                self._graph = self._build(graph, options.knobs)
            store.save(*label, bytes(self._graph.serialize()))
        self.workspace_bytes: int = self._graph.get_workspace_size()
        self._constants = {uid_of(name): _by_value(x) for name, x in graph.constants.items()}
        # This also runs at exit, where the frontend would report each graph that is left as a leak.
        weakref.finalize(self, vars(self).clear)

    def _build(self, described: Graph, knobs: Knobs | None) -> Any:
        with self._handle.borrowed() as handle:
            graph = operation_graph(described, handle=handle)
            if knobs:
                _select(graph, knobs)
            else:
                _ask_heuristics(graph)
            _bar_engines(graph, described)
            graph.check_support()
            graph.build_plans()
        return graph

    def _restore(self, blob: bytes | None) -> Any:
        if blob is None:
            return None
        with self._handle.borrowed() as handle:
            graph = frontend().pygraph(handle=handle)
            try:
                _deserialize(graph, handle, blob)
            except (RuntimeError, ValueError, frontend().cudnnGraphNotSupportedError):
                return None  # whole on disk, but not for this cuDNN after all: build it again
        return graph

    def __call__(self, operands: Operands) -> None:
        """Names that the graph does not use are ignored."""
        if are_launches_skipped():
            return
        bound = self._constants.copy()
        for name, operand in operands.items():
            if operand is not None:
                bound[_uid_of(name)] = (
                    operand if isinstance(operand, Tensor) else _by_value(operand)
                )
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        with self._handle.borrowed() as handle:
            if torch.cuda.is_current_stream_capturing():
                keep_for_capture(self, current_stream(self._device.index))
            self._graph.execute(bound, workspace, handle=handle)
        if recorder := current_recorder():
            recorder.note_call(self, operands)
