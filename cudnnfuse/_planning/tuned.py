"""Tuned choices: the user's own in the disk store, and those that ship in plans/tuned.

They are settings and not binaries, so they hold for a GPU model whatever the compiler or the
kernels' source. A choice of cuDNN holds for one version of cuDNN.
"""

import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._formats import writing
from .._formats.migration import VERSION, migrate_knobs, migrate_row
from .._runtime import BuildOptions, Knobs, source
from .._runtime import store as _store
from .encoding import Fields, key_of, launch_fields
from .problem import Choice, Problem

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Tuned(NamedTuple):
    """The fastest way found to run one problem."""

    problem: Fields
    gpu: str
    backend: str
    knobs: Knobs | None  # None where nothing beat the backend's own heuristics
    microseconds: float
    cudnn: str | None = None  # the version that a choice of cuDNN holds for

    def as_row(self) -> Fields:
        # Knobs stay JSON, which unlike TOML can hold any of their values.
        knobs = None if self.knobs is None else json.dumps(self.knobs)
        row = self._asdict() | {"knobs": knobs}
        return {key: value for key, value in row.items() if value is not None}

    @classmethod
    def from_row(cls, row: object) -> "Tuned":
        match row:
            case {
                "problem": dict(problem),
                "gpu": str(gpu),
                "backend": "cuda" | "cudnn" | "torch" as backend,
                "microseconds": float(microseconds) | int(microseconds),
                **rest,
            }:
                knobs = json.loads(str(rest.get("knobs", "null")))
                cudnn = str(rest["cudnn"]) if "cudnn" in rest else None
                if knobs is None or isinstance(knobs, dict):
                    return cls(problem, gpu, backend, knobs, microseconds, cudnn)
        raise ValueError(f"not a tuned choice: {row}")

    def migrated(self) -> list["Tuned"]:
        """The choices of the current version that stand for this one of version 1."""
        knobs = self.knobs and migrate_knobs(self.knobs)
        return [self._replace(problem=row, knobs=knobs) for row in migrate_row(self.problem)]


def gpu_name(device: torch.device) -> str:
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(device) if is_gpu else device.type


def cudnn_version() -> str:
    return str(torch.backends.cudnn.version())


def shipped_folder() -> Path:
    """plans/, which lies inside the package once installed and beside it in a checkout."""
    installed = source.PACKAGE / "_shipped_plans"
    return installed if installed.is_dir() else source.PACKAGE.parent / "plans"


def fields_of(problem: Problem[Any], options: BuildOptions) -> Fields:
    """What a choice is stored under. The options concern only our own kernels."""
    return problem.fields() if problem.is_optional else launch_fields(problem.fields(), options)


def choices_for(problem: Problem[Any], options: BuildOptions) -> list[Choice]:
    """The choices that fit this machine, the user's before the shipped ones."""
    if problem.shape not in _shapes():
        return []
    key, gpu = key_of(fields_of(problem, options)), gpu_name(problem.device)
    found = [*_stored(key, gpu), *_shipped(shipped_folder()).get((key, gpu), ())]
    return [
        Choice(tuned.backend, f"tuned ({origin}): {tuned.microseconds:.1f} us", tuned.knobs)
        for origin, tuned in found
        if _holds(tuned)
    ]


def _holds(tuned: Tuned) -> bool:
    return tuned.backend != "cudnn" or tuned.cudnn == cudnn_version()


@cache
def cudnn_choices(op: str, device: torch.device) -> dict[tuple[int, ...], dict[str, Fields]]:
    """The op's problems whose first choice is cuDNN: by shape, and then by key.

    It is read once, so that a call can learn at little cost that it needs no plan.
    """
    gpu, shipped = gpu_name(device), _shipped(shipped_folder())
    keys = {*_store.keys(_store.cache_folder(), _store.TUNED), *(key for key, _ in shipped)}
    index: dict[Any, dict[str, Fields]] = defaultdict(dict)
    for key in (key for key in keys if f'"op":"{op}"' in key):
        found = (tuned for _, tuned in (*_stored(key, gpu), *shipped.get((key, gpu), ())))
        match next(filter(_holds, found), None):
            case Tuned({"shape": list(shape)} as fields, backend="cudnn"):
                index[tuple(shape)][key] = fields
    return dict(index)


def store(tuned: Tuned) -> None:
    payload = json.dumps(tuned.as_row()).encode()
    _store.save(_store.TUNED, key_of(tuned.problem), {"gpu": tuned.gpu}, payload)
    _shapes().add(tuple(tuned.problem["shape"]))
    cudnn_choices.cache_clear()


def forget() -> None:
    """Makes the next plan read the tuned shapes from disk again."""
    _shapes.cache_clear()
    cudnn_choices.cache_clear()


def as_toml(choices: Iterable[Tuned]) -> str:
    comment = "Choices measured by `cudnnfuse warmup --tune`."
    return writing.as_toml(comment, "choice", (tuned.as_row() for tuned in choices))


def read_file(path: Path) -> list[Tuned]:
    document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    match document:
        case {"version": 1, "choice": list(rows)}:
            return [choice for row in rows for choice in Tuned.from_row(row).migrated()]
        case {"version": version, "choice": list(rows)} if version == VERSION:
            return [Tuned.from_row(row) for row in rows]
    raise ValueError(f"it does not hold tuned choices of a version from 1 to {VERSION}")


@cache
def _shapes() -> set[tuple[int, ...]]:
    """The shapes that have a tuned choice. They are read once, so a new size reads no file."""
    folder, shapes = _store.cache_folder(), set()
    shipped = (key for key, _ in _shipped(shipped_folder()))
    for key in (*_store.keys(folder, _store.TUNED), *_version1_keys(folder), *shipped):
        with suppress(ValueError, LookupError, TypeError):  # a damaged entry counts as absent
            shapes.add(tuple(json.loads(key.partition(" ")[2])["shape"]))
    return shapes


def _stored(key: str, gpu: str) -> Iterator[tuple[str, Tuned]]:
    for stored_key in (key, *_version1_keys(_store.cache_folder()).get(key, ())):
        if payload := _store.load(_store.TUNED, stored_key, {"gpu": gpu}):
            with suppress(ValueError):  # a damaged entry counts as absent
                tuned = Tuned.from_row(json.loads(payload))
                yield "cache", tuned if stored_key == key else tuned.migrated()[0]


@cache
def _version1_keys(folder: Path) -> dict[str, list[str]]:
    """For each current key, the keys under which version 1 stored choices for that problem.

    An entry's file name is a hash of its key, so the old keys are read from the entries, once.
    The entries stay as they are, since an earlier release may share the folder.
    """
    keys = defaultdict(list)
    for old_key in _store.keys(folder, _store.TUNED):
        if old_key.startswith("v1 "):
            with suppress(ValueError):
                for row in migrate_row(json.loads(old_key.removeprefix("v1 "))):
                    keys[key_of(row)].append(old_key)
    return dict(keys)


@cache
def _shipped(folder: Path) -> dict[tuple[str, str], list[tuple[str, Tuned]]]:
    index = defaultdict(list)
    for path in sorted(folder.glob("tuned/*.toml")):
        try:
            for tuned in read_file(path):
                index[key_of(tuned.problem), tuned.gpu].append((f"plans/tuned/{path.name}", tuned))
        except (OSError, ValueError) as error:
            warnings.warn(f"cudnnfuse ignores {path}: {error}", RuntimeWarning, stacklevel=2)
    return dict(index)
