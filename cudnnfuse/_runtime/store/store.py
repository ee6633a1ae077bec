"""Loading and saving. Trouble with the disk costs a rebuild and one warning, never the job."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import entry, upkeep
from .atomic import write_atomically
from .entry import Label, Stamp
from .folder import cache_folder, check_trusted, create, size_limit

_warned: set[Path] = set()
_failed_writes = 0


class _Withheld(threading.local):
    kind: str | None = None
    entries: list[tuple[Label, bytes]]


_withheld = _Withheld()


def load(kind: str, key: str, stamp: Stamp) -> bytes | None:
    """The payload saved under this key and stamp; None if it is absent, damaged or stale."""
    wanted = Label(kind, key, stamp)
    folder = cache_folder()
    path = folder / wanted.file_name
    try:
        check_trusted(folder)
        check_trusted(path)
        label, payload = entry.decode(path.read_bytes())
    except (FileNotFoundError, entry.Damaged, entry.TooNew):
        return None
    except OSError as error:
        _warn_once(folder, "read", error)
        return None
    if label != wanted:
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return payload


def keys(folder: Path, kind: str) -> list[str]:
    """The keys of the readable entries of one kind, whatever their stamps."""
    found = set()
    with suppress(OSError):
        check_trusted(folder)
        for path in folder.glob(f"{kind}-*.cudnnfuse"):
            with suppress(OSError, entry.Damaged, entry.TooNew):
                found.add(entry.decode(path.read_bytes())[0].key)
    return sorted(found)


def save(kind: str, key: str, stamp: Stamp, payload: bytes) -> None:
    label = Label(kind, key, stamp)
    if kind == _withheld.kind:
        _withheld.entries.append((label, payload))
    else:
        _write(label, payload)


def failed_writes() -> int:
    """How many entries this process could not save."""
    return _failed_writes


@contextmanager
def withholding(kind: str) -> Iterator[Callable[[], None]]:
    """Keep this thread's saves of one kind off the disk. Yields a function that writes them."""
    entries: list[tuple[Label, bytes]] = []

    def release() -> None:
        for label, payload in entries:
            _write(label, payload)

    _withheld.kind, _withheld.entries = kind, entries
    try:
        yield release
    finally:
        _withheld.kind, _withheld.entries = None, []


def _write(label: Label, payload: bytes) -> None:
    global _failed_writes
    folder, limit = cache_folder(), size_limit()
    path, content = folder / label.file_name, entry.encode(label, payload)
    try:
        create(folder)
        check_trusted(folder)
        write_atomically(path, content)
        upkeep.keep_within(limit, path, len(content))
    except OSError as error:
        _failed_writes += 1
        _warn_once(folder, "write to", error)


def _warn_once(folder: Path, action: str, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        warnings.warn(
            f"cudnnfuse cannot {action} its cache at {folder} ({error.strerror or error}), so "
            "other processes will build these plans again. CUDNNFUSE_CACHE_DIR moves the cache.",
            RuntimeWarning,
            stacklevel=2,
        )
