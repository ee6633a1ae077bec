"""Launches messages.cuh, which encodes or decodes a synchronised norm's message in one launch."""

from collections.abc import Sequence
from functools import cache
from struct import pack

import torch
from torch import Tensor, float32

from .._runtime.cuda import driver
from .._runtime.cuda.compiler import Variant
from .._runtime.cuda.structs import CStruct

_THREADS = 256
_ROUND_TRIP_ULPS = 4  # lost from var + eps on the way to invstd and back

_OPERANDS = CStruct(
    "MessageOperands",
    **dict.fromkeys(("workspace", "messages", "joint_count", "moments"), "P"),
    **dict.fromkeys(("weight_grad", "bias_grad", "invstd", "means"), "P"),
    channels="I",
    ranks="I",
    eps="f",
    noise="f",
)
_NO_SUMS = (0,) * 4
VARIANT = Variant("messages.cuh", "transcode", _OPERANDS.checks)


@cache
def relative_noise(dtype: torch.dtype) -> float:
    """A variance of 0 may arrive as up to this share of eps."""
    return _ROUND_TRIP_ULPS * torch.finfo(dtype).eps


class KernelCodec:
    """For dense fp32 tensors. `TorchCodec`, in the norm's collectives.py, describes the methods."""

    def __init__(self, gpu: driver.Gpu) -> None:
        kernel = gpu.kernel(VARIANT, "the messages of synchronised norms")
        grid = driver.Grid(gpu.limits.sms, _THREADS)
        self._encode_moments, self._decode_moments, self._encode_sums, self._decode_sums = (
            gpu.launcher(kernel, grid, [pack("i", step)], _OPERANDS.packer) for step in range(4)
        )
        self._empty = gpu.empty
        # Each method allocates and launches, so it needs this GPU to be torch's current one.
        for name in "encode_moments", "decode_moments", "encode_sums", "decode_sums":
            setattr(self, name, gpu.selected(getattr(self, name)))

    def encode_moments(self, moments: Tensor, eps: float) -> Tensor:
        channels = moments.shape[1]
        message = self._empty((2 * channels + 1,), (1,), float32)
        addresses = message.data_ptr(), 0, moments.data_ptr()
        self._encode_moments(*addresses, *_NO_SUMS, channels, 1, eps, 0)
        return message

    def decode_moments(self, messages: Tensor, channels: int, eps: float) -> tuple[Tensor, Tensor]:
        ranks, noise = messages.numel() // (2 * channels + 1), relative_noise(float32) * eps
        moments = self._empty((ranks, 3, channels), (3 * channels, channels, 1), float32)
        joint_count = self._empty((), (), float32)
        addresses = messages.data_ptr(), joint_count.data_ptr(), moments.data_ptr()
        self._decode_moments(*addresses, *_NO_SUMS, channels, ranks, eps, noise)
        return moments, joint_count

    def encode_sums(self, sums: Sequence[Tensor], reserve: Tensor, invstd_offset: int) -> Tensor:
        channels = sums[0].numel()
        message = self._empty((2 * channels,), (1,), float32)
        vectors = sums[0].data_ptr(), sums[1].data_ptr(), reserve.data_ptr() + invstd_offset, 0
        self._encode_sums(message.data_ptr(), 0, 0, *vectors, channels, 1, 0, 0)
        return message

    def decode_sums(
        self, message: Tensor, reserve: Tensor, invstd_offset: int, joint_count: Tensor
    ) -> Tensor:
        channels = message.numel() // 2
        means = self._empty((2, channels), (channels, 1), float32)
        vectors = 0, 0, reserve.data_ptr() + invstd_offset, means.data_ptr()
        self._decode_sums(
            message.data_ptr(), joint_count.data_ptr(), 0, *vectors, channels, 1, 0, 0
        )
        return means


@cache
def kernel_codec(device: torch.device) -> KernelCodec | None:
    """None where the kernel cannot run, or may not be built."""
    return driver.build_if_possible(KernelCodec, device)
