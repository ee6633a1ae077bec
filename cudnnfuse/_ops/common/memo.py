"""Remembers what was worked out for tensors of one kind, at a fraction of the cost of checking."""

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from ..._kernels.layout import MAX_REMEMBERED, P, placed, readable
from ..._planning.problem import VECTOR_BYTES
from ..._torch_private import guard_for
from .op import Tensors

Value = TypeVar("Value")

_MAX_KINDS = 16  # for one key


class Memo(Generic[Value]):
    """Tensors match in class, dispatch keys, device, dtype, sizes and strides.

    Those given as `data` also match in alignment. Any tensor may be None.
    """

    def __init__(self, max_keys: int = MAX_REMEMBERED) -> None:
        self._max_keys = max_keys
        self._entries: dict[Hashable, list[tuple[Any, dict[int, Value]]]] = {}

    def get(self, key: Hashable, data: Tensors, others: Tensors) -> Value | None:
        present = [tensor for tensor in (*data, *others) if tensor is not None]
        for matches, values in self._entries.get((key, len(present)), ()):
            if matches(*present):
                return values.get(_bytes_off_alignment(data))
        if len(set(map(id, present))) < len(present):
            return self.get(key, *_distinct(data, others))
        return None

    def put(self, key: Hashable, data: Tensors, others: Tensors, value: Value) -> None:
        if len(self._entries) >= self._max_keys:
            self._entries.clear()
        data, others = _distinct(data, others)
        present = [tensor for tensor in (*data, *others) if tensor is not None]
        kinds = self._entries.get((key, len(present)), [])
        if not (kind := next((kind for kind in kinds if kind[0](*present)), None)):
            kind = guard_for(present), {}
            self._entries[key, len(present)] = [kind, *kinds[: _MAX_KINDS - 1]]
        kind[1][_bytes_off_alignment(data)] = value


def _distinct(*groups: Tensors) -> list[list[Any]]:
    """Torch's guard fails if it sees one tensor twice, so each repeat is replaced by an alias."""
    seen: set[int] = set()

    def once(tensor: Any) -> Any:
        is_repeat = tensor is not None and id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach() if is_repeat else tensor

    return [list(map(once, group)) for group in groups]


def _bytes_off_alignment(data: Tensors) -> int:
    bits = 0
    for tensor in data:
        if tensor is not None:
            bits |= tensor.data_ptr()
    return bits % VECTOR_BYTES


_problems: Memo[Any] = Memo()


def problem_for(kind: type[P], input: Tensor, channels_last: bool, **own: Any) -> tuple[P, Tensor]:
    """For an op of one tensor: its problem, and that tensor or a copy that a plan can read."""
    input, key = readable(input, channels_last), (kind, input.shape, channels_last, *own.values())
    if (problem := _problems.get(key, (input,), ())) is None:
        dense = kind(tuple(input.shape), input.dtype, input.device, channels_last, **own)
        _problems.put(key, (input,), (), problem := placed(dense, input))
    return problem, input
