"""`explain`: run the model once as `fuse` would, and note what becomes of each norm."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from .._api.scratch import scratch_buffers, scratch_random_state
from .._ops import Norm
from .._planning import PlanInfo, record
from .._torch_private import tree_map_only
from . import checkpoints, fallback, replay, traffic
from .backend import Options
from .capture.entries import attachment_of
from .capture.fusion import Fusion, fusion_of, obstacle_to_capture
from .capture.reach import NORMS
from .capture.regions import Outcome
from .dynamo import example, usual
from .ir import nodes, ops
from .layout.rewriting import WEIGHT
from .lift import spellings
from .model import checked_model
from .report import Conversion, Leftover, Refused, Region, Report, Row

_NOT_SEEN = "it was not called"
_IN_NO_REGION = "it lies in no region"
_NOT_REWRITTEN = "a pass raised an error, so its region runs as stock"
_PASS_RAISED = "a pass raised {}. Please report this bug"
_CHANNELS_LAST = (
    "The data is channels-first, and on the CPU. On a GPU, fuse runs large feature maps "
    "channels-last, and then fuses more."
)


class _Observation(NamedTuple):
    vectors: Sequence[Tensor | None]
    site: ops.Site
    plan: PlanInfo | None  # None if the norm was left alone


class _Trial(Fusion):
    """A fusion that records what happens. While it is attached, it overrides any other."""

    def __init__(self, model: nn.Module, plans: list[PlanInfo]) -> None:
        self.observations: list[_Observation] = []
        self.regions: list[Region] = []
        self.refusals: Counter[tuple[str, str]] = Counter()
        self.conversions: Counter[tuple[str, str, str]] = Counter()
        self.traffic: list[traffic.Traffic] = []  # one for each run of a graph
        self._stock_traffic: dict[Graph, dict[str, int]] = {}
        fusion = fusion_of(model)
        self._has_inductor = fusion is not None and fusion.options.inductor
        self._plans = plans
        self._names = {id(module): name for name, module in _named_modules(model)}
        self._norm_count, self._replay_obstacle = 0, ""
        self._replay_cuts: tuple[str, ...] = ()
        super().__init__(model, Options(group_casts=False), is_op_by_op=True)

    def may_take(self, module: nn.Module) -> bool:
        member = attachment_of(module)
        return super().may_take(module) or (member is not None and member.fusion is not self)

    def warn_once(self, reason: str, stacklevel: int = 1) -> None:
        """The report gives the reason instead."""

    def finish(self, module: GraphModule) -> Callable[..., Any]:
        if not fallback.failure(module):
            self._replay_obstacle = replay.obstacle(module.graph)
            cuts = [] if self._replay_obstacle else replay.eager_nodes(module.graph)
            self._replay_cuts = tuple(dict.fromkeys(map(nodes.name, cuts)))
            graphs = (each.graph for each in checkpoints.with_bodies(module))
            self._norm_count = sum(_norms_in(node) for graph in graphs for node in graph.nodes)
        self._stock_traffic = {
            each.graph: traffic.stock_traffic(captured)
            for each, captured in fallback.captured_graphs(module)
        }
        return super().finish(module)

    def inspect(self, graph: Graph) -> None:
        """Adds a call after each norm, since only the run knows its tensors and its plan."""
        if not nodes.match(graph.output_node(), ops.Output):
            for node in graph.nodes:  # Rewriting has failed, and the graph is as it was captured.
                for norm in spellings.norms_of(node):
                    norm.site.stop = _NOT_REWRITTEN
                    self._watch(norm, node, is_fused=node.target in spellings.API_NORMS)
            return
        excitations = {x.site: node for node in graph.nodes if (x := nodes.match(node, ops.Excite))}
        for node in list(graph.nodes):
            self.refusals.update(nodes.facts(node).refusals.items())
            if conversion := nodes.match(node, ops.Convert):
                self.conversions[_described(node, conversion)] += 1
            op = nodes.match(node, ops.NormOp)
            for norm in op.norms if op else ():
                if norm.source != "given":
                    last = excitations.get(norm.site, node)
                    self._watch(norm, last, isinstance(op, ops.Fused))
        self._count_traffic(graph)

    def _count_traffic(self, graph: Graph) -> None:
        """It is counted as the graph runs, which may be more than once."""
        found = traffic.traffic_of(graph, self._stock_traffic[graph], self._has_inductor)

        def count() -> None:
            self.traffic.append(found)

        with graph.inserting_before(graph.output_node()):
            graph.call_function(count)

    def _watch(self, norm: ops.NormOperands, last: Node, is_fused: bool) -> None:
        site = norm.site

        def observe(*vectors: Tensor | None) -> None:
            self.observations.append(
                _Observation(vectors, site, self._plans[-1] if is_fused else None)
            )

        with last.graph.inserting_after(last):
            last.graph.call_function(observe, (norm.mean, norm.weight))

    def report(self, outcome: Outcome) -> None:
        name = f"{self._names.get(id(outcome.module), '?')}.{outcome.function}"
        if outcome.graph is None:
            region = Region(name, 0, outcome.ending, "")
        elif failure := fallback.failure(outcome.graph):
            region = Region(name, 0, _PASS_RAISED.format(failure), "")
        else:
            of_replay = self._replay_obstacle, self._replay_cuts
            region = Region(name, self._norm_count, outcome.ending, *of_replay)
        self.regions.append(region)

    def watch_norm(self, norm: Norm, owner: object, reason: str | None) -> None:
        plan = None if reason else self._plans[-1]
        site = ops.Site(id(owner), stop=reason or _IN_NO_REGION)
        self.observations.append(_Observation((norm.mean, norm.weight), site, plan))


def _described(node: Node, op: ops.Convert) -> tuple[str, str, str]:
    value = example(node)
    sizes = "x".join(str(usual(size)) for size in value.shape)
    tensor = f"{str(value.dtype).removeprefix('torch.')} {sizes}"
    to = "channels-last" if op.is_entry else "stock's layout"
    return "weights" if op.reason == WEIGHT else tensor, to, op.reason


def _norms_in(node: Node) -> int:
    op = nodes.match(node, ops.NormOp)
    return sum(x.source != "given" for x in op.norms) if op else spellings.is_stored_deviation(node)


def explain(model: nn.Module, *example_inputs: Any, **example_kwargs: Any) -> Report:
    """Report what `fuse` does: its regions, each norm's pattern and backend, and why.

    Runs one forward pass in the model's present mode, so hooks fire, and a SyncBatchNorm in
    training needs every rank to call. Buffers, inputs and random state are left as they were.
    """
    checked_model(model)
    if obstacle := obstacle_to_capture():
        return _all_left(model, obstacle)
    copies: Any = tree_map_only(Tensor, Tensor.clone, (example_inputs, example_kwargs))
    # What may be fused depends on what backward will need.
    grad_mode = torch.set_grad_enabled(torch.is_grad_enabled() and model.training)
    with grad_mode, scratch_buffers(model), scratch_random_state(), record() as plans:
        trial = _Trial(model, plans)
        try:
            model(*copies[0], **copies[1])
        finally:
            trial.detach()
    return _report(model, trial)


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name or type(model).__name__, module) for name, module in model.named_modules()]


def _all_left(model: nn.Module, reason: str) -> Report:
    names = [name for name, module in _named_modules(model) if isinstance(module, NORMS)]
    return Report(tuple(Row(name, "", "", reason) for name in names), ())


def _report(model: nn.Module, trial: _Trial) -> Report:
    outcomes: dict[str, list[_Observation]] = {}
    names: dict[int | None, str] = {}
    for name, module in _named_modules(model):
        is_module = isinstance(module, NORMS)
        if is_module:
            outcomes[name] = []
        names[id(module)] = name
        for own in (module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
            for field, tensor in own:
                names.setdefault(id(tensor), name if is_module else f"{name} ({field})")
    leaves = {id(module) for module in model.modules() if not any(True for _ in module.children())}
    for seen in trial.observations:
        # Modules may share a weight, but hardly a running mean, so that is looked up first.
        keys = [*(id(vector) for vector in seen.vectors if vector is not None), seen.site.owner]
        if seen.site.is_written_out and seen.site.owner in leaves:
            keys = [seen.site.owner]
        name = next((names[key] for key in keys if key in names), type(model).__name__)
        outcomes.setdefault(name, []).append(seen)
    problems = [seen.plan._problem for seen in trial.observations if seen.plan]
    on_cpu = (problem for problem in problems if problem.device.type == "cpu")
    notes = (_CHANNELS_LAST,) * any(not problem.channels_last for problem in on_cpu)
    stops = {
        name: "; ".join(dict.fromkeys(seen.site.stop for seen in observations if seen.plan))
        for name, observations in outcomes.items()
    }
    rows = tuple(_row(name, observations) for name, observations in outcomes.items())
    refusals = tuple(Refused(*refusal, count) for refusal, count in trial.refusals.items())
    conversions = tuple(Conversion(*each, count) for each, count in trial.conversions.items())
    regions, total = tuple(dict.fromkeys(trial.regions)), sum(x.total_bytes for x in trial.traffic)
    leftovers = _by_line([each for run in trial.traffic for each in run.leftovers])
    return Report(rows, notes, regions, stops, refusals, conversions, total, leftovers)


def _by_line(leftovers: list[Leftover]) -> tuple[Leftover, ...]:
    """Each line gets the advice for its largest operation."""
    lines: dict[tuple[str, str], Leftover] = {}
    for each in sorted(leftovers, key=lambda each: -each.bytes):
        key = each.operator, each.where
        so_far = lines.get(key, each._replace(bytes=0, times=0))
        lines[key] = so_far._replace(bytes=so_far.bytes + each.bytes, times=so_far.times + 1)
    return tuple(sorted(lines.values(), key=lambda each: -each.bytes))


def _row(name: str, observations: list[_Observation]) -> Row:
    """A module that is called several times lists each of its different outcomes."""
    plans = [seen.plan for seen in observations if seen.plan]
    reasons = [seen.plan.reason if seen.plan else seen.site.stop for seen in observations]
    return Row(
        name,
        ", ".join(dict.fromkeys(plan.pattern for plan in plans)),
        ", ".join(dict.fromkeys(plan.backend for plan in plans)),
        "; ".join(dict.fromkeys(reasons)) or _NOT_SEEN,
    )
