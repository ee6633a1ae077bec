"""Runs a backward on what one replayed forward saved, from a recording or eagerly."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._autograd import history
from ..._torch_private import version_of
from .recorded import RecordedCall, differentiate
from .requests import Grads, Request
from .saved import Saved, changed_in_place

FREED = (
    "Trying to backward through the graph a second time, after a replayed region has freed what "
    "its forward saved. Specify retain_graph=True in the earlier backward."
)


class SavedForward(ABC):
    """Holds the model's parameters and buffers for backward. A subclass holds all else."""

    frees_in_parts = False  # True if a backward for chosen inputs can free just what it has read.

    def __init__(self, instance: RecordedCall, inputs: Sequence[Any]) -> None:
        self.instance, self._state = instance, list(inputs)
        for at in instance.arguments:
            self._state[at] = None
        self._saved = [inputs[at] for at in instance.saved]
        self._versions = list(map(version_of, self._saved))

    def _overwritten(self) -> dict[int, int]:
        """The saved parameters and buffers that changed in place, with their versions before."""
        if (versions := list(map(version_of, self._saved))) == self._versions:
            return {}
        rows = zip(self.instance.saved, versions, self._versions, strict=True)
        return {at: then for at, now, then in rows if now != then}

    @abstractmethod
    def replay_backward(self, request: Request, grads: Grads) -> Grads | None:
        """None if this backward has no recording, or that would read the wrong values."""

    @abstractmethod
    def _in_eager_backward(self) -> AbstractContextManager[None]:
        """In the block, the instance's autograd graph can run on what this forward saved."""

    def _read_own(self, saved: Saved) -> Tensor:
        """For a saved tensor that is not the model's."""
        return saved.tensor

    def differentiate(
        self,
        outputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
        grads: Grads,
        unrequested: frozenset[int],
        create_graph: bool = False,
    ) -> tuple[list[Tensor | None], Grads]:
        """Copies of the gradients for the user, and the gradients themselves."""
        with self._in_eager_backward(), self._reading_the_model():
            found = differentiate(outputs, leaves, grads, unrequested, create_graph)
            with torch.no_grad():
                return [grad if grad is None else grad.clone() for grad in found], found

    @contextmanager
    def _reading_the_model(self) -> Iterator[None]:
        """Make backward read the model's tensors at their current addresses, which may be new."""
        overwritten, leaves = self._overwritten(), self.instance.static_inputs.state
        offsets = {at: leaf.storage_offset() for at, leaf in leaves.items()}
        current = {at: _laid_out_like(leaf, self._state[at]) for at, leaf in leaves.items()}

        def read(saved: Saved) -> Tensor:
            if (at := saved.source) is None:
                return self._read_own(saved)
            if at in overwritten and not history.ignores_versions.get():
                raise changed_in_place(self._state[at], overwritten[at])
            view, base = saved.tensor, current[at].data
            if view.dtype != base.dtype:
                base = base.view(view.dtype)
            shift = (current[at].storage_offset() - offsets[at]) * current[at].itemsize
            offset = view.storage_offset() + shift // view.itemsize
            return base.as_strided(view.shape, view.stride(), offset)

        tensors = self.instance.saved_tensors
        with tensors.in_backward(current), tensors.read_through(read), ExitStack() as undo:
            for at, leaf in leaves.items():  # second derivatives read some leaves directly
                if leaf.data_ptr() != current[at].data_ptr():
                    undo.callback(setattr, leaf, "data", leaf.data)
                    leaf.data = current[at]
            yield


def _laid_out_like(leaf: Tensor, tensor: Tensor) -> Tensor:
    """Assigning to `.data` can change anything about a tensor."""
    if (tensor.stride(), tensor.dtype, tensor.device) == (leaf.stride(), leaf.dtype, leaf.device):
        return tensor.detach()
    layout = leaf.shape, leaf.stride()
    return torch.empty_strided(*layout, dtype=leaf.dtype, device=leaf.device).copy_(tensor.data)
