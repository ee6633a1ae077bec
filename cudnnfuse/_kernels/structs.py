"""The host side of norm.cuh and divider.cuh, which all kernel families include."""

import torch

from .._runtime.cuda.structs import CStruct

ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32"}

NORM = CStruct(
    "Norm",
    **dict.fromkeys(("weight", "bias", "mean", "var", "counter", "moments"), "P"),
    parts="i",
    part_stride="i",
    momentum="f",
    eps="f",
)
NO_NORM = (0,) * 10


def divider(divisor: int) -> tuple[int, int]:
    """m and s such that n // divisor == ((n * m >> 32) + n) >> s for every n below 2**31."""
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor) // divisor + 1) % 2**32, shift
