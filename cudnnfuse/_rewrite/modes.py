"""Restores grad mode and autocast after an error.

A graph spells a `with` block as two plain calls, and an error between them skips the second.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    """Grad mode and autocast, on this thread."""

    grad: bool
    casts: tuple[tuple[bool, torch.dtype], ...]
    caches_casts: bool
    autocast_depth: int  # leaving the outermost block is what drops the cached casts

    @classmethod
    def now(cls) -> "Modes":
        casts = tuple((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICES)
        torch.autocast_increment_nesting()
        depth = torch.autocast_decrement_nesting()
        return cls(torch.is_grad_enabled(), casts, torch.is_autocast_cache_enabled(), depth)

    def restore(self) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_cache_enabled(self.caches_casts)
        for device, (is_enabled, dtype) in zip(_DEVICES, self.casts, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        excess = self.now().autocast_depth - self.autocast_depth
        for _ in range(-excess):
            torch.autocast_increment_nesting()
        for _ in range(excess):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The block runs in these modes, within whatever autocast blocks are open now."""
        before = self.now()
        self._replace(autocast_depth=before.autocast_depth).restore()
        try:
            yield
        finally:
            before.restore()


def restoring_on_error(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        before = Modes.now()
        try:
            return function(*inputs)
        except BaseException:
            before.restore()
            raise

    return run
