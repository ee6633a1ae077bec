"""The tensors that a captured forward saves for backward."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._autograd import history, op_of
from ..._ops.common.op import Op, Recomputation
from ..._torch_private import is_plain_tensor, version_of
from . import recomputation
from .allocator import address_of, non_owning


def changed_in_place(tensor: Tensor, expected_version: int) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {tuple(tensor.shape)} is at version {version_of(tensor)}; "
        f"expected version {expected_version} instead."
    )


class Saved:
    def __init__(self, tensor: Tensor, source: int | None) -> None:
        self.tensor, self.version = tensor, version_of(tensor)
        self.is_overwritten = False  # later in the same forward
        self.source = source  # the parameter or buffer that it is a view of, by position


class Dropped(NamedTuple):
    """Stands for a tensor that backward computes again."""

    compute: Callable[..., Tensor]
    operands: list[Saved | None]


class RunningBackward(NamedTuple):
    """What checkpoints need for as long as one backward runs."""

    state: Mapping[int, Tensor]  # the model's own parameters and buffers, by position
    recomputed: dict[Hashable, Tensor]  # the tensors that no node has read yet


class SavedTensors:
    def __init__(self, state: Mapping[int, Tensor], bytes_to_drop: int) -> None:
        """`state` has the parameters and buffers by position. Each has a storage of its own."""
        self._bytes_to_drop = bytes_to_drop
        self._dropped: set[Op] = set()
        self._sources = {tensor.untyped_storage(): at for at, tensor in state.items()}
        self._positions = {id(tensor): at for at, tensor in state.items()}
        self.all: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._read: Callable[[Saved], Tensor] | None = None
        self.running = RunningBackward({}, {})

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Wrap the forward in this. Autograd checks no versions under hooks, so we must."""
        with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
            yield
        for saved in self.all:
            saved.is_overwritten = version_of(saved.tensor) != saved.version

    def position_of(self, value: object) -> int | None:
        """None unless the value is one of the parameters and buffers."""
        return self._positions.get(id(value))

    @contextmanager
    def in_backward(self, state: Mapping[int, Tensor]) -> Iterator[None]:
        earlier, self.running = self.running, RunningBackward(state, {})
        try:
            yield
        finally:
            self.running = earlier

    @contextmanager
    def dropping(
        self, operands: Sequence[Tensor | None], recipe: Callable[[Tensor], Callable[..., Tensor]]
    ) -> Iterator[None]:
        """Saves `operands` in place of each tensor, so they live until the last of those is read.

        `recipe(tensor)` returns the function that will compute that tensor from the operands.
        """
        held = list(operands)

        def pack(tensor: Tensor) -> Dropped:
            return Dropped(recipe(tensor), [x if x is None else self._keep(x) for x in held])

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._unpack):
                yield
        finally:
            held.clear()  # Autograd keeps the hook.

    def _pack(self, tensor: Tensor) -> Saved | Dropped:
        if not (found := self._recomputation_of(tensor)):
            return self._keep(tensor)
        return Dropped(found.compute, [x if x is None else self._keep(x) for x in found.operands])

    def _recomputation_of(self, tensor: Tensor) -> Recomputation | None:
        """None if the tensor is kept. Once one reader has dropped it, all later readers do too."""
        if (op := op_of(tensor.grad_fn)) is None:
            return None
        is_first_reader = op not in self._dropped
        if is_first_reader and not recomputation.fits(tensor.nbytes, self._bytes_to_drop):
            return None
        node: Any = tensor.grad_fn
        if any(op_of(parent) in self._dropped for parent, _ in node.next_functions):
            return None  # Its own input is gone.
        found = op.recomputation(lambda: node.saved_tensors)
        if found and is_first_reader:
            self._dropped.add(op)
            self._bytes_to_drop -= tensor.nbytes
        return found

    def _keep(self, tensor: Tensor) -> Saved:
        source = self._sources.get(tensor.untyped_storage()) if is_plain_tensor(tensor) else None
        self.all.add(saved := Saved(tensor.detach(), source))
        return saved

    def _unpack(self, saved: Saved | Dropped) -> Tensor:
        if isinstance(saved, Dropped):
            with torch.no_grad():
                return saved.compute(*(x and self._unpack(x) for x in saved.operands))
        if saved.is_overwritten and not history.ignores_versions.get():
            raise changed_in_place(saved.tensor, saved.version)
        return self._read(saved) if self._read else saved.tensor

    @contextmanager
    def read_through(self, read: Callable[[Saved], Tensor]) -> Iterator[None]:
        earlier, self._read = self._read, read
        try:
            yield
        finally:
            self._read = earlier

    @contextmanager
    def watched(self) -> Iterator[list[Saved]]:
        """Yields a list to which each saved tensor is added as it is read."""
        was_read: list[Saved] = []
        outer = self._read

        def read(saved: Saved) -> Tensor:
            was_read.append(saved)
            return outer(saved) if outer else saved.tensor

        with self.read_through(read):
            yield was_read

    @contextmanager
    def donated(self, addresses: Set[int], outputs: Sequence[Tensor]) -> Iterator[None]:
        """Lets a captured backward reuse the memory at these addresses, as an eager one does.

        In the block, each node behind `outputs` frees what it read once it has run. The tensors
        keep pointing at that memory. Each replay of forward fills it again, so until this backward
        is replayed, any other can read them.
        """
        aliases = {saved: donating(saved.tensor, addresses) for saved in self.all}

        def free(*_: object) -> None:
            while was_read:
                saved = was_read.pop()
                saved.tensor = aliases[saved]

        with self.watched() as was_read, ExitStack() as hooks:
            for node in history.nodes_behind(outputs):
                hooks.enter_context(node.register_hook(free))
            yield


def donating(tensor: Tensor, addresses: Set[int]) -> Tensor:
    """The same elements, with no hold on their memory if that lies at one of the addresses."""
    is_plain = is_plain_tensor(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return non_owning(tensor) if is_plain and address_of(tensor) in addresses else tensor.detach()
