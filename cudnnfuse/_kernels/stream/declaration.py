"""What a streaming pass is declared in: typed symbols, loads, sums, and the `Pass` itself."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._ir import Expr, Operator, nodes, symbol, symbols

Axes = Literal["nchw", "nc", "c", ""]
Precision = Literal["data", "float32", "uint8", "int64"]
""""data" is the problem's dtype. In an fp64 problem, "float32" means fp64 too."""


class Operand(NamedTuple):
    """The name and the type of an input or an output."""

    name: str
    axes: Axes
    precision: Precision = "data"
    default: float | None = None  # if it has one, the tensor may be absent at run time
    row: int = 0  # which of several stacked vectors it is
    rows: int = 0  # how many there are, or 0 if it is not stacked

    def __str__(self) -> str:
        return self.name


def image(name: str, precision: Precision = "data", *, is_optional: bool = False) -> Expr:
    """A channels-last tensor, which may be a slice of the channels of a wider one."""
    return symbol(Operand(name, "nchw", precision, 0.0 if is_optional else None))


def per_channel(name: str, precision: Precision = "data", default: float | None = None) -> Expr:
    return symbol(Operand(name, "c", precision, default))


def per_sample_channel(
    name: str, precision: Precision = "data", default: float | None = None
) -> Expr:
    return symbol(Operand(name, "nc", precision, default))


def scalar(name: str) -> Expr:
    """A Python number that is a run-time argument, so that a new value compiles nothing."""
    return symbol(Operand(name, "", "float32"))


def counter(name: str) -> Expr:
    """An output to which a pass adds one, whatever expression it is given."""
    return symbol(Operand(name, "", "int64"))


def operand_of(node: Expr) -> Operand:
    operand: Operand = node.attribute
    return operand


def rows(stack: Expr, count: int) -> tuple[Expr, ...]:
    """The vectors of an operand that has a further axis in front."""
    return tuple(symbol(operand_of(stack)._replace(row=row, rows=count)) for row in range(count))


COUNT, PIXELS = scalar("count"), scalar("pixels")  # N * H * W and H * W, which every pass knows
SHAPE = symbol(Operand("shape", ""))  # (N, C, H, W), for the torch function of a load


@dataclass(frozen=True, eq=False)
class Load(Operator):
    """Reads its images at other pixels than the one being computed. Its arguments are symbols."""

    header: str = "stream.cuh"
    loader: Callable[[Any], str] = str  # from its settings to a C++ struct; see stream.cuh
    member: str = ""  # of that struct, if the struct itself does not hold this operator's lanes


class ScaleFactors(NamedTuple):
    down: int = 1
    across: int = 1


def _summed_windows(images: Tensor, factors: ScaleFactors) -> Tensor:
    batch, channels, height, width = images.shape
    sides = height // factors.down, factors.down, width // factors.across, factors.across
    return images.reshape(batch, channels, *sides).sum((3, 5))


# A sum is computed over a whole window, sample or channel, and only then stored or used further.
sum_pool = Operator("sum_pool", _summed_windows)
spatial_sum = Operator("spatial_sum", lambda x: x.sum((2, 3), keepdim=True))
channel_sum = Operator("channel_sum", lambda x: x.sum((0, 2, 3), keepdim=True))

upsampling = Load(
    "upsample",
    lambda images, factors: F.interpolate(images, scale_factor=factors),
    gradient=lambda grad, images, factors: [sum_pool(grad, attribute=factors)],
    settings=ScaleFactors,
    loader="Upsampled<{0.down}, {0.across}>".format,
)


def upsample(images: Expr, down: int, across: int) -> Expr:
    """Nearest upsampling, which repeats each pixel."""
    factors = ScaleFactors(down, across)
    return images if factors == (1, 1) else upsampling(images, attribute=factors)


def sums_in(*roots: Expr) -> list[Expr]:
    return [node for node in nodes(*roots) if node.op in (spatial_sum, channel_sum)]


def varies_by_pixel(root: Expr) -> bool:
    leaves = (node for node in nodes(root, leaves=sums_in(root)) if not node.args)
    return any(getattr(leaf.attribute, "axes", "") == "nchw" for leaf in leaves)


Outputs = Mapping[Expr, Expr | tuple[Expr, ...]]
"""The expression for each output's symbol. A tuple makes a stack of vectors."""


class Store(NamedTuple):
    operand: Operand
    value: Expr


@dataclass(frozen=True)
class Pass:
    """One loop over the pixels of `shape`. Sizes are run-time arguments of its kernels."""

    outputs: Outputs
    shape: tuple[int, ...]
    # The operands that cover other channels than the pass does, with the channels that they cover.
    # Loads from outside give the default, and stores outside are skipped.
    slices: Mapping[str, range] = field(default_factory=dict)
    last_use: Collection[Expr] = ()  # the images that L2 may evict first
    channels_first: Collection[Expr] = ()  # the images that are dense in that format instead
    source_shape: tuple[int, ...] = (0, 0, 0, 0)  # of the images that a pool reads
    runs_if: Callable[[Mapping[str, Any]], bool] | None = None  # of the arguments

    @cached_property
    def stores(self) -> list[Store]:
        return [
            Store(operand_of(target), value)
            for output, own in self.outputs.items()
            for target, value in (
                zip(rows(output, len(own)), own, strict=True)
                if isinstance(own, tuple)
                else [(output, own)]
            )
        ]

    @cached_property
    def output_names(self) -> list[str]:
        return list(map(repr, self.outputs))

    @cached_property
    def inputs(self) -> list[Expr]:
        return symbols(*(store.value for store in self.stores))

    @cached_property
    def window(self) -> ScaleFactors:
        """The window of its `sum_pool` outputs, which must all have the same."""
        (window,) = {x.attribute for _, x in self.stores if x.op is sum_pool} or {ScaleFactors()}
        return ScaleFactors(*window)

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """The values of `COUNT`, `PIXELS` and `SHAPE`."""
        batch, _, height, width = self.shape
        return {"count": batch * height * width, "pixels": height * width, "shape": self.shape}

    def shape_of(self, node: Expr) -> tuple[int, ...]:
        """That of an input's or an output's tensor, without the axis of any stack."""
        (batch, channels, height, width), operand = self.shape, operand_of(node)
        if operand.name in self.slices:
            channels = len(self.slices[operand.name])
        stored = self.outputs.get(node)
        resized = [stored] if isinstance(stored, Expr) and stored.op is sum_pool else []
        resized += (load for load in self.loads if node in load.args)
        for each in resized[:1]:
            if isinstance(each.attribute, ScaleFactors):
                height, width = height // each.attribute.down, width // each.attribute.across
            else:
                _, _, height, width = self.source_shape
        sizes = dict(zip("nchw", (batch, channels, height, width), strict=True))
        return tuple(sizes[axis] for axis in operand.axes)

    def stack_of(self, output: Expr) -> tuple[int, ...]:
        """The size of the axis in front of a stack, or nothing for another output."""
        stored = self.outputs[output]
        return (len(stored),) if isinstance(stored, tuple) else ()

    @cached_property
    def loads(self) -> list[Expr]:
        return [x for x in nodes(*(own for _, own in self.stores)) if isinstance(x.op, Load)]

    def lanes(self, most: int) -> int:
        """The widest vector that divides the channels, and every slice of them."""
        edges = (edge for own in self.slices.values() for edge in (own.start, own.stop))
        return math.gcd(most, self.shape[1], *edges)

    def is_wanted(self, arguments: Mapping[str, Any]) -> bool:
        """False if the caller passed None for all of its outputs, or `runs_if` says no."""
        writes = any(arguments.get(name, True) is not None for name in self.output_names)
        return writes and (self.runs_if is None or self.runs_if(arguments))
