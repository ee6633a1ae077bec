"""Shares a norm's per-channel sums between ranks, in the same messages as torch's SyncBatchNorm.

Any rank may be running torch's own code, so the calls, layouts and dtypes here are not ours to
choose. They follow torch/nn/modules/_functions.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._kernels.messages import KernelCodec, kernel_codec, relative_noise
from ..._planning import Problem, Settings
from ..common.operands import Norm


class TorchCodec:
    """Encodes and decodes the messages with torch operations. It is the kernel's reference."""

    def encode_moments(self, moments: Tensor, eps: float) -> Tensor:
        """From this rank's (3, C) moments."""
        count, mean, var = moments.unbind()
        return torch.cat([mean, (var + eps).rsqrt_(), count[:1]])

    def decode_moments(self, messages: Tensor, channels: int, eps: float) -> tuple[Tensor, Tensor]:
        """The (ranks, 3, C) moments, and the count over all ranks."""
        rows = messages.view(-1, 2 * channels + 1)
        means, invstds, counts = rows.split_with_sizes([channels, channels, 1], 1)
        variances = invstds.pow(-2).sub_(eps)
        torch.threshold_(variances, relative_noise(rows.dtype) * eps, 0)
        # Torch's empty rank sends zeros, and inf * 0 would be NaN.
        variances.clamp_(max=torch.finfo(rows.dtype).max)
        return torch.stack([counts.expand_as(means), means, variances], 1), counts.sum()

    def encode_sums(self, sums: Sequence[Tensor], reserve: Tensor, invstd_offset: int) -> Tensor:
        """From this rank's gradients of the weight and the bias. The offset is in bytes."""
        weight_grad, bias_grad = sums
        invstd = _vector_like(weight_grad, reserve, invstd_offset)
        return torch.cat([bias_grad, weight_grad / invstd])  # over dy, and over dy * (x - mean)

    def decode_sums(
        self, message: Tensor, reserve: Tensor, invstd_offset: int, joint_count: Tensor
    ) -> Tensor:
        """(2, C): those two gradients over all ranks, divided by the count."""
        bias_grad, centred = message.chunk(2)
        invstd = _vector_like(centred, reserve, invstd_offset)
        return torch.stack([centred * invstd, bias_grad]).div_(joint_count)


def _vector_like(other: Tensor, reserve: Tensor, offset: int) -> Tensor:
    return reserve[offset : offset + other.nbytes].view(other.dtype)


Codec = KernelCodec | TorchCodec


def codec_for(problem: Problem[Any], settings: Settings) -> Codec:
    """The kernel serves an empty rank too, although torch runs that rank's plans."""
    has_kernel = settings.backend != "torch" and problem.compute_dtype == torch.float32
    return (has_kernel and kernel_codec(problem.device)) or TorchCodec()


def gather_moments(codec: Codec, norm: Norm, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Every rank's moments, and the count over all ranks.

    This rank's message is decoded like the others, so that all ranks merge the same numbers.
    """
    messages = _all_gather(codec.encode_moments(moments, norm.eps), norm.group)
    return codec.decode_moments(messages, moments.shape[1], norm.eps)


def _all_gather(message: Tensor, group: Any) -> Tensor:
    ranks = group.size()
    messages = message.new_empty(ranks * message.numel())
    if group.name() == "gloo":
        dist.all_gather(list(messages.chunk(ranks)), message, group)
    else:  # the newer name deprecates the older
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(messages, message, group)
    return messages


def reduce_sums(
    codec: Codec,
    group: Any,
    sums: Sequence[Tensor],
    reserve: Tensor,
    invstd_offset: int,
    joint_count: Tensor,
) -> Tensor:
    """The norm's `means` for the "apply" stage of backward."""
    message = codec.encode_sums(sums, reserve, invstd_offset)
    dist.all_reduce(message, group=group)
    return codec.decode_sums(message, reserve, invstd_offset, joint_count)
