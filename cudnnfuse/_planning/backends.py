"""Asks a backend for a plan, and spares cuDNN a question that it has refused before."""

from contextlib import suppress
from importlib import import_module
from typing import Protocol, cast

import torch

from .. import _store
from .._backends import BuildOptions, Knobs, Plan, Refusal
from .._problem import Problem
from .encoding import key_of, launch_fields


class Backend(Protocol):
    def build(self, problem: Problem, options: BuildOptions) -> Plan: ...

    def candidates(self, problem: Problem, options: BuildOptions) -> list[Knobs]: ...

    def stamp(self, device: torch.device) -> _store.Stamp: ...


def backend_named(name: str) -> Backend:
    # Imported here, so that cuDNN and cuda-python load on first GPU use.
    return cast(Backend, import_module(f"..._backends.{name}", __name__))


def build(problem: Problem, backend: str, options: BuildOptions) -> Plan:
    if backend == "cudnn" and (reason := _store.load(*_refusal_label(problem, options))):
        raise Refusal(reason.decode(errors="replace"))
    try:
        return backend_named(backend).build(problem, options)
    except Refusal as refusal:
        remember(refusal, problem, backend, options)
        raise
    except _store.CacheMiss as miss:
        if str(problem) in str(miss):
            raise
        raise _store.CacheMiss(f"{problem} was not warmed up: {miss}") from None


def remember(refusal: Refusal, problem: Problem, backend: str, options: BuildOptions) -> None:
    """Store a refusal of cuDNN's. The kernels' own cost nothing to find again."""
    if backend == "cudnn" and not refusal.about_machine:
        with suppress(Refusal):
            _store.save(*_refusal_label(problem, options), str(refusal).encode())


def _refusal_label(problem: Problem, options: BuildOptions) -> tuple[str, str, _store.Stamp]:
    fields = launch_fields(problem, options)
    if options.deterministic:
        fields["deterministic"] = True
    if options.knobs is not None:
        fields["knobs"] = options.knobs
    return "refusal", key_of(fields), backend_named("cudnn").stamp(problem.device)
