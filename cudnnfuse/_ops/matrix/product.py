"""The launch of kernels/product.cuh."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import CStruct, addresses
from ..cuda import NO_NORM, NORM
from ..epilogue import IDENTITY, Activation
from .images import ELEMENTS, MATRIX, NO_MATRIX
from .launching import SIDE, THREADS, TILE_ROWS, Kernels, squares_for, stage_bytes

Packed = Sequence[float]

_TENSORS = ("addend", "residual", "sample_scale", "mask", "narrow", "wide", "scaled")
_ENDS = CStruct(
    "Ends", **dict.fromkeys(_TENSORS, "Q"), height="I", width="I", spread="I", slope="f"
)
_SCALING = CStruct("Scaling", norms=NORM.format * 2, bias="Q", scale="Q")
_OPERANDS = CStruct(
    "ProductOperands",
    workspace="Q",
    lefts=MATRIX.format * 3,
    rights=MATRIX.format * 3,
    scaling=_SCALING.format,
    ends=_ENDS.format,
)
_BYTES_OF_STAGES = 192 << 10  # on a multiprocessor


class Ends(NamedTuple):
    """The tensors of kernels/finish.cuh, then the two other vectors of its `Scaling`."""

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
    addend: bool = False
    residual: Literal["narrow", "wide"] | None = None
    spread: int = 1
    sample_scale: bool = False

    @property
    def squares(self) -> int:
        return squares_for(self.shape[1])

    @property
    def resident(self) -> int:
        """Blocks on a multiprocessor."""
        return 2

    def stages(self, shared_bytes: int) -> int:
        most = min(_BYTES_OF_STAGES // self.resident, shared_bytes - self.coefficient_bytes)
        return max(most // stage_bytes(self.squares), 3)

    @property
    def coefficient_bytes(self) -> int:
        return 16 * self.squares * SIDE

    def variant(self, stages: int) -> Variant:
        reads = {
            "kAddend": self.addend,
            "kResidual": self.residual == "narrow",
            "kWideResidual": self.residual == "wide",
            "kSpreadOut": self.spread > 1,
            "kSampleScale": self.sample_scale,
        }
        steps = ELEMENTS[self.dtype], f"Step::k{self.step}", f"activation::{self.activation.name}"
        read = " | ".join(name for name in reads if reads[name]) or 0
        finisher = f"Finisher<{', '.join(steps)}, {read}, {self.products > 1:d}>"
        # A follower's weight is the one right operand that is summed over its rows.
        depth = "Depth::kDown" if self.step == "Gate" else "Depth::kAcross"
        sizes = f"{self.squares}, {stages}, {self.resident}"
        kernel = f"product<{finisher}, {self.products}, {depth}, {sizes}>"
        if not self.products:
            kernel = f"no_product<{finisher}, {self.squares}>"
        checks = "".join(struct.checks for struct in (MATRIX, NORM, _ENDS, _SCALING, _OPERANDS))
        return Variant("product.cuh", kernel, checks)

    def blocks(self, sms: int) -> int:
        batch, columns, height, width = self.shape
        down, across = -(-batch * height * width // TILE_ROWS), -(-columns // (self.squares * SIDE))
        if not self.products:
            return down * across
        rounds = -(-down // max(self.resident * sms // across, 1))
        return -(-down // rounds) * across


class ProductLauncher:
    def __init__(self, kernels: Kernels, product: Product) -> None:
        batch, columns, height, width = product.shape
        stages = product.stages(kernels.gpu.limits.shared_bytes) * bool(product.products)
        shared_bytes = stages * stage_bytes(product.squares) + product.coefficient_bytes
        grid = Grid(product.blocks(kernels.sms), THREADS, shared_bytes)
        size = batch * height * width, columns
        self._launch = kernels.launcher(product.variant(stages), _OPERANDS, grid, size)
        self._settings = height, width, product.spread, product.activation.slope
        self._layout = product.shape, (height * width * columns, 1, width * columns, columns)
        self._gpu = kernels.gpu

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
