"""From a graph to an executable plan: cuDNN's heuristics, the disk store, and execution."""

import hashlib
from functools import cache, lru_cache
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from ... import _store
from ..._problem import Problem
from ..plan import BuildOptions, Knobs, Refusal
from . import graphs
from .builder import Builder, uid_of
from .frontend import frontend, handle_for

_uid_of = cache(uid_of)

# A CUDA graph holds a plan's code without owning it, so these outlive the plan cache.
_captured: set["Engine"] = set()


@cache
def _source_digest() -> str:
    folder = resources.files(__package__)
    source = b"".join(folder.joinpath(name).read_bytes() for name in ("builder.py", "graphs.py"))
    return hashlib.sha256(source).hexdigest()[:16]


def stamp(device: torch.device) -> dict[str, str]:
    cudnn = frontend()
    handle_for(device)
    return {
        "gpu": torch.cuda.get_device_name(device),
        "cudnn": str(cudnn.backend_version()),
        "frontend": cudnn.__version__,
        "graph_source": _source_digest(),
    }


def operation_graph(problem: Problem, **options: Any) -> Any:
    """The problem's validated graph. This much needs no GPU."""
    builder = Builder(problem, **options)
    graphs.GRAPHS[problem.routine](builder)
    builder.graph.validate()
    builder.graph.build_operation_graph()
    return builder.graph


def check_expressible(problem: Problem, options: BuildOptions) -> None:
    """Refuse what cuDNN has no way to be asked."""
    if problem.alignment < 16:
        raise Refusal(f"its graphs need operands aligned to 16 bytes, not {problem.alignment}")
    if problem.window and problem.routine != "convolve_with_sums":
        raise Refusal("its batch-norm graphs cannot end in a max-pool")
    if options.deterministic and graphs.has_reductions(problem):
        raise Refusal("its reductions are not deterministic")


def _ask_heuristics(graph: Any) -> None:
    graph.create_execution_plans([frontend().heur_mode.A, frontend().heur_mode.FALLBACK])


def candidates(problem: Problem, options: BuildOptions) -> list[Knobs]:
    """The heuristics' engines and their settings, best guess first."""
    check_expressible(problem, options)
    with handle_for(problem.device).borrowed() as handle:
        graph = operation_graph(problem, handle=handle)
        _ask_heuristics(graph)
        found = map(graph.get_engine_and_knobs_at_index, range(graph.get_execution_plan_count()))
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
        raise Refusal(f"{knobs} does not describe one of its engines: {error}") from error


@lru_cache(maxsize=256)
def _by_value(number: float) -> Tensor:
    return torch.full((1, 1, 1, 1), number, dtype=torch.float32, device="cpu")


class Engine:
    """A built plan, run on tensors and numbers given by name."""

    def __init__(self, problem: Problem, options: BuildOptions) -> None:
        check_expressible(problem, options)
        self._device, self._handle = problem.device, handle_for(problem.device)
        key = repr((problem._replace(device=torch.device("cuda")), options.knobs))
        self._graph = self._restore(_store.load("cudnn_plan", key, stamp(self._device)))
        self.from_disk = self._graph is not None
        if self._graph is None:
            _store.check_may_build(str(problem))
            self._graph = self._build(problem, options.knobs)
            _store.save(
                "cudnn_plan", key, stamp(self._device), self._graph.serialize(as_bytes=True)
            )
        self.workspace_bytes: int = self._graph.get_workspace_size()
        constants = {**graphs.CONSTANTS, "slope": problem.activation.slope}
        self._constants = {uid_of(name): _by_value(value) for name, value in constants.items()}

    def _build(self, problem: Problem, knobs: Knobs | None) -> Any:
        with self._handle.borrowed() as handle:
            graph = operation_graph(problem, handle=handle)
            if knobs:
                _select(graph, knobs)
            else:
                _ask_heuristics(graph)
            graph.check_support()
            graph.build_plans()
        return graph

    def _restore(self, blob: bytes | None) -> Any:
        if blob is None:
            return None
        with self._handle.borrowed() as handle:
            graph = frontend().pygraph(handle=handle)
            try:
                graph.deserialize(handle, blob, run_warmup=False)
            except (RuntimeError, ValueError, frontend().cudnnGraphNotSupportedError):
                return None  # whole on disk, but not for this cuDNN after all: build it again
        return graph

    def __call__(self, operands: dict[str, Tensor | float | None]) -> None:
        """Names that the graph does not use are ignored."""
        bound = self._constants.copy()
        for name, operand in operands.items():
            if operand is not None:
                bound[_uid_of(name)] = (
                    operand if isinstance(operand, Tensor) else _by_value(operand)
                )
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self._device)
        with self._handle.borrowed() as handle:
            if torch.cuda.is_current_stream_capturing():
                _captured.add(self)
            self._graph.execute(bound, workspace, handle=handle)
