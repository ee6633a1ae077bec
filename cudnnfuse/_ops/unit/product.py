"""The launch of kernels/product.cuh."""

from collections.abc import Sequence
from struct import pack
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._runtime.cuda import driver
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.structs import CStruct, addresses
from .. import matrix
from ..cuda import NO_NORM, NORM
from ..epilogue import IDENTITY, Activation
from ..matrix import MATRIX, NO_MATRIX

Packed = Sequence[float]

_TENSORS = ("addend", "residual", "sample_scale", "mask", "narrow", "wide", "scaled")
_ENDS = CStruct(
    "Ends", **dict.fromkeys(_TENSORS, "Q"), height="I", width="I", spread="I", slope="f"
)
_OPERANDS = CStruct(
    "ProductOperands",
    workspace="Q",
    lefts=MATRIX.format * 3,
    rights=MATRIX.format * 3,
    norms=NORM.format * 2,
    bias="Q",
    scale="Q",
    ends=_ENDS.format,
)
_STAGES_BYTES = 3 * matrix.stage_bytes(2)


class Ends(NamedTuple):
    """The tensors of kernels/finish.cuh, then the kernel's two other vectors."""

    addend: Tensor | None = None
    residual: Tensor | None = None
    sample_scale: Tensor | None = None
    mask: Tensor | None = None
    narrow: Tensor | None = None
    wide: Tensor | None = None
    scaled: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None


class Product(NamedTuple):
    """What the kernel computes, in a result of the given shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    products: int
    step: Literal["Activate", "Gate", "Derivative"] = "Activate"
    activation: Activation = IDENTITY
    wide_residual: bool = False
    spread: int = 1

    def variant(self) -> Variant:
        # A follower's weight is the one right operand that is summed over its rows.
        depth = "Down" if self.step == "Gate" else "Across"
        arguments = (
            f"{matrix.ELEMENTS[self.dtype]}, {self.products}, Depth::k{depth}, "
            f"{matrix.squares_for(self.shape[1])}, Step::k{self.step}, "
            f"activation::{self.activation.name}, {self.wide_residual:d}"
        )
        checks = "".join(struct.checks for struct in (MATRIX, NORM, _ENDS, _OPERANDS))
        return Variant("product.cuh", f"product<{arguments}>", checks)


class ProductLauncher:
    def __init__(self, gpu: driver.Gpu, product: Product, purpose: str) -> None:
        batch, columns, height, width = product.shape
        rows, tile_columns = batch * height * width, matrix.squares_for(columns) * matrix.SIDE
        shared_bytes = bool(product.products) * _STAGES_BYTES + 16 * tile_columns
        matrix.check_shared_memory(gpu, shared_bytes)
        kernel = gpu.kernel(product.variant(), purpose)
        tiles = -(-rows // matrix.TILE_ROWS) * -(-columns // tile_columns)
        grid = driver.Grid(tiles, matrix.THREADS, shared_bytes)
        self._launch = gpu.launcher(kernel, grid, [pack("II", rows, columns)], _OPERANDS.packer)
        self._settings = height, width, product.spread, product.activation.slope
        self._layout = product.shape, (height * width * columns, 1, width * columns, columns)
        self._gpu, self.from_disk = gpu, kernel.from_disk

    def new_result(self, dtype: torch.dtype) -> Tensor:
        return self._gpu.empty(*self._layout, dtype)

    def __call__(self, lefts: Packed, rights: Packed, norms: Packed, ends: Ends) -> None:
        *tensors, bias, scale = addresses(*ends)
        self._launch(
            *lefts,
            *(NO_MATRIX * 3)[len(lefts) :],
            *rights,
            *(NO_MATRIX * 3)[len(rights) :],
            *norms,
            *(NO_NORM * 2)[len(norms) :],
            bias,
            scale,
            *tensors,
            *self._settings,
        )
