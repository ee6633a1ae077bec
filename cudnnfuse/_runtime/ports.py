"""A CUDA graph's result is copied out, and its gradient in. A port does an op's work on the way."""

from typing import Any, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_ports: Any = WeakIdKeyDictionary()


class Port(Protocol):
    """Each target is laid out as the result."""

    tensors: tuple[Tensor, ...]  # those that the port keeps

    def copy_out(self, target: Tensor, result: Tensor) -> None: ...

    def copy_in(self, target: Tensor, grad: Tensor) -> None: ...


def leave_through(port: Port, result: Tensor) -> None:
    """For a result that nothing in the graph reads. It is finished only by the port."""
    _ports[result] = port


def port_of(value: object) -> Port | None:
    port: Port | None = _ports.get(value) if isinstance(value, Tensor) else None
    return port
