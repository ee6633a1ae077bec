"""What `_autograd` needs of an op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._planning import Settings
from ..._runtime.side_stream import SideStream

Tensors = Sequence[Any]
"""Tensors in an order that the op states, with None for those that are absent."""


class Recomputation(NamedTuple):
    """`compute(*operands)` gives the bits of an op's output again."""

    compute: Callable[..., Tensor]
    operands: Tensors


class Op(ABC):
    """One call of an op: everything but the operands that autograd tracks."""

    can_skip_gradients = False  # true if it overrides `without_gradients`
    takes_absent_gradients = False  # true if backward takes None for an unused output's gradient

    @abstractmethod
    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        """Run the plans, and return new tensors."""

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Those of forward's results that the caller gets."""
        return tuple(results)

    @abstractmethod
    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        """What backward needs. A program may overwrite whatever stock torch would not save."""

    def recomputation(self, saved: Callable[[], Tensors]) -> Recomputation | None:
        """How to compute the op's output again from its saved tensors, if that is cheap."""
        return None

    def without_gradients(self, operands: Set[int]) -> "Op":
        """The op for a backward that has no use for the gradients of these operands."""
        return self

    def bypasses_layers(self, requested: Set[int], grads: Tensors, saved: Tensors) -> bool:
        """True if the requested gradients bypass the op's layers, as a residual's gradient does.

        Stock would not run those layers' backward, so their inputs and parameters may have changed.
        """
        return False

    def completed(self, grads: Tensors, saved: Tensors) -> Tensors:
        """The gradients to run on, where some are None. Empty if there is nothing to do."""
        known = next((grad for grad in grads if grad is not None), None)
        if known is None:
            return []
        if self.takes_absent_gradients:
            return grads
        return [torch.zeros_like(known) if grad is None else grad for grad in grads]

    @abstractmethod
    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        """Run the plans. Hooks, and assigning to `.data`, may have changed the saved tensors."""

    @abstractmethod
    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        """The same in torch operations, for second derivatives and batched gradients."""

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        """One for each operand, from either backward's results."""
        return results


def proxy_of(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An output with no data, through which autograd hands back a gradient of that shape."""
    return like.new_empty((), dtype=dtype).expand(shape).detach()


def snapshot(parameter: Tensor | None) -> Tensor | None:
    """What to save of a parameter that only some of an op's gradients depend on.

    Autograd refuses a node's whole backward if any saved tensor has changed. Stock has a node for
    each layer, so there an optimiser may step one layer before another's gradients are asked for.
    A copy costs a launch, so `Op.bypasses_layers` serves wherever the old value is not needed.
    """
    if parameter is None or not (parameter.is_leaf and parameter.requires_grad):
        return parameter
    with torch.enable_grad():  # a second derivative reaches the parameter through its copy
        if side := SideStream.of(parameter):
            return side.late(parameter.clone, (), side.now())
        return parameter.clone()


class PureOp(Protocol):
    """An op's passes as a tracer needs them: a named tuple of JSON values, which mutates nothing.

    Its first saved tensor is one of forward's results. The `empty` methods run on fake tensors.
    """

    def forward(self, tensors: Tensors, settings: Settings) -> list[Tensor]: ...
    def empty_forward(self, tensors: Tensors) -> list[Tensor]: ...
    def backward(self, grads: Tensors, saved: Tensors, settings: Settings) -> list[Tensor]: ...
    def empty_backward(self, grads: Tensors, saved: Tensors) -> list[Tensor]: ...
