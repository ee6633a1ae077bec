"""Generates and launches the kernels of depthwise.cuh."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from ..._ir import cpp, symbol
from ..._ir.activations import IDENTITY, Activation, X
from ..._runtime.cuda.compiler import Variant
from ..._runtime.cuda.driver import Grid, Launch
from ..._runtime.cuda.structs import CStruct
from ..gemm.launch import Kernels
from ..merge import MERGE_CHECKS, merge_grid
from ..structs import ELEMENTS, NORM
from .tiling import Config, Work, tiling_for

MAX_SIZE, MAX_STRIDE = 7, 2  # A larger window does not fit a thread's registers.

_MOMENTS_BYTES, _SUM_BYTES = 12, 4
_GRAD = symbol("grad")
_STATISTICS = {None: "kNone", "running": "kRunning", "batch": "kBatch"}

_OPERANDS = {
    "forward": CStruct(
        "ForwardOperands",
        **dict.fromkeys(("workspace", "input", "weight", "output", "table"), "P"),
        **dict.fromkeys(("partials", "moments"), "P"),
        norm=NORM.format,
    ),
    "backward": CStruct(
        "BackwardOperands",
        **dict.fromkeys(("workspace", "input", "weight", "grad", "table", "input_grad"), "P"),
        **dict.fromkeys(("partials", "weight_grad", "norm_grads", "output", "later_table"), "P"),
    ),
}


class Depthwise(NamedTuple):
    """All that a kernel is compiled for. Sizes and the padding are run-time arguments."""

    direction: Literal["forward", "backward"]
    dtype: torch.dtype
    size: tuple[int, int]
    stride: tuple[int, int]
    statistics: str | None  # the source of the norm in the load, if there is one
    activation: Activation
    takes_moments: bool
    has_even_channels: bool
    output_activation: Activation | None = None  # of a later norm, whose gradient backward computes

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    @property
    def sums(self) -> int:
        """The results for each channel that the blocks leave to the merge."""
        if self.direction == "forward":
            return int(self.takes_moments)
        return self.taps + 2 * bool(self.statistics)

    @lru_cache(1024)  # noqa: B019  Every new shape asks, and deriving the code is slow.
    def variant(self) -> Variant:
        config, inputs = config_for(self), {X: "x", _GRAD: "grad"}
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        constants = {
            "kLanes": config.lanes,
            "kColumns": config.columns,
            "kThreads": config.threads,
            "kResident": config.resident,
            **dict(zip(("kHeight", "kWidth"), self.size, strict=True)),
            **dict(zip(("kStrideY", "kStrideX"), self.stride, strict=True)),
            "kTakesMoments": self.takes_moments,
            "kHasLaterNorm": self.output_activation is not None,
            "kKeepsZero": not self.statistics and bool(self.activation.apply(zero) == 0),
        }
        gradient = self.activation.backward(_GRAD, X)
        later_gradient = (self.output_activation or IDENTITY).backward(_GRAD, X)
        body = [
            f"using Element = {ELEMENTS[self.dtype]};",
            f"static constexpr auto kStatistics = Statistics::{_STATISTICS[self.statistics]};",
            *(f"static constexpr int {name} = {value:d};" for name, value in constants.items()),
            *cpp.method("float activate(float x)", inputs, self.activation(X)),
            *cpp.method("float activation_grad(float grad, float x)", inputs, gradient),
            *cpp.method("float later_activation_grad(float grad, float x)", inputs, later_gradient),
        ]
        source = "\n".join([*cpp.block("struct Body", body, ";"), self._checks])
        return Variant("depthwise.cuh", f"depthwise_{self.direction}<Body>", source)

    def merge_variant(self) -> Variant:
        gradients = f"merge_gradients<{ELEMENTS[self.dtype]}>"
        kernel = "merge_moments<ForwardOperands>" if self.direction == "forward" else gradients
        return Variant("depthwise.cuh", kernel, self._checks)

    @property
    def _checks(self) -> str:
        return f"{NORM.checks}{_OPERANDS[self.direction].checks}{MERGE_CHECKS}"


def config_for(kind: Depthwise) -> Config:
    """The widest strip and vector whose window, filters and sums still fit the registers."""
    is_paired = kind.has_even_channels and kind.dtype.itemsize == 2 and kind.taps <= 9
    columns = 7 if kind.stride[1] == 1 and kind.output_activation is None else 4
    if kind.taps > 25:  # A thread may then have 255 registers, and otherwise 168.
        return Config(1, columns if kind.direction == "forward" else 4, 128, 2)
    return Config(2 if is_paired else 1, columns, 192, 2)


class DepthwiseLauncher:
    """Launches the kernel and its merge. Both take the same operands."""

    def __init__(
        self,
        kernels: Kernels,
        kind: Depthwise,
        shape: Sequence[int],
        output_sides: Sequence[int],
        padding: Sequence[int],
    ) -> None:
        (batch, channels, *sides), config = shape, config_for(kind)
        steps, width = output_sides
        if kind.direction == "backward":
            axes = zip(sides, padding, kind.stride, strict=True)
            steps, width = ((pad + side - 1) // by - pad // by + 1 for side, pad, by in axes)
        filling = (kind.size[0] - 1) // kind.stride[0]
        work = Work(batch, channels, kind.dtype.itemsize, steps, width, filling)
        tiling, operands = tiling_for(work, config, kernels.sms), _OPERANDS[kind.direction]
        total_bytes = _MOMENTS_BYTES if kind.direction == "forward" else _SUM_BYTES
        shared_bytes = kind.sums * config.lanes * config.threads * total_bytes
        grid = Grid(tiling.groups * tiling.slices, config.threads, shared_bytes)
        sizes = *shape, *output_sides, *padding, *tiling
        self.launches: list[Launch] = [kernels.launcher(kind.variant(), operands, grid, sizes)]
        outputs = kind.sums * channels
        self.partial_bytes = tiling.groups * outputs * total_bytes
        if outputs:
            grid = merge_grid(outputs, total_bytes)
            sizes = outputs, tiling.groups, channels, kind.taps
            self.launches.append(kernels.launcher(kind.merge_variant(), operands, grid, sizes))

    def __call__(self, *operands: float) -> None:
        for launch in self.launches:
            launch(*operands)
