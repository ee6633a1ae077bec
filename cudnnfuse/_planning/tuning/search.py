"""The contest between the kernel's configurations and cuDNN's plans for one problem."""

from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from ... import _store
from ..._backends import BuildOptions, Knobs, Refusal
from ..._problem import Problem
from .. import backends, rules, tuned
from ..encoding import launch_fields
from ..planner import build_options, forget
from ..settings import Settings
from .exam import EXAMS, exam_for
from .stopwatch import Laps, Stopwatch

HEAT_LAPS = 5
FINALISTS = 3
FINAL_ROUNDS = 3
FINAL_LAPS = 7
MARGIN = 1.02  # a smaller lead over the rule's choice may be noise
# Each cuDNN plan takes 0.2 s to build, and on ResNet-50 its first is within 10% of its best.
CUDNN_REACH = 1.15
CUDNN_PLANS = 4


class Outcome(NamedTuple):
    winner: tuned.Tuned
    untuned_microseconds: float | None  # None if the rule's choice was wrong
    timed: int
    rejected: list[str]  # the candidates whose results were wrong


class _Entrant(NamedTuple):
    backend: str
    knobs: Knobs | None
    laps: Laps
    heat_time: float
    save_plan: Callable[[], None]


def can_tune(problem: Problem) -> bool:
    """Per-channel stages have nothing to tune, and a convolution's choice shapes later problems."""
    return problem.routine in EXAMS and rules.torch_only(problem) is None


def tune(problem: Problem, settings: Settings) -> Outcome:
    """Time the candidates that compute the right result, and store the fastest for "auto"."""
    options = build_options(settings, torch.are_deterministic_algorithms_enabled())
    with torch.no_grad():
        contest = _Contest(problem, options)
        contest.run_heats()
        outcome = contest.run_final()
    tuned.store(outcome.winner)
    forget(problem)
    return outcome


class _Contest:
    def __init__(self, problem: Problem, options: BuildOptions) -> None:
        self._problem, self._options = problem, options
        self._exam = exam_for(problem)
        self._stopwatch = Stopwatch(problem, self._exam.operands)
        self._entrants: list[_Entrant] = []
        self._rejected: list[str] = []
        self._refusals: list[str] = []
        self._untuned: _Entrant | None = None

    def run_heats(self) -> None:
        kernel = self._enter("cuda", None)
        for knobs in self._candidates("cuda"):
            self._enter("cuda", knobs)
        to_beat = min((entrant.heat_time for entrant in self._entrants), default=float("inf"))
        cudnn = self._enter("cudnn", None)
        if cudnn and cudnn.heat_time <= to_beat * CUDNN_REACH:
            for knobs in self._candidates("cudnn")[1:CUDNN_PLANS]:  # the first has just run
                self._enter("cudnn", knobs)
        rule = rules.by_rule(self._problem)
        if rule.knobs is not None:
            self._untuned = self._enter(rule.backend, rule.knobs)
        else:
            self._untuned = cudnn if cudnn and rule.backend == "cudnn" else kernel

    def run_final(self) -> Outcome:
        if not self._entrants:
            causes = "; ".join(self._rejected or self._refusals)
            raise RuntimeError(f"no candidate computes {self._problem}: {causes}")
        untuned = self._untuned
        others = (entrant for entrant in self._entrants if entrant is not untuned)
        finalists = sorted(others, key=lambda entrant: entrant.heat_time)[:FINALISTS]
        finalists += [untuned] if untuned else []
        laps: list[list[float]] = [[] for _ in finalists]
        for _ in range(FINAL_ROUNDS):  # in turns, so that a drifting clock favours nobody
            for finalist, own_laps in zip(finalists, laps, strict=True):
                own_laps += finalist.laps(FINAL_LAPS)
        times = [median(own_laps) for own_laps in laps]
        time, winner = min(zip(times, finalists, strict=True), key=lambda pair: pair[0])
        if untuned and times[-1] <= time * MARGIN:
            time, winner = times[-1], untuned
        winner.save_plan()
        choice = tuned.Tuned(
            launch_fields(self._problem, self._options),
            tuned.gpu_name(self._problem.device),
            winner.backend,
            winner.knobs,
            round(time, 2),
            tuned.cudnn_version() if winner.backend == "cudnn" else None,
        )
        untuned_time = round(times[-1], 2) if untuned else None
        return Outcome(choice, untuned_time, len(self._entrants), self._rejected)

    def _candidates(self, backend: str) -> list[Knobs]:
        try:
            return backends.backend_named(backend).candidates(self._problem, self._options)
        except Refusal:
            return []

    def _enter(self, backend: str, knobs: Knobs | None) -> _Entrant | None:
        """Build, check and time one candidate. None if it is refused or wrong."""
        try:
            with _store.withholding("cudnn_plan") as save_plan:
                plan = backends.build(self._problem, backend, self._options._replace(knobs=knobs))
            fault = self._exam.fault_of(plan)
        except Refusal as refusal:
            self._refusals.append(f"{backend} refused: {refusal}")
            return None
        if fault:
            self._rejected.append(f"{backend} with {knobs or 'its default knobs'}: {fault}")
            return None
        laps = self._stopwatch.laps_of(plan)
        entrant = _Entrant(backend, knobs, laps, median(laps(HEAT_LAPS)), save_plan)
        self._entrants.append(entrant)
        return entrant
