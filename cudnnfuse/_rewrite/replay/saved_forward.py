"""Runs a backward on what one replayed forward saved, as a graph or eagerly."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._autograd import history
from ..._torch_private import version_of
from .instance import GraphInstance, differentiate
from .pool import Lease
from .requests import Grads, Request
from .saved import Saved


class SavedForward:
    """Holds what backward needs: the instance's memory, and the model's parameters and buffers."""

    def __init__(self, instance: GraphInstance, lease: Lease, inputs: Sequence[Any]) -> None:
        self.instance, self._lease, self._state = instance, lease, list(inputs)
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

    def replay_backward(self, request: Request, grads: Grads) -> Grads | None:
        """None if this backward has no graph, or its graph would read the wrong values."""
        # FSDP, for one, gathers the parameters anew for backward, wherever there is room.
        if list(map(Tensor.data_ptr, self._saved)) != self.instance.addresses:
            return None
        backward = self.instance.backward_for(request)
        if backward is None or not backward.reads.isdisjoint(self._overwritten()):
            return None
        try:
            return self.instance.replay_backward(backward, grads)
        finally:
            self.instance.pool.fence()

    def differentiate(
        self,
        outputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
        grads: Grads,
        unrequested: frozenset[int],
        create_graph: bool = False,
    ) -> tuple[list[Tensor | None], Grads]:
        """Copies of the gradients for the user, and the gradients themselves."""
        # Autograd runs each node on the stream of its forward, which is the pool's.
        with self.instance.pool.outside_capture(), self._reading_the_model():
            found = differentiate(outputs, leaves, grads, unrequested, create_graph)
        with torch.no_grad():
            copies = [grad if grad is None else grad.clone() for grad in found]
        self.instance.pool.fence()
        return copies, found

    @contextmanager
    def _reading_the_model(self) -> Iterator[None]:
        """Make backward read the model's tensors at their current addresses, which may be new."""
        overwritten, leaves = self._overwritten(), self.instance.static_inputs.state
        offsets = {at: leaf.storage_offset() for at, leaf in leaves.items()}
        current = {at: _laid_out_like(leaf, self._state[at]) for at, leaf in leaves.items()}

        def read(saved: Saved) -> Tensor:
            if (at := saved.source) is None:
                return saved.tensor
            if at in overwritten and not history.ignores_versions.get():
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {tuple(leaves[at].shape)} is at version "
                    f"{version_of(self._state[at])}; expected version {overwritten[at]} instead."
                )
            view, base = saved.tensor, current[at]
            if view.dtype != base.dtype:
                base = base.view(view.dtype)
            shift = (current[at].storage_offset() - offsets[at]) * current[at].itemsize
            offset = view.storage_offset() + shift // view.itemsize
            return base.as_strided(view.shape, view.stride(), offset)

        with self.instance.saved_tensors.read_through(read), ExitStack() as undo:
            for at, leaf in leaves.items():  # second derivatives read some leaves directly
                if leaf.data_ptr() != current[at].data_ptr():
                    undo.callback(setattr, leaf, "data", leaf.data)
                    leaf.data = current[at]
            yield


def _laid_out_like(leaf: Tensor, tensor: Tensor) -> Tensor:
    """Assigning to `.data` can change anything about a tensor."""
    if (tensor.stride(), tensor.dtype, tensor.device) == (leaf.stride(), leaf.dtype, leaf.device):
        return tensor.data
    layout = leaf.shape, leaf.stride()
    return torch.empty_strided(*layout, dtype=leaf.dtype, device=leaf.device).copy_(tensor.data)
