"""The tensors that a capture runs on, in place of the call's own.

Leaves of our own keep the capture away from the user's hooks and version counters.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._planning.problem import VECTOR_BYTES
from ..._torch_private import is_view
from .allocator import address_of, non_owning
from .capture_memory import Unsuitable


def has_cached_cast(tensor: Tensor) -> bool:
    """Autocast casts such a tensor once for all its readers, who add their gradients in 16 bits."""
    return tensor.requires_grad and tensor.is_leaf and not is_view(tensor)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.data_ptr() % VECTOR_BYTES == 0


class _Donations(threading.local):
    owners: dict[int, Tensor] | None = None  # by the `id` of the argument that each stands for


_donations = _Donations()


def take_ownership(argument: Tensor) -> Tensor:
    """A segment starts with this call. See `StaticInputs.donated`."""
    owners = _donations.owners
    return owners.pop(id(argument), argument) if owners else argument


class StaticInputs:
    """Arguments are copied into buffers. Parameters and buffers are read where they lie."""

    def __init__(self, inputs: Sequence[Any], arguments: Sequence[int]) -> None:
        self.values = list(inputs)  # what the captured function is called with
        self.leaves: dict[int, Tensor] = {}
        self.buffers: dict[int, Tensor] = {}
        with torch.inference_mode(False):
            for at, tensor in enumerate(inputs):
                if isinstance(tensor, Tensor):
                    self._add(at, tensor, at in arguments)
        self.state = {at: leaf for at, leaf in self.leaves.items() if at not in self.buffers}
        self._freed: set[int] = set()  # the arguments whose buffers the captured call has reused
        self._state_storages = set(map(address_of, self.state.values()))
        self._copies = [
            (at, _without_repeats(non_owning(buffer)), 0 in buffer.stride())
            for at, buffer in self.buffers.items()
        ]

    def _add(self, at: int, tensor: Tensor, is_argument: bool) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise Unsuitable("an input is a conjugate or negated view")
        if is_argument:  # equal strides lead to the same kernels, random numbers and result strides
            memory = self.buffers[at] = uninitialised(tensor, tensor.stride())
        else:  # so that the weights are freed when the model moves
            memory = non_owning(tensor)
        leaf = self.leaves[at] = memory.data.requires_grad_(tensor.requires_grad)
        is_alike = has_cached_cast(leaf) == has_cached_cast(tensor)
        self.values[at] = leaf if is_alike else torch.ops.aten.alias(leaf)

    def would_go_stale(self, inputs: Sequence[Any]) -> bool:
        """True if an argument shares memory with the model, which may change after the copy."""
        return any(address_of(inputs[at]) in self._state_storages for at in self.buffers)

    def tensors_of_arguments(self) -> list[Tensor]:
        """Every tensor here that may own an argument's buffer."""
        tensors = self.buffers, self.leaves, self.values
        return [each[at] for each in tensors for at in self.buffers]

    def live_leaves(self) -> list[Tensor]:
        """The leaves whose memory the captured call has not reused."""
        return [leaf for at, leaf in self.leaves.items() if at not in self._freed]

    @contextmanager
    def donated(self) -> Iterator[None]:
        """Lets a captured call reuse the buffer of each argument that needs no gradient.

        Python keeps a call's arguments alive until it returns. So the tensors that we pass do not
        own their memory, and `take_ownership` gives the segment an alias that does. The memory is
        freed after that alias's last use, unless the segment has saved it for backward.
        """
        donors = [at for at in self.buffers if not self.leaves[at].requires_grad]
        with torch.inference_mode(False):
            owners = {id(self.leaves[at]): self.leaves[at].detach() for at in donors}
            references = [
                (weakref.ref(each), weakref.ref(each.untyped_storage())) for each in owners.values()
            ]
            for at in donors:
                self.leaves[at].data = self.buffers[at].data = non_owning(self.buffers[at])
        _donations.owners = owners
        try:
            yield
        finally:
            _donations.owners = None
        for at, (owner, storage) in zip(donors, references, strict=True):
            if (alias := owner()) is not None:  # It may be among the results.
                self.values[at] = alias
            elif storage() is None:
                self._freed.add(at)

    def copy_in(self, inputs: Sequence[Any]) -> None:
        for at, buffer, has_repeats in self._copies:
            source = inputs[at].detach()
            buffer.copy_(_without_repeats(source) if has_repeats else source)


class _Seeds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, seeds: list[Tensor | None], *outputs: Tensor) -> Tensor:
        ctx.seeds = seeds
        return outputs[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        seeds, ctx.seeds = ctx.seeds, None
        return None, *seeds


def seeded(outputs: Sequence[Tensor], seeds: list[Tensor | None]) -> Tensor:
    """An empty tensor whose backward gives the outputs these gradients, and empties the list.

    Autograd then frees each once it has been read, whereas `grad_outputs` are held to the end.
    """
    pairs = [(y, seed) for y, seed in zip(outputs, seeds, strict=True) if seed is not None]
    seeds.clear()
    with torch.enable_grad():
        root: Tensor = _Seeds.apply([seed for _, seed in pairs], *(y for y, _ in pairs))
    return root


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be the target of a copy."""
    layout = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided(
        [size if step else min(size, 1) for size, step in layout], tensor.stride()
    )


def with_own_memory(tensor: Tensor) -> Tensor:
    """An aligned copy with the same strides."""
    copy = uninitialised(tensor, tensor.stride())
    _without_repeats(copy).copy_(_without_repeats(tensor))
    return copy


def uninitialised(like: Tensor, strides: Sequence[int]) -> Tensor:
    """Under deterministic algorithms, `torch.empty` would put a fill into the graph."""
    last = sum((size - 1) * step for size, step in zip(like.shape, strides, strict=True))
    nbytes = (last + 1) * like.itemsize if like.numel() else 0
    return like.new_empty(0).set_(
        torch.UntypedStorage(nbytes, device=like.device), 0, like.shape, strides
    )
