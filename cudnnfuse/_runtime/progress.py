"""One line on stderr that says what a long wait is for, and is erased when the wait ends.

It is drawn only where a person watches: on a terminal or in a notebook, on the first rank.
"""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

_RANK_VARIABLES = "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"

# On a terminal the line lies below the cursor, which stays where it is. So the program's own
# progress bar, or a line that it has begun, is not overwritten.
_CLEAR_BELOW = "\x1b[J"
_MAKE_ROOM_BELOW = "\x1bD\x1b[A"  # Down and up again, which scrolls if this is the last row.
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"


class _Line:
    """Shows the newest of the waits that are open on any thread."""

    def __init__(self) -> None:
        self._waits: list[str] = []
        self._shown = ""
        self._lock = threading.RLock()

    def add(self, wait: str) -> None:
        with self._lock:
            self._waits.append(wait)
            self._draw()

    def remove(self, wait: str) -> None:
        with self._lock:
            self._waits.remove(wait)
            self._draw()

    def _draw(self) -> None:
        text = f"cudnnfuse: {self._waits[-1]} ..." if self._waits else ""
        if _is_notebook():
            codes = f"\r{' ' * len(self._shown)}\r{text}"
        elif text:
            # A line that wraps could scroll the screen, and the saved position would be wrong.
            fitted = text[: shutil.get_terminal_size().columns - 1]
            codes = f"{_CLEAR_BELOW}{_MAKE_ROOM_BELOW}{_SAVE_CURSOR}\r\n{fitted}{_RESTORE_CURSOR}"
        else:
            codes = _CLEAR_BELOW
        self._shown = text
        with suppress(OSError, ValueError):  # Training goes on if the terminal has gone.
            sys.stderr.write(codes)
            sys.stderr.flush()


_line = _Line()


def _is_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel.")


def _is_terminal() -> bool:
    """False if stderr has been replaced, as it is by a progress display that owns the screen."""
    stream = sys.__stderr__
    if stream is None or stream.closed or os.environ.get("TERM") == "dumb":
        return False
    return stream is sys.stderr and stream.isatty()


def _is_first_rank() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return all(os.environ.get(name, "") in ("", "0", "-1") for name in _RANK_VARIABLES)


@contextmanager
def waiting(purpose: str) -> Iterator[None]:
    """Wrap only work that is always slow and is not repeated, such as a compilation."""
    is_wanted = os.environ.get("CUDNNFUSE_PROGRESS", "").strip() != "0"
    if not (is_wanted and (_is_notebook() or _is_terminal()) and _is_first_rank()):
        yield
        return
    _line.add(purpose)
    try:
        yield
    finally:
        _line.remove(purpose)
