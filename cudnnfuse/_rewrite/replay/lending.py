"""Lets a captured backward reuse the memory of what forward saved, as an eager one does.

The tensors keep pointing at that memory. Each replay of forward fills it again, so until that
backward runs, any other can read them.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._autograd import history
from ..._torch_private import is_plain_tensor, storage_at
from .graphs import Pool


def address_of(tensor: Tensor) -> int:
    """Of its storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


class Loan:
    """The memory that a pool's tensors give up."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._blocks = pool, pool.blocks_in_use()
        self._owners: dict[int, weakref.ref[Any]] = {}

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements, with no hold on them if they lie in the pool."""
        is_plain = is_plain_tensor(tensor) and not (tensor.is_conj() or tensor.is_neg())
        if not is_plain or (address := address_of(tensor)) not in self._blocks:
            return tensor.detach()
        owner = tensor.untyped_storage()
        self._owners.setdefault(address, weakref.ref(owner))
        storage = storage_at(address, tensor.device, owner.nbytes())
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage, *place)

    def is_taken_by_others(self, borrowers: Iterable[Tensor | None]) -> bool:
        """A library may keep what it allocates, as cuBLAS does its workspace on first use."""
        lent = {at: at + self._blocks[at] for at, owner in self._owners.items() if owner() is None}
        known = self._blocks.keys() - lent.keys()
        known |= {address_of(tensor) for tensor in borrowers if tensor is not None}
        return any(
            start < address + size and address < end
            for address, size in self._pool.blocks_in_use().items()
            if address not in known
            for start, end in lent.items()
        )


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class SavedTensors:
    """Those of one captured forward."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._read: list[_Saved] | None = None

    def noting(self) -> Any:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> _Saved:
        self._all.add(saved := _Saved(tensor.detach()))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if self._read is not None:
            self._read.append(saved)
        return saved.tensor

    def addresses(self) -> set[int]:
        return {address_of(saved.tensor) for saved in self._all}

    @contextmanager
    def given_up(self, loan: Loan, outputs: Sequence[Tensor]) -> Iterator[None]:
        """In the block, each node behind `outputs` lets go of what it read once it has run."""
        aliases = {saved: loan.alias(saved.tensor) for saved in self._all}
        read = self._read = []

        def let_go(*_: object) -> None:
            while read:
                saved = read.pop()
                saved.tensor = aliases[saved]

        with ExitStack() as hooks:
            hooks.callback(setattr, self, "_read", None)
            for node in history.nodes_behind(outputs):
                hooks.enter_context(node.register_hook(let_go))
            yield
