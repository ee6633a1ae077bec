"""The source of a launch list, in which each tensor is freed after its last use."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._planning import PlanInfo, report
from ...._torch_private import below_autograd


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset_bytes: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        offset_bytes = int(tensor.storage_offset()) * tensor.itemsize
        return cls(tuple(tensor.shape), tensor.stride(), offset_bytes, tensor.dtype)

    def relative_to(self, base: "Geometry") -> "Geometry":
        return self._replace(offset_bytes=self.offset_bytes - base.offset_bytes)

    def view_of(self, base: Tensor) -> Tensor:
        """For a geometry that is relative to the base."""
        offset = (base.storage_offset() * base.itemsize + self.offset_bytes) // self.dtype.itemsize
        if base.dtype == self.dtype:
            return base.as_strided(self.shape, self.strides, offset)
        empty = base.new_empty(0, dtype=self.dtype)
        return empty.set_(base.untyped_storage(), offset, self.shape, self.strides)


class Statement(NamedTuple):
    text: str
    variables: frozenset[str]  # all the tensors that it names
    allocates: str = ""  # the variable, if allocating that is all it does


class Source:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._constants: dict[str, Any] = {}

    def constant(self, value: object) -> str:
        """The name under which the statements can read the value."""
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def compiled(self, parameters: Sequence[str], result: Statement) -> Callable[..., Any]:
        """Each parameter is a list, from which the statements take their tensors."""
        used, backwards = set(result.variables), [f"return {result.text}"]
        for statement in reversed(self.statements):
            if statement.allocates and statement.allocates not in used:
                continue
            backwards += _deletion(statement.variables - used)
            backwards.append(statement.text)
            used |= statement.variables
        lines = (line for text in reversed(backwards) for line in text.splitlines())
        text = "\n    ".join([f"def launch_list({', '.join(parameters)}):", *lines])
        scope = dict(self._constants)
        exec(compile(text, "<launch list>", "exec"), scope)
        function: Callable[..., Any] = scope.pop("launch_list")  # so that it is in no cycle
        return function


class LaunchList:
    def __init__(
        self, function: Callable[..., Any], device: torch.device, gpu: Any, plans: list[PlanInfo]
    ) -> None:
        """`gpu` is None if the list launches none of our kernels."""
        self._function, self._plans = function, plans
        self._index = device.index if device.type == "cuda" else -1
        self._context: Callable[[], AbstractContextManager[None]] = (
            gpu.current if gpu else nullcontext
        )
        self._lock = threading.Lock()  # The kernels' operands are packed in place.

    def __call__(self, *arguments: Sequence[Any]) -> Any:
        with self._lock, torch.cuda.device(self._index), self._context(), below_autograd():
            result = self._function(*arguments)
        if report.recordings.open:
            report.note(self._plans)
        return result


def _deletion(variables: Iterable[str]) -> list[str]:
    return [f"del {', '.join(names)}"] if (names := sorted(variables)) else []
