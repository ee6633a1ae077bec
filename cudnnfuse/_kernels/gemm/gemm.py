"""The launch of kernels/product.cuh."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid
from ..._runtime.cuda.structs import CStruct, addresses
from ..structs import NO_NORM, NORM, divider
from .launch import (
    MIN_STAGES,
    PANEL_BYTES,
    SIDE,
    THREADS,
    TILE_ROWS,
    Kernels,
    resident_blocks,
    room_of_block,
    stage_bytes,
)
from .matrices import ELEMENTS, MATRIX, NO_MATRIX

Packed = Sequence[float]

_TENSORS = ("addend", "residual", "remainder", "sample_scale", "mask", "narrow", "wide", "scaled")
_ENDS = CStruct(
    "Ends",
    **dict.fromkeys(_TENSORS, "Q"),
    **dict.fromkeys(("by_height", "by_width", "by_spread"), "II"),
    **dict.fromkeys(("height", "width", "spread", "down", "across"), "I"),
    slope="f",
)
_SCALING = CStruct("Scaling", norms=NORM.format * 2, bias="Q", scale="Q")
_OPERANDS = CStruct(
    "ProductOperands",
    workspace="Q",
    lefts=MATRIX.format * 3,
    rights=MATRIX.format * 3,
    scaling=_SCALING.format,
    ends=_ENDS.format,
    flags="Q",
    column_sums="Q",
)
_EXCHANGE_BYTES, _COEFFICIENT_BYTES = 16 << 10, 1 << 10  # for each square of a tile's width
_MAX_STAGES = {1: 4, 2: 6}  # by that width
# Up to these depths the epilogue is most of the work, and two narrow blocks beat a wide one.
_SHALLOW, _SHALLOW_IF_SPREAD = 64, 256


class Ends(NamedTuple):
    """The tensors of kernels/finish.cuh, then the two other vectors of its `Scaling`."""

    addend: Tensor | None = None
    residual: Tensor | None = None
    remainder: Tensor | None = None
    sample_scale: Tensor | None = None
    mask: Tensor | None = None
    narrow: Tensor | None = None
    wide: Tensor | None = None
    scaled: Tensor | None = None
    bias: Tensor | None = None
    scale: Tensor | None = None


class Tiling(NamedTuple):
    squares: int  # a tile's width
    stages: int = 0
    kept_panels: int = 0  # of the right operands; none if they come with each stage

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * stage_bytes(0 if self.kept_panels else self.squares)
        ends = self.squares * (_COEFFICIENT_BYTES + _EXCHANGE_BYTES * bool(self.stages))
        return stages + ends + self.kept_panels * PANEL_BYTES

    def fits(self, shared_bytes: int) -> bool:
        return self.shared_bytes <= room_of_block(shared_bytes, self.squares)


class Product(NamedTuple):
    """What the kernel computes, in a result of the given shape."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    depths: tuple[int, ...]  # of each product in the sum
    step: Literal["Activate", "Gate", "Derivative"] = "Activate"
    activation: Activation = IDENTITY
    addend: bool = False
    residual: Literal["narrow", "wide", "halves"] | None = None
    spread: int = 1
    sample_scale: bool = False
    wide: bool = False  # one of the results is fp32
    second_scale: bool = False
    halves: bool = False  # the results are those of one in fp32
    windows: bool = False  # the left operand's rows are a convolution's
    conditional: bool = False  # only the tiles with a flagged column are computed
    column_sums: bool = False  # it also sums the result and its squares, for each part of the rows

    def tilings(self, squares: int) -> list[Tiling]:
        """The best first."""
        panels = squares * sum(-(-depth // SIDE) for depth in self.depths)
        counts = range(_MAX_STAGES[squares], MIN_STAGES - 1, -1)
        return [Tiling(squares, stages, kept) for kept in (panels, 0) for stages in counts]

    def tiling(self, shared_bytes: int) -> Tiling:
        squares = 1 if self.shape[1] <= SIDE else 2
        if not self.depths:
            return Tiling(squares)
        is_spread = self.spread > 1 and not self.wide  # both would spill a narrow tile's registers
        is_shallow = max(self.depths) <= (_SHALLOW_IF_SPREAD if is_spread else _SHALLOW)
        wanted = self.tilings(1 if is_shallow else squares)
        fitting = (each for each in wanted if each.fits(shared_bytes))
        return next(fitting, Tiling(1, MIN_STAGES))

    def variant(self, tiling: Tiling) -> Variant:
        products = len(self.depths)
        extras = {
            "kAddend": self.addend,
            "kResidual": self.residual in ("narrow", "halves"),
            "kRemainder": self.residual == "halves",
            "kWideResidual": self.residual == "wide",
            "kSpreadOut": self.spread > 1,
            "kSampleScale": self.sample_scale,
            "kWideResult": self.wide,
            "kHalvedResult": self.halves,
            "kSecondScale": self.second_scale,
            "kConditional": self.conditional,
            "kColumnSums": self.column_sums,
        }
        activation, functor = self.activation.in_cpp()
        steps = ELEMENTS[self.dtype], f"Step::k{self.step}", activation
        flags = " | ".join(name for name in extras if extras[name]) or 0
        finisher = f"Finisher<{', '.join(steps)}, {flags}, {products > 1:d}>"
        # A follower's weight is the one right operand that is summed over its rows.
        depth = "Depth::kDown" if self.step == "Gate" else "Depth::kAcross"
        sizes = f"{tiling.squares}, {tiling.stages}, {tiling.kept_panels > 0:d}"
        kernel = f"product<{finisher}, {products}, {depth}, {sizes}, {self.windows:d}>"
        if not products:
            kernel = f"no_product<{finisher}, {tiling.squares}>"
        checks = "".join(struct.checks for struct in (MATRIX, NORM, _ENDS, _SCALING, _OPERANDS))
        return Variant("product.cuh", kernel, checks + functor)

    def blocks(self, squares: int, sms: int) -> int:
        batch, columns, height, width = self.shape
        down, across = -(-batch * height * width // TILE_ROWS), -(-columns // (squares * SIDE))
        if not self.depths:
            return down * across
        rounds = -(-down // max(resident_blocks(squares) * sms // across, 1))
        return -(-down // rounds) * across


class ProductLauncher:
    def __init__(self, kernels: Kernels, product: Product) -> None:
        batch, columns, height, width = product.shape
        tiling = product.tiling(kernels.gpu.limits.shared_bytes)
        blocks = product.blocks(tiling.squares, kernels.sms)
        grid = Grid(blocks, THREADS, tiling.shared_bytes, starts_early=True)
        self.parts = blocks // -(-columns // (tiling.squares * SIDE))
        size = batch * height * width, columns
        self._launch = kernels.launcher(product.variant(tiling), _OPERANDS, grid, size)
        divisors = height, width, product.spread
        spread_out = -(-height // product.spread), -(-width // product.spread)
        dividers = (number for divisor in divisors for number in divider(divisor))
        self._settings = *dividers, *divisors, *spread_out, product.activation.slope
        self._layout = product.shape, (height * width * columns, 1, width * columns, columns)
        self._gpu = kernels.gpu

    def new_result(self, dtype: torch.dtype) -> Tensor:
        return self._gpu.empty(*self._layout, dtype)

    def __call__(
        self,
        lefts: Packed,
        rights: Packed,
        norms: Packed,
        ends: Ends,
        flags: int = 0,
        column_sums: int = 0,
    ) -> None:
        """`flags` and `column_sums` are addresses, for a product that has them."""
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
            flags,
            column_sums,
        )
