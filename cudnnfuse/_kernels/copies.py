"""Copies of many tensors, in few launches. Each may change the dtype and the memory format."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.copy_epilogues import CopyEpilogue
from .._torch_private import copy_each, empty_on_gpu, is_plain_tensor
from . import transpose

FEW = 4  # torch's kernel for a list takes as long as that many small copies
LARGE = 8 << 20  # bytes; it also moves less in a second than a plain copy
MAX_SMALL_ELEMENTS = 1 << 20  # our kernel moves single elements, so larger copies are torch's


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    transposed, in_kernel = list[Tensor](), list[transpose.Source]()
    small, alone = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
    for target, source in zip(targets, sources, strict=True):
        if how := _transposition(target, source):
            transposed.append(target)
            in_kernel.append((source, how))
        else:
            (small if target.nbytes < LARGE else alone).append((target, _like(target, source)))
    if transposed:
        _prepared(in_kernel)(transposed)
    if len(small) >= FEW:
        copy_each(*zip(*small, strict=True))
    else:
        alone += small
    for target, source in alone:
        target.copy_(source)


def copy_one(target: Tensor, source: Tensor) -> None:
    if how := _transposition(target, source):
        _prepared([(source, how)])([target])
    else:
        target.copy_(source)


def _transposition(target: Tensor, source: Tensor) -> transpose.Transposition | None:
    how = transpose.transposition_for(target, source)
    return how if how and transpose.transposer(source.device) else None


def _prepared(sources: Sequence[transpose.Source]) -> Callable[[Sequence[Tensor]], None]:
    transposer = transpose.transposer(sources[0][0].device)
    assert transposer is not None
    return transposer.prepared(sources)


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
        self._values = values
        alone: dict[int, Callable[..., object]] = {at: epilogues[at].copy_out for at in epilogues}
        in_kernel: dict[int, transpose.Source] = {}
        alike: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for at in sorted(layouts.keys() - epilogues.keys()):
            value, (shape, strides, dtype) = values[at], layouts[at]
            target = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            if how := _transposition(target, value) or _small_copy(target, value):
                in_kernel[at] = value, how
            else:
                key = (value.dtype, dtype) if _goes_in_a_list(value, dtype) else at
                alike[key][at] = _like(target, value)
        # Each step is given the targets at its positions.
        steps: list[tuple[Sequence[int], Callable[[Sequence[Tensor]], object]]] = []
        if in_kernel:
            steps.append((list(in_kernel), _prepared(list(in_kernel.values()))))
        for sources in alike.values():
            if len(sources) >= FEW:
                steps.append((list(sources), partial(_copy_list, list(sources.values()))))
            else:
                alone |= dict.fromkeys(sources, Tensor.copy_)
        steps += [([at], partial(_copy_alone, copy, values[at])) for at, copy in alone.items()]
        self._steps = [([layouts[at] for at in positions], step) for positions, step in steps]
        order = [at for positions, _ in steps for at in positions]
        self._device = values[order[0]].get_device() if order else -1
        # Where each result lies in a list of the values followed by the copies.
        copied = {at: len(values) + index for index, at in enumerate(order)}
        self._picks = [copied.get(at, at) for at in range(len(values))]

    def __call__(self) -> list[Any]:
        found = list(self._values)
        with torch.cuda.device(self._device):
            for layouts, step in self._steps:
                step(targets := list(starmap(empty_on_gpu, layouts)))
                found += targets
        return list(map(found.__getitem__, self._picks))


def _copy_list(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    copy_each(targets, sources)


def _copy_alone(copy: Callable[..., object], source: Tensor, targets: Sequence[Tensor]) -> None:
    copy(targets[0], source)


def _small_copy(target: Tensor, source: Tensor) -> transpose.Transposition | None:
    """Torch checks each tensor of a list anew, which takes the host longer than such a copy."""
    is_flat = source.numel() <= MAX_SMALL_ELEMENTS and has_order(source, target.stride())
    how = transpose.flat_copy(source, target.dtype) if is_flat else None
    return how if how and transpose.transposer(source.device) else None


def _goes_in_a_list(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A plain copy that widens is slow at any size."""
    is_served = tensor.is_floating_point() and tensor.itemsize > 1 and is_plain_tensor(tensor)
    return is_served and (tensor.nbytes < LARGE or tensor.dtype != dtype)


def strides_of_clone(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()
