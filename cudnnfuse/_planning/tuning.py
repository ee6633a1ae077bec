"""Times the backends' candidates for one problem, and stores the fastest."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import Knobs, Plan, Refusal, store
from .._torch_private import tree_leaves
from . import backends, tuned
from .planner import build_options, forget
from .problem import Problem
from .settings import Settings
from .timing import Timer

MARGIN = 1.02  # a smaller lead over the rule's choice may be noise
MIN_LEAD_OVER_TORCH = 2.0  # in microseconds, since a plan costs the host more than torch's call
# Each cuDNN plan takes 0.2 s to build, and on ResNet-50 its first is within 10% of its best.
CUDNN_REACH = 1.15
CUDNN_PLANS = 4
NOISE = 1e-4  # fp32 sums in another order may differ by this share of a row's largest value


class Outcome(NamedTuple):
    winner: tuned.Tuned
    untuned_microseconds: float | None  # None if the rule's choice was wrong
    timed: int
    rejected: list[str]  # the candidates whose results were wrong


class _Candidate(NamedTuple):
    microseconds: float
    backend: str
    knobs: Knobs | None
    save_plan: Callable[[], None]


def results_of(plan: Plan[Any], problem: Problem[Any]) -> list[Tensor]:
    """The numbers that a call on sample operands returns, and the vectors that it may update."""
    operands = backends.sample_operands(problem)
    results = tree_leaves(plan.run(*operands))
    results += [x for x in tree_leaves(operands) if isinstance(x, Tensor) and x.dim() == 1]
    return [result for result in results if result is not None and result.is_floating_point()]


def is_right(results: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether every element is within a rounding of the reference's. Overwrites the results."""
    matches = []
    for actual, wanted in zip(results, expected, strict=True):
        size = wanted.float().abs()
        allowed = torch.finfo(wanted.dtype).eps * size + NOISE * (size.amax(-1, keepdim=True) + 1)
        matches.append(bool(((actual.float() - wanted).abs() <= allowed).all()))
        # The next candidate reuses this memory, and must not pass by leaving it unwritten.
        actual.fill_(torch.nan)
    return all(matches)


@torch.no_grad()
def tune(problem: Problem[Any], settings: Settings) -> Outcome:
    """Time the candidates that compute the right result, and store the fastest for "auto"."""
    options = build_options(settings, torch.are_deterministic_algorithms_enabled())
    reference = problem.reference_plan() or backends.build(problem, "torch", options)
    expected = results_of(reference, problem)
    timer = Timer(problem)
    timed: list[_Candidate] = []
    rejected: list[str] = []
    refusals: list[str] = []

    def attempt(backend: str, knobs: Knobs | None) -> None:
        try:
            with store.withholding("cudnn_plan") as save_plan:
                plan = backends.build(problem, backend, options._replace(knobs=knobs))
            if backend == "torch" or is_right(results_of(plan, problem), expected):
                timed.append(_Candidate(timer.microseconds(plan), backend, knobs, save_plan))
            else:
                rejected.append(f"{backend} with {knobs or 'its default knobs'}: wrong results")
        except Refusal as refusal:
            refusals.append(f"{backend} refused: {refusal}")

    def attempt_others(backend: str, which: slice) -> None:
        with suppress(Refusal):
            for knobs in backends.backend_of(problem, backend).candidates(problem, options)[which]:
                attempt(backend, knobs)

    def fastest() -> _Candidate:
        return min(timed, key=lambda candidate: candidate.microseconds)

    if problem.is_optional:
        attempt("torch", None)
        attempt_others("cudnn", slice(None))
    else:
        attempt("cuda", None)
        attempt_others("cuda", slice(None))
        attempt("cudnn", None)
    if not timed:
        raise RuntimeError(f"no candidate computes {problem}: {'; '.join(rejected or refusals)}")
    last = timed[-1]
    is_close = last.microseconds <= fastest().microseconds * CUDNN_REACH
    if (last.backend, last.knobs) == ("cudnn", None) and is_close:
        attempt_others("cudnn", slice(1, CUDNN_PLANS))  # the first has just run

    winner, by_rule = fastest(), (problem.rule().backend, None)
    untuned = next((each for each in timed if (each.backend, each.knobs) == by_rule), None)
    lead = max(winner.microseconds * (MARGIN - 1), MIN_LEAD_OVER_TORCH * problem.is_optional)
    if untuned and untuned.microseconds <= winner.microseconds + lead:
        winner = untuned
    winner.save_plan()
    choice = tuned.Tuned(
        tuned.fields_of(problem, options),
        tuned.gpu_name(problem.device),
        winner.backend,
        winner.knobs,
        round(winner.microseconds, 2),
        tuned.cudnn_version() if winner.backend == "cudnn" else None,
    )
    tuned.store(choice)
    forget(problem)
    return Outcome(choice, untuned and round(untuned.microseconds, 2), len(timed), rejected)
