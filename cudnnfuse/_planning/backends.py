"""Asks a backend for a plan, and spares cuDNN a question that it has refused before.

A problem names its three backends, `cuda`, `cudnn` and the `torch` reference. Each has a
function for each direction, `forward(problem, options) -> Plan`, which may raise a Refusal. For a
tunable problem, the first two also list `candidates(problem, options)`. The reference makes
`sample(problem)`: operands that a plan can run on, the same at every call.
"""

from contextlib import suppress
from typing import Any

import torch

from .._runtime import store
from .._runtime.cuda import driver
from .._runtime.cudnn import engines
from .._runtime.plan import BuildOptions, Plan, Refusal, Run
from .._runtime.recording import building_a_plan
from .encoding import key_of
from .problem import Problem

_VERDICT, _MISHAP = "refusal", "mishap"  # the store's kinds


def backend_of(problem: Problem[Any], name: str) -> Any:
    return problem.backend(name)


def fingerprint(backend: str, device: torch.device) -> dict[str, str]:
    """The environment that a GPU backend's results are valid for."""
    return engines.fingerprint(device) if backend == "cudnn" else driver.fingerprint(device)


def sample_operands(problem: Problem[Any]) -> tuple[Any, ...]:
    return tuple(backend_of(problem, "torch").sample(problem))


def build(problem: Problem[Run], backend: str, options: BuildOptions) -> Plan[Run]:
    if backend == "cudnn" and (reason := store.load(_VERDICT, *_label(problem, options))):
        raise Refusal(reason.decode(errors="replace"))
    try:
        with building_a_plan():
            plan: Plan[Run] = getattr(backend_of(problem, backend), problem.direction)(
                problem, options
            )
    except Refusal as refusal:
        remember(refusal, problem, backend, options)
        raise
    except store.CacheMiss as miss:
        if backend == "cudnn" and (reason := store.load(_MISHAP, *_label(problem, options))):
            raise Refusal(reason.decode(errors="replace"), about_machine=True) from None
        if str(problem) in str(miss):
            raise
        raise store.CacheMiss(f"{problem} was not warmed up: {miss}") from None
    return plan


def remember(refusal: Refusal, problem: Problem[Any], backend: str, options: BuildOptions) -> None:
    """Store a refusal of cuDNN's. The kernels' own cost nothing to find again.

    A mishap is read only by a process that may not build, and so cannot ask again.
    """
    if backend == "cudnn":
        kind = _MISHAP if refusal.about_machine else _VERDICT
        with suppress(Refusal):
            store.save(kind, *_label(problem, options), str(refusal).encode())


def _label(problem: Problem[Any], options: BuildOptions) -> tuple[str, dict[str, str]]:
    fields = problem.fields()  # cuDNN is not told of `spare_sms` or `cooperative`
    if options.deterministic:
        fields["deterministic"] = True
    if options.knobs is not None:
        fields["knobs"] = options.knobs
    return key_of(fields), fingerprint("cudnn", problem.device)
