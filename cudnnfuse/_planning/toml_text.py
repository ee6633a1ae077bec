"""Writes the little TOML that manifests and tuned choices need: tomllib only reads."""

import json
from collections.abc import Iterable

from .encoding import VERSION, Fields


def document(comment: str, table: str, rows: Iterable[Fields]) -> str:
    """A comment, the format's version, and one `[[table]]` for each row."""
    lines = [*(f"# {line}" for line in comment.splitlines()), f"version = {VERSION}"]
    for row in rows:
        lines += ["", f"[[{table}]]", *_pairs(row)]
    return "\n".join(lines) + "\n"


def _pairs(fields: Fields) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in fields.items()]


def _value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
