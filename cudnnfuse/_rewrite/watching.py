"""Calls a method when an object is freed, and keeps neither the object nor the method alive."""

import weakref
from collections.abc import Callable
from sys import is_finalizing
from typing import TypeVar

T = TypeVar("T")


def watch(target: T, method: Callable[[], None]) -> weakref.ref[T]:
    """A reference to the target. While it is kept, the target's death calls the bound method."""
    weak_method = weakref.WeakMethod(method)

    def on_death(_: object, is_finalizing: Callable[[], bool] = is_finalizing) -> None:
        if not is_finalizing() and (alive := weak_method()):
            alive()

    return weakref.ref(target, on_death)
