"""Copies of many tensors, in few launches. Each may change the dtype and the memory format."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.copy_epilogues import CopyEpilogue
from .._torch_private import copy_each, empty_on_gpu, is_plain_tensor
from . import transpose

FEW = 4  # torch's kernel for a list takes as long as that many small copies
LARGE = 8 << 20  # bytes; it also moves less in a second than a plain copy


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    transposed: list[transpose.Copy] = []
    small, alone = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
    for target, source in zip(targets, sources, strict=True):
        if how := _transposition(target, source):
            transposed.append((target, source, how))
        else:
            (small if target.nbytes < LARGE else alone).append((target, _like(target, source)))
    if transposed:
        _transpose(transposed)
    if len(small) >= FEW:
        copy_each(*zip(*small, strict=True))
    else:
        alone += small
    for target, source in alone:
        target.copy_(source)


def copy_one(target: Tensor, source: Tensor) -> None:
    if how := _transposition(target, source):
        _transpose([(target, source, how)])
    else:
        target.copy_(source)


def _transposition(target: Tensor, source: Tensor) -> transpose.Transposition | None:
    how = transpose.transposition_for(target, source)
    return how if how and transpose.transposer(source.device) else None


def _transpose(copies: Sequence[transpose.Copy]) -> None:
    launch = transpose.transposer(copies[0][1].device)
    assert launch is not None
    launch(copies)


def _like(target: Tensor, source: Tensor) -> Tensor:
    """Torch copies a list in one launch only if the strides agree, even on axes of size 1."""
    strides = target.stride()
    if source.stride() != strides and is_plain_tensor(source) and has_order(source, strides):
        return source.detach().as_strided(source.shape, strides)
    return source


def has_order(tensor: Tensor, strides: Sequence[int]) -> bool:
    """True if the strides differ from the tensor's only on axes of size 1."""
    layout = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size == 1 or own == other for size, own, other in layout)


class Layout(NamedTuple):
    """The arguments of `empty_on_gpu`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Copier:
    """Copies the same values on one GPU again and again, with all worked out ahead."""

    def __init__(
        self,
        values: Sequence[Any],
        layouts: Mapping[int, Layout],
        epilogues: Mapping[int, CopyEpilogue],
    ) -> None:
        """`layouts` has that of each tensor's copy, by position. Other values are passed on."""
        self._values, self._layouts = values, layouts
        self._alone: dict[int, Callable[..., object]] = {
            at: epilogues[at].copy_out for at in epilogues
        }
        self._transposed: dict[int, transpose.Transposition] = {}
        alike: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for at in sorted(layouts.keys() - epilogues.keys()):
            value, (shape, strides, dtype) = values[at], layouts[at]
            target = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            if how := _transposition(target, value):
                self._transposed[at] = how
            else:
                key = (value.dtype, dtype) if _goes_in_a_list(value, dtype) else at
                alike[key][at] = _like(target, value)
        self._lists: list[tuple[list[int], list[Tensor]]] = []
        for sources in alike.values():
            if len(sources) >= FEW:
                self._lists.append((list(sources), list(sources.values())))
            else:
                self._alone |= dict.fromkeys(sources, Tensor.copy_)

    def __call__(self) -> list[Any]:
        values, results = self._values, list(self._values)
        if not self._layouts:
            return results
        with torch.cuda.device_of(values[next(iter(self._layouts))]):
            targets = starmap(empty_on_gpu, self._layouts.values())
            for at, target in zip(self._layouts, targets, strict=True):
                results[at] = target
        if self._transposed:
            _transpose([(results[at], values[at], how) for at, how in self._transposed.items()])
        for positions, sources in self._lists:
            copy_each([results[at] for at in positions], sources)
        for at, copy in self._alone.items():
            copy(results[at], values[at])
        return results


def _goes_in_a_list(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A plain copy that widens is slow at any size."""
    is_served = tensor.is_floating_point() and tensor.itemsize > 1 and is_plain_tensor(tensor)
    return is_served and (tensor.nbytes < LARGE or tensor.dtype != dtype)


def strides_of_clone(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()
