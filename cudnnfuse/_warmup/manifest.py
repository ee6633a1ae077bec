"""Manifests: lists of problems, as TOML. docs/formats.md specifies them."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .._formats.migration import VERSION, migrate_row
from .._formats.spelling import InputError, nearest, parse_integer, shown, words
from .._formats.table import Table
from .._formats.writing import as_toml
from .._planning import PlanInfo, Problem
from .._planning.encoding import Fields
from .._planning.tuned import shipped_folder
from .._runtime.store.atomic import write_atomically
from .rows import problems_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
MAX_ROWS = 4096
# No real manifest comes near these limits. Without them a small file can take minutes and gigabytes
# to parse: the time is quadratic in a key's parts, a number's digits and a name's combining marks.
MAX_KEY_PARTS = 4
MAX_NESTING = 16
MAX_WORD_CHARACTERS = 256

_WRONG_ENCODING = "not a text file in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8"
_KEYS = words("key", "version", "problem", problems="problem")
_ROW_HEADER = re.compile(r"""\s*\[\[\s*["']?problems?["']?\s*\]\]""", re.IGNORECASE)
_ERROR_LINE = re.compile(r"\(at line (\d+), column \d+\)$")
_BOUNDED = f"{{0,{MAX_WORD_CHARACTERS}}}"
# Closing quotes are optional, so that no match scans far and then backtracks.
_TOKEN = re.compile(
    "|".join(
        [
            r"(?P<comment>#[^\n]*)",
            rf'"""(?:[^"\\]|\\.|"(?!"")){_BOUNDED}"{{0,5}}',
            rf"'''(?:[^']|'(?!'')){_BOUNDED}'{{0,5}}",
            rf'"(?:[^"\\\n]|\\.){_BOUNDED}"?',
            rf"'[^'\n]{_BOUNDED}'?",
            r"[\w+:-]+",
            r"[][{}.,=\n]",
        ]
    ),
    re.DOTALL,
)


def find_manifest(name: str) -> Path:
    """The file at that path, or else the manifest of that name in plans/."""
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    shipped = {path.stem: path for path in sorted(shipped_folder().glob("*.toml"))}
    bare_name = name.removeprefix("plans/").removesuffix(".toml")
    try:
        return shipped[words("manifest", *shipped)(bare_name)]
    except InputError:
        suggestion = nearest(Path(name).stem, shipped)
        hint = f"did you mean {suggestion!r}?" if suggestion else f"plans/ has {', '.join(shipped)}"
        raise InputError(f"{name}: no such file, and no such name in plans/; {hint}") from None


def read_manifest(path: Path, device: torch.device) -> list[Problem[Any]]:
    """The manifest's distinct problems, in order."""
    try:
        text = _read_text(path)
        version, rows = _rows_of(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    problems: list[Problem[Any]] = []
    for index, row in enumerate(rows):
        try:
            for current in migrate_row(row) if version == 1 else [row]:
                problems += problems_of(current, device)
        except InputError as error:
            raise InputError(f"{path}: {_place(text, index, len(rows))}: {error}") from None
    return list(dict.fromkeys(problems))


def _read_text(path: Path) -> str:
    import webencodings  # a job that reads no manifest does without it

    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror) from None
    if len(content) > MAX_BYTES:
        raise InputError(f"a manifest may have at most {MAX_BYTES:,} bytes; split it")
    # Every name is ASCII, so bytes that do not decode are harmless in comments.
    text: str = webencodings.decode(content, "utf-8", errors="replace")[0]
    if "\0" in text:
        raise InputError(_WRONG_ENCODING)
    # Any line ending counts once, also the CR CR LF of a file that was converted twice.
    text = re.sub(r"\r+(\n?)", lambda ending: ending[1] or "\n" * len(ending[0]), text)
    return re.sub(r"[^\S\n]|\ufeff", " ", text)  # pasted no-break spaces, and stray BOMs


def _first_excess(text: str) -> tuple[int, str] | None:
    """Where the text first goes beyond a limit that keeps parsing cheap, and which limit."""
    depth, parts = 0, 1
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("[", "]", "{", "}", ",", "=", "\n"):
            parts = 1
        parts += token == "."
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if parts > MAX_KEY_PARTS:
            return match.start(), f"a key may have at most {MAX_KEY_PARTS} dotted parts"
        if depth > MAX_NESTING:
            return match.start(), f"brackets may be nested at most {MAX_NESTING} deep"
        if len(token) > MAX_WORD_CHARACTERS and not match["comment"]:
            return (
                match.start(),
                f"a key or value may have at most {MAX_WORD_CHARACTERS} characters",
            )
    return None


def _parse_toml(text: str) -> dict[str, object]:
    end, excess = _first_excess(text) or (len(text), None)
    lines = text.split("\n")
    last = text.count("\n", 0, end)
    try:
        # The lines before an excess are parsed too: a mistake there may be its cause.
        values: dict[str, object] = tomllib.loads("\n".join(lines[:last]) if excess else text)
    except ValueError as error:
        if place := _ERROR_LINE.search(str(error)):
            line = lines[int(place[1]) - 1]
            cause = _WRONG_ENCODING if "\ufffd" in line else "not valid TOML"
            raise InputError(f"{cause}: {error}: {shown(line.strip())}") from None
        if not excess:
            raise InputError(f"not valid TOML: {error}") from None
    if excess:
        raise InputError(f"line {last + 1}: {excess}: {shown(lines[last].strip())}")
    return values


def _rows_of(text: str) -> tuple[int, list[object]]:
    values = _parse_toml(text)
    # The version is checked first, because a later one may have keys that this one does not know.
    heading = Table(
        {key: values.pop(key) for key in list(values) if key.lower() == "version"}, _KEYS
    )
    if (version := heading.take("version", parse_integer, 1)) > VERSION:
        raise InputError(f"version {version} needs a later cudnnfuse; the latest here is {VERSION}")
    document = Table(values, _KEYS)
    rows: list[object] = document.take("problem", _parse_rows, [])
    document.check_all_taken("a manifest, as it is spelled")
    if not rows:
        raise InputError("it lists no [[problem]]")
    if len(rows) > MAX_ROWS:
        raise InputError(f"a manifest may have at most {MAX_ROWS:,} rows, not {len(rows):,}")
    return version, rows


def _parse_rows(value: object) -> list[object]:
    if isinstance(value, dict):  # [problem], with single brackets
        return [value]
    if not isinstance(value, list):
        raise InputError(f"expected [[problem]] tables, got {shown(value)}")
    return value


def _place(text: str, index: int, count: int) -> str:
    lines = [at for at, line in enumerate(text.split("\n"), 1) if _ROW_HEADER.match(line)]
    return f"problem {index + 1}" + (f" (line {lines[index]})" if len(lines) == count else "")


def save_manifest(plans: Iterable[PlanInfo], path: str | os.PathLike[str]) -> None:
    """Write the problems of recorded plans as a manifest for `cudnnfuse warmup`.

    `plans` comes from `record()` or `warmup()`. The manifest names no device or backend.
    """
    problems = []
    for plan in plans:
        if not isinstance(plan, PlanInfo):
            raise TypeError(f"plans must come from record() or warmup(), got {shown(plan)}")
        problems.append(plan._problem)
    write_manifest(problems, Path(path), "The problems of a recorded run.")


def write_manifest(problems: Iterable[Problem[Any]], path: Path, comment: str) -> None:
    rows = _as_rows(problem for problem in problems if problem.numel)  # empty ones need no plan
    if not rows:
        raise InputError(f"{path}: there is no problem to write")
    text = as_toml(comment, "problem", rows)
    if excess := _first_excess(text):  # an activation's expression can be of any length
        raise InputError(f"{path}: it could not be read back, because {excess[1]}")
    content = text.encode()
    if len(rows) > MAX_ROWS or len(content) > MAX_BYTES:
        raise InputError(
            f"{path}: {len(rows):,} rows do not fit a manifest's limits of {MAX_ROWS:,} rows "
            f"and {MAX_BYTES:,} bytes"
        )
    write_file(path, content)


def write_file(path: Path, content: bytes) -> None:
    """Replace a file whole or not at all, through a link if it is one."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            path.write_bytes(content)
        else:
            mode = path.stat().st_mode if path.exists() else 0o644
            write_atomically(path.resolve(), content, mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _as_rows(problems: Iterable[Problem[Any]]) -> list[Fields]:
    """One row for each problem, or for a forward and its backward together."""
    cpu = torch.device("cpu")
    order = {problem.replace(device=cpu): None for problem in problems}
    shared: dict[Problem[Any], list[Fields]] = {}  # the rows for both directions, by first problem
    for problem in order:
        row = problem.fields() | {"direction": "both"}
        with suppress(InputError):  # some rows can only be for one direction
            passes = problems_of(row, cpu) if problem.direction == "backward" else []
            if problem in passes[1:] and all(each in order for each in passes):
                shared.setdefault(passes[0], []).append(row)
                shared.setdefault(problem, [])
    rows = (row for problem in order for row in shared.get(problem, [problem.fields()]))
    return list({repr(row): row for row in rows}.values())
