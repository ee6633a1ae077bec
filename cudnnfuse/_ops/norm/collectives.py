"""Shares a norm's per-channel sums between ranks, in the same messages as torch's SyncBatchNorm.

Any rank may be running torch's own code, so the calls, layouts and dtypes here are not ours to
choose. They follow torch/nn/modules/_functions.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..common.operands import Norm

_ROUND_TRIP_ULPS = 4  # lost from var + eps on the way to invstd and back


def gather_moments(norms: tuple[Norm, ...]) -> tuple[tuple[Norm, ...], list[Tensor]]:
    """The norms with every rank's moments, and each synchronised one's count over all ranks."""
    gathered = [(norm, None) if norm.group is None else _gathered(norm) for norm in norms]
    return tuple(norm for norm, _ in gathered), [n for _, n in gathered if n is not None]


def _gathered(norm: Norm) -> tuple[Norm, Tensor]:
    assert norm.moments is not None
    count, mean, var = norm.moments[0].unbind()
    channels, limits = len(mean), torch.finfo(mean.dtype)
    message = torch.cat([mean, (var + norm.eps).rsqrt_(), count[:1]])
    means, invstds, counts = _all_gather(message, norm.group).split([channels, channels, 1], 1)
    # This rank's row is decoded like the others, so that all ranks merge the same numbers.
    variances = invstds.pow(-2).sub_(norm.eps)
    torch.threshold_(variances, _ROUND_TRIP_ULPS * limits.eps * norm.eps, 0)
    variances.clamp_(max=limits.max)  # torch's empty rank sends zeros, and inf * 0 is NaN
    moments = torch.stack([counts.expand_as(means), means, variances], 1)
    return norm._replace(moments=moments), counts.sum()


def _all_gather(message: Tensor, group: Any) -> Tensor:
    gathered = message.new_empty((group.size(), len(message)))
    if group.name() == "gloo":
        dist.all_gather(list(gathered.unbind()), message, group)
    else:  # the newer name deprecates the older
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(gathered.view(-1), message, group)
    return gathered


def reduce_sums(sums: Sequence[Tensor], invstd: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's gradients, each added over the ranks."""
    message = torch.cat([sums[1], sums[0] / invstd])  # over dy, and over dy * (x - mean)
    dist.all_reduce(message, group=group)
    bias_grad, centred = message.chunk(2)
    return centred.mul_(invstd), bias_grad
