"""Copies of many tensors, in few launches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_private import copy_each, is_plain_tensor, scaled_copies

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


def copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For tensors that need no gradient; in a few launches, however many there are."""
    results = list(tensors)
    alike: defaultdict[torch.dtype, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            alike[tensor.dtype].append(index)
    for dtype, indices in alike.items():
        group: list[Any] = [tensors[index] for index in indices]
        is_many = len(group) > FEW and dtype.is_floating_point and dtype.itemsize > 1
        is_many &= is_plain_tensor(group[0])  # batched gradients are not
        for index, copy in zip(
            indices, scaled_copies(group, 1) if is_many else map(Tensor.clone, group), strict=True
        ):
            results[index] = copy
    return results
