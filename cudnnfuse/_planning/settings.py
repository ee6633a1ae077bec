"""The process-wide choice of backend, and what else a call's plans depend on."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist

from .scopes import Scopes

BACKENDS = ("auto", "cudnn", "cuda", "torch")


class Settings(NamedTuple):
    backend: str = "auto"
    spare_sms: int = 0
    cooperative: bool | None = None  # None allows it, unless the job has several ranks
    tuned: bool = True
    sizes_change: bool = False  # see `with_changing_sizes`


class _Thread(threading.local):
    sizes_change = False


_thread = _Thread()
replaced = lru_cache(256)(Settings._replace)  # Every call of an op may come here.

_overrides: Scopes[Settings] = Scopes()
_groups = dist.group if dist.is_available() else None


def current_settings() -> Settings:
    """Ranks are counted at each call, because a process may join a job at any time."""
    overrides = _overrides.open
    settings = overrides[-1] if overrides else settings_from_environment()
    world = _groups and _groups.WORLD
    if world is not None and settings.cooperative is None and world.size() > 1:
        # A cooperative launch can deadlock with NCCL's kernels, which wait for other ranks.
        settings = replaced(settings, cooperative=False)
    return replaced(settings, sizes_change=True) if _thread.sizes_change else settings


def with_changing_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose ops are told that later calls are likely to have other sizes."""

    def run(*inputs: Any) -> Any:
        earlier, _thread.sizes_change = _thread.sizes_change, True
        try:
            return function(*inputs)
        finally:
            _thread.sizes_change = earlier

    return run


@lru_cache(maxsize=1)
def settings_from_environment() -> Settings:
    """Read once, at the first call: a look-up in `os.environ` costs more than one of a plan."""
    backend = os.environ.get("CUDNNFUSE_BACKEND", "").strip().lower() or "auto"
    _check_backend("CUDNNFUSE_BACKEND", backend)
    spare_sms = os.environ.get("CUDNNFUSE_SPARE_SMS", "").strip() or "0"
    if not spare_sms.isdecimal():
        raise ValueError(f"CUDNNFUSE_SPARE_SMS must be a whole number, got {spare_sms!r}")
    return Settings(backend, int(spare_sms))


def _check_backend(what: str, name: object) -> None:
    if name not in BACKENDS:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}")


def use_backend(
    name: str,
    *,
    spare_sms: int | None = None,
    cooperative: bool | None = None,
    tuned: bool | None = None,
) -> AbstractContextManager[object]:
    """Run the block's calls on "auto", "cudnn", "cuda" or "torch".

    The setting holds for the whole process, and a backward pass follows the one that its forward
    saw. CPU tensors and fp64 run on torch whatever is asked. Options left out keep their value:

    Args:
        spare_sms: multiprocessors that the kernels leave free, for NCCL for example.
        cooperative: False never launches a kernel that needs all its blocks resident at once.
            That is the default in a job of several ranks, and True is elsewhere.
        tuned: False makes "auto" ignore tuned choices.
    """
    _check_backend("the backend's name", name)
    if spare_sms is not None and (not isinstance(spare_sms, int) or spare_sms < 0):
        raise ValueError(f"spare_sms must be a whole number, got {spare_sms!r}")
    outer = _overrides.open[-1] if _overrides.open else settings_from_environment()
    settings = Settings(
        name,
        outer.spare_sms if spare_sms is None else spare_sms,
        outer.cooperative if cooperative is None else bool(cooperative),
        outer.tuned if tuned is None else bool(tuned),
    )
    return _overrides.holding(settings)
