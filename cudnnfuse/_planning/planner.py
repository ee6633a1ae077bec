"""Builds and caches plans, and hands a problem to the kernels when cuDNN refuses it."""

from collections import Counter
from importlib import import_module
from typing import Any

import torch

from .._backends import BuildOptions, Plan, Refusal
from .._problem import Problem, ReserveLayout
from . import rules
from .cache import CacheInfo, LruCache
from .report import PlanInfo, recordings
from .rules import Choice
from .settings import Settings

MAX_PLANS = 4096

_Key = tuple[Problem, Settings, bool]
_misses: Counter[str] = Counter()


def build(problem: Problem, backend: str, options: BuildOptions) -> Plan:
    # Imported here, so that cuDNN and cuda-python load on first GPU use.
    plan: Plan = import_module(f"..._backends.{backend}", __name__).build(problem, options)
    return plan


class CachedPlan:
    """The plan in force for one problem under one setting."""

    info: PlanInfo

    def __init__(self, key: _Key) -> None:
        self._problem, settings, deterministic = key
        self._options = BuildOptions(None, settings.spare_sms, settings.cooperative, deterministic)
        choice = _choose(self._problem, settings)
        try:
            self._adopt(choice)
        except Refusal as refusal:
            self._take_over(choice.backend, refusal)
        _misses["builds"] += 1

    def run(self, *operands: Any) -> Any:
        plan, info = self._current
        try:
            result = plan.run(*operands)
        except Refusal as refusal:
            self._take_over(info.backend, refusal)
            return self.run(*operands)
        for recording in recordings.open:
            recording.append(info)
        return result

    def _adopt(self, choice: Choice) -> None:
        problem = self._problem
        plan = build(problem, choice.backend, self._options._replace(knobs=choice.knobs))
        has_reserve = problem.op in ("batch_norm_act", "scale_bias_add_relu")
        self.info = PlanInfo(
            problem.op,
            problem.direction,
            problem.pattern,
            choice.backend,
            choice.reason,
            plan.workspace_bytes,
            ReserveLayout(problem).total_bytes if has_reserve else 0,
            problem,
        )
        self._current = plan, self.info  # one assignment, for the threads that are running it

    def _take_over(self, refuser: str, refusal: Refusal) -> None:
        if refuser != "cudnn":
            raise RuntimeError(f"cannot run {self._problem}: {refusal}") from refusal
        self._adopt(Choice(_successor(self._problem), f"cuDNN refused: {refusal}"))


def _successor(problem: Problem) -> str:
    """The project has no convolution of its own."""
    return "torch" if problem.routine == "convolve_with_sums" else "cuda"


def _choose(problem: Problem, settings: Settings) -> Choice:
    if choice := rules.torch_only(problem):
        return choice
    if settings.backend == "auto":
        return rules.by_rule(problem)
    backend = _successor(problem) if settings.backend == "cuda" else settings.backend
    return Choice(backend, f"the {settings.backend} backend was asked for")


_plans: LruCache[_Key, CachedPlan] = LruCache(CachedPlan, MAX_PLANS)


def prepare(problem: Problem, settings: Settings) -> CachedPlan:
    return _plans.get((problem, settings, torch.are_deterministic_algorithms_enabled()))


def cache_info() -> CacheInfo:
    """How the plan cache has fared in this process."""
    return CacheInfo(
        _plans.hits, _misses["disk_hits"], _misses["builds"], len(_plans), _plans.max_size
    )


def clear_plans() -> None:
    _plans.clear()
