"""`explain`: run the model once as `fuse` would, and note what becomes of each batch norm."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from .._api.scratch import scratch_buffers, scratch_random_state
from .._ops import Norm
from .._planning import PlanInfo, record
from .._torch_private import BatchNorm, tree_map_only
from . import backend, fallback, replay
from .backend import Options
from .capture.entries import attachment_of
from .capture.fusion import Fusion, obstacle_to_capture
from .capture.regions import Outcome
from .match import calls, frozen, patterns, spellings
from .model import checked_model
from .passes import observers
from .report import Region, Report, Row

_NOT_SEEN = "it was not called"
_IN_NO_REGION = "it lies in no region"
_NOT_REWRITTEN = "a pass raised an error, so its region runs as stock"
_PASS_RAISED = "a pass raised {}. Please report this bug"
_CHANNELS_LAST = (
    "The data is channels-first. Channels-last is faster on a GPU, convolutions included: "
    "pass memory_format=torch.{} to .to() for the model and its inputs."
)


class _Sighting(NamedTuple):
    vectors: Sequence[Tensor | None]
    owner: int | None
    plan: PlanInfo | None
    reason: str  # why the pattern ends, or with no plan why the norm was left alone
    is_written_out: bool = False


class _Trial(Fusion):
    """A fusion that takes notes, and stands in for any other while it lasts."""

    def __init__(self, model: nn.Module, plans: list[PlanInfo]) -> None:
        self.sightings: list[_Sighting] = []
        self.regions: list[Region] = []
        self._plans = plans
        self._names = {id(module): name for name, module in _named_modules(model)}
        self._norm_count, self._replay_obstacle = 0, ""
        self._replay_cuts: tuple[str, ...] = ()
        super().__init__(model, Options(group_casts=False, replay=False))

    def may_take(self, module: nn.Module) -> bool:
        member = attachment_of(module)
        return super().may_take(module) or (member is not None and member.fusion is not self)

    def warn_once(self, reason: str, stacklevel: int = 1) -> None:
        """The report says it."""

    def finish(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not fallback.failure(module):
            self._replay_obstacle = replay.obstacle(module.graph)
            cuts = [] if self._replay_obstacle else replay.eager_nodes(module.graph)
            self._replay_cuts = tuple(dict.fromkeys(map(spellings.name, cuts)))
            self._norm_count = sum(map(self._insert_sightings, backend.with_blocks(module)))
        if function := backend.rewritten(module, inputs, self.options, self.replayers):
            return function
        for each in backend.with_blocks(module):
            self._insert_sightings(each, _NOT_REWRITTEN)
        return backend.as_captured(module)

    def _insert_sightings(self, module: GraphModule, reason: str = "") -> int:
        """Noted as the graph runs, since only then are its tensors and plans known."""
        count = 0

        def sight(vectors: Any, owner: int | None, is_fused: bool, *facts: Any) -> None:
            plan = self._plans[-1] if is_fused else None
            self.sightings.append(_Sighting(vectors, owner, plan, *facts))

        for node in list(filter(spellings.is_norm, module.graph.nodes)):
            if spellings.is_frozen_deviation(node):
                count += 1
                continue
            is_fused = calls.is_call(node)
            norms = calls.read(node).norms if is_fused else [spellings.batch_norm(node)[1]]
            why = reason or patterns.reason(node)
            for norm, owner in zip(norms, calls.owners(node), strict=True):
                if norm.source != "given":
                    count += 1
                    facts = (norm.mean, norm.weight), owner, is_fused, why
                    observers.observe(node, sight, *facts, frozen.is_written_out(norm))
        return count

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
        self.sightings.append(
            _Sighting((norm.mean, norm.weight), id(owner), plan, reason or _IN_NO_REGION)
        )


def explain(model: nn.Module, *example_inputs: Any, **example_kwargs: Any) -> Report:
    """Report what `fuse` does: its regions, each batch norm's pattern and backend, and why.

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
    names = [name for name, module in _named_modules(model) if isinstance(module, BatchNorm)]
    return Report(tuple(Row(name, "", "", reason) for name in names), ())


def _report(model: nn.Module, trial: _Trial) -> Report:
    outcomes: dict[str, list[_Sighting]] = {}
    names: dict[int | None, str] = {}
    for name, module in _named_modules(model):
        is_module = isinstance(module, BatchNorm)
        if is_module:
            outcomes[name] = []
        names[id(module)] = name
        for own in (module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
            for field, tensor in own:
                names.setdefault(id(tensor), name if is_module else f"{name} ({field})")
    leaves = {id(module) for module in model.modules() if not any(True for _ in module.children())}
    for seen in trial.sightings:
        # Modules may share a weight, but hardly a running mean, which comes first.
        keys = [*(id(vector) for vector in seen.vectors if vector is not None), seen.owner]
        if seen.is_written_out and seen.owner in leaves:
            keys = [seen.owner]
        name = next((names[key] for key in keys if key in names), type(model).__name__)
        outcomes.setdefault(name, []).append(seen)
    problems = [seen.plan._problem for seen in trial.sightings if seen.plan]
    ranks = {len(problem.shape) for problem in problems if not problem.channels_last}
    formats = {4: "channels_last", 5: "channels_last_3d"}
    notes = tuple(_CHANNELS_LAST.format(name) for rank, name in formats.items() if rank in ranks)
    stops = {
        name: "; ".join(dict.fromkeys(seen.reason for seen in sightings if seen.plan))
        for name, sightings in outcomes.items()
    }
    rows = tuple(_row(name, sightings) for name, sightings in outcomes.items())
    return Report(rows, notes, tuple(dict.fromkeys(trial.regions)), stops)


def _row(name: str, sightings: list[_Sighting]) -> Row:
    """A module that is called several times lists each of its different outcomes."""
    plans = [seen.plan for seen in sightings if seen.plan]
    reasons = [seen.plan.reason if seen.plan else seen.reason for seen in sightings]
    return Row(
        name,
        ", ".join(dict.fromkeys(plan.pattern for plan in plans)),
        ", ".join(dict.fromkeys(plan.backend for plan in plans)),
        "; ".join(dict.fromkeys(reasons)) or _NOT_SEEN,
    )
