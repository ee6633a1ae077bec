"""Channels-last images as matrices with a row for each pixel. The C++ is matrix.cuh."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..._planning.problem import VECTOR_BYTES
from ..._runtime.cuda.driver import Gpu
from ..._runtime.cuda.structs import CStruct
from ..._torch_private import is_plain_tensor
from ..structs import divider

MATRIX = CStruct(
    "Matrix",
    data="P",
    **dict.fromkeys(("pixel_bytes", "line_gap", "image_gap"), "q"),
    **dict.fromkeys(("rows", "columns", "width", "height"), "I"),
    **dict.fromkeys(("by_width", "by_height", "by_run"), "II"),
    run="H",
    used="H",
    run_gap="i",
)
NO_MATRIX = (0,) * 17
ELEMENTS = {torch.bfloat16: "BFloat16", torch.float16: "Float16"}

CHUNK = 8  # elements; a matrix's columns come in whole chunks
MAX_ROWS = 2**31 - 1
_REMEMBERED_LAUNCHES = 4096


def pack_images(images: Tensor) -> tuple[int, ...]:
    batch, channels, height, width = images.shape
    if images.is_contiguous(memory_format=torch.channels_last):
        return pack_dense(images.data_ptr(), batch * height * width, channels)
    image, _, line, pixel = images.stride()
    grid = pack_grid((batch, height, width), (2 * image, 2 * line, 2 * pixel), channels)
    return images.data_ptr(), *grid, 0, 0, 0, 0, 0


def pack_grid(sizes: Sequence[int], strides: Sequence[int], columns: int) -> tuple[int, ...]:
    """The fields of `Matrix` from `pixel_bytes` to `by_height`. The strides are in bytes."""
    (batch, height, width), (image, line, pixel) = sizes, strides
    gaps = line - width * pixel, image - height * line
    dividers = *divider(width), *divider(height)
    return pixel, *gaps, batch * height * width, columns, width, height, *dividers


def pack_dense(address: int, rows: int, columns: int) -> tuple[int, ...]:
    return address, 2 * columns, 0, 0, rows, columns, *NO_MATRIX[6:]


def _map_of(gpu: Gpu, packed: Sequence[int]) -> bytes | None:
    """None if the rows overlap or are out of order, which the driver's manual does not allow."""
    address, pixel, line_gap, image_gap, rows, columns, width, height, *_ = packed
    if pixel < 2 * columns or min(line_gap, image_gap) < 0:
        return None
    if not (line_gap or image_gap):
        return gpu.tensor_map(address, columns, [rows], [pixel])
    line, sizes = width * pixel + line_gap, (rows // (height * width), height, width)
    return gpu.tensor_map(address, columns, sizes, (height * line + image_gap, line, pixel))


@lru_cache(_REMEMBERED_LAUNCHES)
def pack_maps(gpu: Gpu, a: tuple[int, ...], b: tuple[int, ...], count: int) -> tuple[object, ...]:
    """`has_maps` and the `maps` of `count` pairs of packed matrices, of which some may be absent.

    Encoding a map takes longer than a launch, and torch's allocator gives the same addresses in
    every step, so the maps are remembered.
    """
    size = len(NO_MATRIX)
    maps = [_map_of(gpu, x[at : at + size]) for at in range(0, len(a), size) for x in (a, b)]
    if not (maps and all(maps)):
        return False, *[b""] * 2 * count
    return True, *maps, *[b""] * (2 * count - len(maps))


def aligned_dense(images: Tensor) -> Tensor:
    """The tensor, or a copy, that is channels-last with no gaps."""
    is_dense = images.is_contiguous(memory_format=torch.channels_last)
    if is_dense and images.data_ptr() % VECTOR_BYTES == 0:
        return images
    return images.clone(memory_format=torch.channels_last)


def in_chunks(images: Tensor) -> Tensor:
    """The tensor if the GEMMs can read it in place, such as a slice of channels, or else a copy."""
    image, channel, line, pixel = images.stride()
    is_readable = channel == 1 and (image | line | pixel) % CHUNK == 0
    return (
        images if is_readable and images.data_ptr() % VECTOR_BYTES == 0 else aligned_dense(images)
    )


def rounded_images(images: Tensor, dtype: torch.dtype) -> Tensor:
    """A channels-last copy in that dtype. A tensor that is batched by vmap keeps its format."""
    layout = torch.channels_last if is_plain_tensor(images) else torch.preserve_format
    return images.to(dtype, copy=True, memory_format=layout)


def every(stride: tuple[int, int], images: Tensor) -> Tensor:
    """The pixels that a 1x1 convolution of that stride reads."""
    return images if stride == (1, 1) else images[:, :, :: stride[0], :: stride[1]]


def as_matrix(images: Tensor) -> Tensor:
    """In fp32, for torch's own operations."""
    return images.float().movedim(1, -1).reshape(-1, images.shape[1])


def as_images(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.view(like.shape[0], *like.shape[2:], matrix.shape[1]).movedim(-1, 1)
