"""Builds and caches plans, and hands a problem to the next choice when one is refused."""

import time
from collections import Counter
from functools import partial
from typing import Any, Generic

import torch

from .._runtime.plan import BuildOptions, Refusal, Run
from .._runtime.store import CacheMiss
from .._torch_private import is_profiling, profiler_range
from . import tuned
from .backends import build, remember
from .cache import CacheInfo, LruCache
from .problem import Choice, Problem
from .report import PlanInfo, note, recordings
from .settings import Settings, replaced

MAX_PLANS = 4096

_misses: Counter[str] = Counter()


def build_options(settings: Settings, deterministic: bool) -> BuildOptions:
    return BuildOptions(None, settings.spare_sms, settings.cooperative is not False, deterministic)


class CachedPlan(Generic[Run]):
    """The plan in force for one problem under one setting."""

    info: PlanInfo
    from_disk: bool
    seconds: float  # spent on building or loading it

    def __init__(self, problem: Problem[Run], settings: Settings, deterministic: bool) -> None:
        started = time.perf_counter()
        self._problem, self._settings = problem, settings
        self._options = build_options(self._settings, deterministic)
        self._tuned = self._tuned_choices()
        self._build(self._tuned[0] if self._tuned else self._untuned_choice())
        self.seconds = time.perf_counter() - started
        _misses["disk_hits" if self.from_disk else "builds"] += 1

    def _run(self, *operands: object, **options: object) -> object:
        plan, info, choice = self._current
        try:
            if is_profiling():
                with profiler_range(f"cudnnfuse::{info.pattern} {info.direction}"):
                    result = plan.run(*operands, **options)
            else:
                result = plan.run(*operands, **options)
        except Refusal as refusal:
            remember(refusal, self._problem, choice.backend, self._options_for(choice))
            self._build(self._choice_after(choice, refusal))
            return self._run(*operands, **options)
        if recordings.open:
            note([info])
        return result

    run: Run = _run  # type: ignore[assignment]

    def _build(self, choice: Choice) -> None:
        """Build the plan of this choice, or of the first fallback that is not refused."""
        problem = self._problem
        try:
            plan = build(problem, choice.backend, self._options_for(choice))
        except Refusal as refusal:
            return self._build(self._choice_after(choice, refusal))
        except CacheMiss as miss:
            if not problem.is_optional:
                raise
            return self._build(Choice("torch", str(miss)))
        self.from_disk = plan.from_disk
        self.info = info = PlanInfo(
            problem.op,
            problem.direction,
            problem.pattern,
            choice.backend,
            choice.reason,
            plan.workspace_bytes,
            problem.reserve_bytes,
            problem,
        )
        self._current = plan, info, choice  # at once, since other threads may be running it

    def _options_for(self, choice: Choice) -> BuildOptions:
        return self._options._replace(knobs=choice.knobs)

    def _choice_after(self, refused: Choice, refusal: Refusal) -> Choice:
        if self._problem.is_optional:
            return Choice("torch", f"cuDNN refused: {refusal}")
        if refused in self._tuned:
            later = self._tuned[self._tuned.index(refused) + 1 :]
            return later[0] if later else self._untuned_choice()
        if refused.backend == "cudnn" and not refused.is_last_resort:
            reason = f"cuDNN refused: {refusal}"
            return Choice("cuda", reason, is_last_resort=True)
        if (
            self._settings.backend == "auto"
            and refusal.about_machine
            and not refused.is_last_resort
        ):
            return Choice("cudnn", f"the kernels cannot run here: {refusal}", is_last_resort=True)
        earlier = f" ({refused.reason})" if refused.is_last_resort else ""
        raise RuntimeError(f"cannot run {self._problem}: {refusal}{earlier}") from refusal

    def _tuned_choices(self) -> list[Choice]:
        settings = self._settings
        if settings.backend != "auto" or not settings.tuned or self._problem.torch_only():
            return []
        choices = tuned.choices_for(self._problem, self._options)
        return [choice for at, choice in enumerate(choices) if choice not in choices[:at]]

    def _untuned_choice(self) -> Choice:
        problem, asked = self._problem, self._settings.backend
        if choice := problem.torch_only():
            return choice
        if asked == "auto" or (asked == "cuda" and problem.is_optional):
            return problem.rule()
        return Choice(asked, f"the {asked} backend was asked for")


_plans: LruCache[tuple[str, Settings, bool], CachedPlan[Any]] = LruCache(MAX_PLANS)


def prepare(problem: Problem[Run], settings: Settings) -> CachedPlan[Run]:
    if settings.sizes_change:  # No plan depends on it.
        settings = replaced(settings, sizes_change=False)
    key = problem.key, settings, torch.are_deterministic_algorithms_enabled()
    return _plans.find(key) or _plans.make(key, partial(CachedPlan, problem, *key[1:]))


def prepare_if_allowed(problem: Problem[Run], settings: Settings) -> CachedPlan[Run] | None:
    """None if the plan is not stored and may not be built. The caller then uses torch's own op."""
    try:
        return prepare(problem, settings)
    except CacheMiss:
        return None


def cache_info() -> CacheInfo:
    """How the plan cache has fared in this process."""
    return CacheInfo(
        _plans.hits, _misses["disk_hits"], _misses["builds"], len(_plans), _plans.max_size
    )


def forget(problem: Problem[Any]) -> None:
    """Make "auto" choose afresh at the problem's next call."""
    _plans.discard(lambda key: key[0] == problem.key and key[1].backend == "auto")


def clear_plans() -> None:
    _plans.clear()
    tuned.forget()
