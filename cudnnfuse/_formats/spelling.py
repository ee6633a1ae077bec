"""Names and sizes as people type them, in manifests and in flags alike."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Generic, TypeVar, cast

import torch

T = TypeVar("T")

MAX_ELEMENTS = 1 << 40


class InputError(ValueError):
    """A manifest, a model's name or a flag is wrong. The message is one line, and says where."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    plain = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_-]", "", plain).removeprefix("torch.").removeprefix("nn.")


def nearest(name: str, valid: Iterable[str]) -> str | None:
    by_folded = {folded(candidate): candidate for candidate in valid}
    matches = difflib.get_close_matches(folded(name[:100]), by_folded, n=1, cutoff=0.5)
    return by_folded[matches[0]] if matches else None


def unknown(what: str, name: object, valid: Iterable[str]) -> InputError:
    valid = list(valid)
    message = f"unknown {what} {shown(name)}"
    if isinstance(name, str) and (suggestion := nearest(name, valid)):
        return InputError(f"{message}; did you mean {suggestion!r}?")
    return InputError(
        f"{message}; choose from {', '.join(valid)}" if 0 < len(valid) <= 20 else message
    )


class Vocabulary(Generic[T]):
    """Case, blanks, `_`, `-` and a leading `torch.` make no difference to a name."""

    def __init__(self, what: str, meanings: Mapping[str, T], **aliases: str) -> None:
        self._what, self._names = what, list(meanings)
        self._meanings = {folded(name): meaning for name, meaning in meanings.items()}
        self._meanings |= {folded(alias): meanings[name] for alias, name in aliases.items()}

    def get(self, spelling: object) -> T | None:
        return self._meanings.get(folded(spelling)) if isinstance(spelling, str) else None

    def __call__(self, spelling: object) -> T:
        if (meaning := self.get(spelling)) is None:
            raise unknown(self._what, spelling, self._names)
        return meaning


def words(what: str, *names: str, **aliases: str) -> Vocabulary[str]:
    return Vocabulary(what, {name: name for name in names}, **aliases)


_BOOLEANS = Vocabulary("truth value", {"true": True, "false": False}, yes="true", no="false")

parse_direction = words("direction", "both", "forward", "backward", fwd="forward", bwd="backward")

parse_dtype = Vocabulary(
    "dtype",
    {
        "bfloat16": torch.bfloat16,
        "float16": torch.float16,
        "float32": torch.float32,
        "float64": torch.float64,
    },
    bf16="bfloat16",
    fp16="float16",
    f16="float16",
    half="float16",
    fp32="float32",
    f32="float32",
    float="float32",
    fp64="float64",
    f64="float64",
    double="float64",
)

parse_is_channels_last = Vocabulary(
    "memory format",
    {"channels_last": True, "channels_first": False},
    **dict.fromkeys(("nhwc", "ndhwc", "nlc", "nwc", "channels_last_3d"), "channels_last"),
    **dict.fromkeys(
        ("nchw", "ncdhw", "ncl", "ncw", "contiguous", "contiguous_format"), "channels_first"
    ),
)


def parse_integer(spelling: object, least: int = 1) -> int:
    value = spelling
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value):
        value = int(value)
    elif isinstance(value, float) and value.is_integer():
        raise InputError(f"write {shown(value)} with no decimal point")  # 1.000 may mean 1000
    if type(value) is not int or not least <= value <= MAX_ELEMENTS:
        raise InputError(f"expected a whole number from {least} to 2**40, got {shown(spelling)}")
    return value


def parse_sizes(spelling: object, least: int = 1) -> tuple[int, ...]:
    """From `[3, 224, 224]`, `"3x224x224"`, `"(3, 224, 224)"` or one number."""
    parts = spelling
    if isinstance(spelling, str):
        parts = re.split(r"\s*[xX\u00d7*,]\s*|\s+", spelling.strip().strip("()[]").strip())
    if not isinstance(parts, list):
        parts = [parts]
    if any(isinstance(part, str) and re.fullmatch(r"0\d+", part) for part in parts):
        raise InputError("write sizes with no thousands separator or leading zero")
    return tuple(parse_integer(part, least) for part in parts)


def parse_boolean(value: object) -> bool:
    return value if isinstance(value, bool) else _BOOLEANS(value)


def parse_number(value: object) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(cast(str, value))
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    require(math.isfinite(number), f"expected a finite number, got {shown(value)}")
    return number


def parse_pair(value: object, least: int = 1) -> tuple[int, int]:
    sizes = parse_sizes(value, least)
    require(len(sizes) in (1, 2), f"expected a size, or a height and a width, got {shown(value)}")
    return sizes[0], sizes[-1]


def parse_padding(value: object) -> tuple[int, int]:
    return parse_pair(value, least=0)
