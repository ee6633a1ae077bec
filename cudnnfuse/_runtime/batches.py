"""Copies of many tensors, in few launches."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .._torch_private import copy_each, empty_on_gpu, is_plain_tensor
from .copy_epilogues import CopyEpilogue

FEW = 4  # torch's kernel for a list takes as long as that many small copies
LARGE = 8 << 20  # bytes; it also moves less in a second than a plain copy


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    alone = list(zip(targets, sources, strict=True))
    small = [pair for pair in alone if pair[0].nbytes < LARGE]
    if len(small) >= FEW:
        copy_each(*zip(*small, strict=True))
        alone = [pair for pair in alone if pair[0].nbytes >= LARGE]
    for target, source in alone:
        target.copy_(source)


class Copier:
    """Copies the same values on one GPU again and again, with all worked out ahead."""

    def __init__(
        self, values: Sequence[Any], likes: Sequence[Any], epilogues: Mapping[int, CopyEpilogue]
    ) -> None:
        """Each copy gets the dtype of its like. What is no tensor is passed on."""
        self._values = values
        self._places = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
        self._layouts = [
            (tuple(values[at].shape), strides_of_clone(values[at]), likes[at].dtype)
            for at in self._places
        ]
        self._alone: dict[int, Callable[..., object]] = {
            at: epilogues[at].copy_out for at in epilogues
        }
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for at in self._places:
            value, dtype = values[at], likes[at].dtype
            if at not in epilogues:
                alike[(value.dtype, dtype) if _goes_in_a_list(value, dtype) else at].append(at)
        self._lists: list[tuple[list[int], list[Tensor]]] = []
        for places in alike.values():
            if len(places) >= FEW:
                self._lists.append((places, [values[at] for at in places]))
            else:
                self._alone |= dict.fromkeys(places, Tensor.copy_)

    def __call__(self) -> list[Any]:
        results = list(self._values)
        if not self._places:
            return results
        with torch.cuda.device_of(results[self._places[0]]):
            for at, target in zip(self._places, starmap(empty_on_gpu, self._layouts), strict=True):
                results[at] = target
        for places, sources in self._lists:
            copy_each([results[at] for at in places], sources)
        for at, copy in self._alone.items():
            copy(results[at], self._values[at])
        return results


def _goes_in_a_list(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A plain copy that widens is slow at any size."""
    is_served = tensor.is_floating_point() and tensor.itemsize > 1 and is_plain_tensor(tensor)
    return is_served and (tensor.nbytes < LARGE or tensor.dtype != dtype)


def strides_of_clone(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()
