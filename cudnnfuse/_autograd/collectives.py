"""Shares per-channel sums between ranks. Norms with one process group share one collective."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._problem import Norm


def _by_group(norms: tuple[Norm, ...]) -> Iterator[tuple[Any, slice]]:
    """Each process group among the norms, with the span of those that use it."""
    if len(norms) == 2 and norms[0].group is norms[1].group:
        spans = [slice(0, 2)]
    else:
        spans = [slice(index, index + 1) for index in range(len(norms))]
    for span in spans:
        if norms[span.start].group is not None:
            yield norms[span.start].group, span


def gather_moments(norms: tuple[Norm, ...]) -> tuple[Norm, ...]:
    """Replace each synchronised norm's moments, (1, 3, C), with every rank's, (ranks, 3, C)."""
    result = list(norms)
    for group, span in _by_group(norms):
        parts = [norm.moments for norm in norms[span] if norm.moments is not None]
        local = torch.cat(parts) if len(parts) > 1 else parts[0]
        ranks = dist.get_world_size(group)
        gathered = local.new_empty((ranks * len(parts), *local.shape[1:]))
        dist.all_gather_into_tensor(gathered, local, group=group)
        for index, moments in enumerate(gathered.unflatten(0, (ranks, -1)).unbind(1), span.start):
            result[index] = norms[index]._replace(moments=moments)
    return tuple(result)


def batch_means(norms: tuple[Norm, ...], sums: tuple[Tensor, ...]) -> Tensor:
    """(2 * norms, C): this rank's gradient sums, added over the ranks and divided by the count."""
    means = torch.stack(sums)
    pairs = means.unflatten(0, (len(norms), 2))
    for group, span in _by_group(norms):
        dist.all_reduce(pairs[span], group=group)
    for pair, norm in zip(pairs, norms, strict=True):
        if norm.moments is not None:
            pair /= norm.moments[:, 0].sum(0)  # 0 only where no element is left to use the result
    return means
