"""Lets one recorded autograd graph differentiate any call, by pointing it at that call's memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ...._autograd import history
from ..allocator import non_owning
from ..saved import Saved
from .recorder import Buffer, Recorder
from .source import Geometry

KeptTensors = list[Tensor | None]
"""What one call keeps for backward: a tensor for each storage, or None once that is freed."""


class _Binding(NamedTuple):
    tensor: Tensor
    at: int  # its index in a `KeptTensors`
    geometry: Geometry  # relative to the kept tensor


class Bindings:
    """The tensors through which the recorded graph reads what its forward has made."""

    def __init__(self, recorder: Recorder, saved: Iterable[Saved], others: Iterable[Tensor]):
        """`others` are those that fused ops keep without saving them."""
        self.indices: dict[Buffer, int] = {}
        self._saved = {x: binding for x in saved if (binding := self._binding(recorder, x.tensor))}
        self._all = [
            *self._saved.values(),
            *filter(None, (self._binding(recorder, x) for x in others)),
        ]

    def _binding(self, recorder: Recorder, tensor: Tensor) -> _Binding | None:
        if (buffer := recorder.buffer_of(tensor)).is_state:
            return None
        index = self.indices.setdefault(buffer, len(self.indices))
        return _Binding(tensor, index, Geometry.of(tensor).relative_to(buffer.geometry))

    def take_ownership(self) -> list[Tensor]:
        """What the recorded call keeps. Afterwards the bindings own no memory."""
        first = {binding.at: binding.tensor.data for binding in reversed(self._all)}
        kept = [
            buffer.geometry.relative_to(Geometry.of(first[at])).view_of(first[at])
            for buffer, at in self.indices.items()
        ]
        release_storage(binding.tensor for binding in self._all)
        return kept

    def index_of(self, saved: Saved) -> int | None:
        return self._saved[saved].at if saved in self._saved else None

    def last_read_by(self, read: Iterable[Saved]) -> list[int]:
        """The indices that no other reader needs."""
        unread = Counter(binding.at for binding in self._all)
        unread.subtract(self._saved[each].at for each in self._saved.keys() & read)
        return [index for index, readers in unread.items() if not readers]

    @contextmanager
    def bound_to(self, kept: KeptTensors) -> Iterator[None]:
        """Autograd's thread may start another call's backward within this one, so this nests."""
        earlier = [binding.tensor.data for binding in self._all]
        try:
            for tensor, index, geometry in self._all:
                if (base := kept[index]) is not None:
                    tensor.data = geometry.view_of(base.data)
            base = None
            yield
        finally:
            for binding, data in zip(self._all, earlier, strict=True):
                binding.tensor.data = data

    @contextmanager
    def freeing(
        self, kept: KeptTensors, read: list[Saved], outputs: Sequence[Tensor]
    ) -> Iterator[None]:
        """In the block, each node behind `outputs` frees what it has read, as an eager one does."""
        unread, waiting, seen = Counter(binding.at for binding in self._all), dict(self._saved), 0

        def free(*_: object) -> None:
            nonlocal seen
            for binding in filter(None, (waiting.pop(each, None) for each in read[seen:])):
                release_storage([binding.tensor])
                unread[binding.at] -= 1
                if not unread[binding.at]:
                    kept[binding.at] = None
            seen = len(read)

        with ExitStack() as hooks:
            for node in history.nodes_behind(outputs):
                hooks.enter_context(node.register_hook(free))
            yield


def release_storage(tensors: Iterable[Tensor]) -> None:
    """The tensors keep their shapes and their history, and no longer own their memory."""
    for tensor in tensors:
        for each in (tensor,) if tensor._base is None else (tensor, tensor._base):
            with torch.inference_mode(each.is_inference()):
                each.data = non_owning(each)
