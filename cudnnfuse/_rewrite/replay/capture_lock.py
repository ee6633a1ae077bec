"""Makes other threads wait for a capture before they make a call that it cannot survive.

CUDA forbids synchronising the device while any stream captures, whatever the capture mode. Such a
call raises in its own thread and invalidates the capture. torch has no hook for it, so the bindings
are wrapped.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch

from ..._torch_private import wrap_device_wide_calls

# A captured backward needs autograd's thread. If that thread is the one that waits, as it would in
# another model's hook, only this limit ends the deadlock.
MAX_WAIT_SECONDS = 20

_changed = threading.Condition()
_capturing_thread: int | None = None
_calls_running = 0


@cache
def install() -> None:
    """Call this well before a capture, since a call that is already running goes unnoticed."""
    wrap_device_wide_calls(_waiting)


def _waiting(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with outside_capture():
            return function(*args, **kwargs)

    return call


@contextmanager
def outside_capture() -> Iterator[None]:
    """Waits for another thread's capture to end. None begins until the block is left."""
    global _calls_running
    with _changed:
        is_foreign = _capturing_thread not in (None, threading.get_ident())
        if is_foreign and not torch.cuda.is_current_stream_capturing():
            _changed.wait_for(lambda: _capturing_thread is None, MAX_WAIT_SECONDS)
        _calls_running += 1
    try:
        yield
    finally:
        with _changed:
            _calls_running -= 1
            _changed.notify_all()


@contextmanager
def capturing_alone() -> Iterator[bool]:
    """Yields False if another thread captures, or does not return from a device-wide call."""
    global _capturing_thread
    thread = threading.get_ident()
    try:
        with _changed:
            if is_alone := _capturing_thread is None:
                _capturing_thread = thread
                is_alone = _changed.wait_for(lambda: not _calls_running, MAX_WAIT_SECONDS)
        yield is_alone
    finally:
        with _changed:
            if _capturing_thread == thread:
                _capturing_thread = None
                _changed.notify_all()
