"""The frozen description of one launch. Plans are built and cached for it."""

import dataclasses
import math
from abc import ABC, abstractmethod
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, Generic, Literal, NamedTuple

import torch
from typing_extensions import Self

from .._runtime.cuda.driver import is_nvidia
from .._runtime.plan import Knobs, Plan, Run
from .encoding import Fields

VECTOR_BYTES = 16


class Choice(NamedTuple):
    backend: str
    reason: str
    knobs: Knobs | None = None
    is_last_resort: bool = False  # the other GPU backend has refused already


@cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


@dataclasses.dataclass(frozen=True, eq=False)
class Problem(ABC, Generic[Run]):
    """Everything a plan depends on. eps, momentum and absent parameters are run-time matters.

    An op subclasses it with `frozen=True, eq=False, kw_only=True`.
    """

    direction: ClassVar[Literal["forward", "backward"]] = "forward"
    is_tunable: ClassVar[bool] = False
    # We have no kernel for it. Torch's own operator competes with cuDNN, and takes over from it.
    is_optional: ClassVar[bool] = False

    shape: tuple[int, ...]  # of the input
    dtype: torch.dtype
    device: torch.device
    channels_last: bool = True
    alignment: int = VECTOR_BYTES  # of every tensor's start, and of its rows
    pitched: bool = False  # some tensor is a slice of a wider channels-last one

    @property
    @abstractmethod
    def op(self) -> str:
        """The public function that the launch serves."""

    @property
    @abstractmethod
    def pattern(self) -> str:
        """The fusion in words, such as "bn+add+relu"."""

    @property
    def reserve_bytes(self) -> int:
        return 0

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def per_channel(self) -> int:
        return self.shape[0] * self.pixels

    @cached_property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def backend(self, name: str) -> Any:
        """What builds its plans; see backends.py. By default, a module beside the problem's own."""
        return import_module(f"..{'reference' if name == 'torch' else name}", type(self).__module__)

    def torch_only(self) -> Choice | None:
        """The choice if no GPU backend serves the problem, whatever was asked for."""
        if not is_nvidia(self.device):
            return Choice("torch", f"the tensors are on {self.device.type}, not an NVIDIA GPU")
        if self.dtype == torch.float64:
            return Choice("torch", "fp64 runs on torch")
        return None if self.numel else Choice("torch", "the batch is empty")

    def rule(self) -> Choice:
        """The untuned choice of "auto". The measurements are in docs/performance.md."""
        return Choice("cuda", "the kernel was faster than cuDNN on every layer measured")

    def reference_plan(self) -> Plan[Run] | None:
        """What tuning checks the candidates against, if that is not the torch backend."""
        return None

    def own_fields(self) -> Fields:
        return {}

    def fields(self) -> Fields:
        """The stored form; see encoding.py."""
        return {
            "op": self.op,
            "direction": self.direction,
            "shape": list(self.shape),
            "dtype": str(self.dtype).removeprefix("torch."),
            "memory_format": "channels_last" if self.channels_last else "channels_first",
            **self.own_fields(),
            **({} if self.alignment == VECTOR_BYTES else {"alignment": self.alignment}),
            **({"pitched": True} if self.pitched else {}),
        }

    def remarks(self) -> list[str]:
        aligned = [f"aligned to {self.alignment} bytes"] * (self.alignment != VECTOR_BYTES)
        return aligned + ["pitched"] * self.pitched

    def __str__(self) -> str:
        fields, sizes = self.fields(), "x".join(map(str, self.shape))
        facts = self.pattern, sizes, fields["dtype"], fields["memory_format"], *self.remarks()
        return f"{self.op} {self.direction} ({', '.join(facts)})"

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _field_names(type(self))}

    def replace(self, **changes: Any) -> Self:
        """If nothing changes it is the same object, which has its cached properties already."""
        if all(getattr(self, name) == value for name, value in changes.items()):
            return self
        return type(self)(**self.values() | changes)

    @cached_property
    def key(self) -> str:
        """Equal for equal problems, and quick to look up, as every call does."""
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)
