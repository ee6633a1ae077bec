"""What a streaming pass is declared in: typed symbols, loads, sums, and the `Pass` itself."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir import Expr, Operator, nodes, symbol, symbols
from .groups import PaddedGroups

T = TypeVar("T")

RANKS = (3, 4, 5)  # of batches of sequences, of 2-D images and of volumes, all called images here

Axes = Literal["nchw", "nc", "c", ""]
""""nchw" is an image of any rank."""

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


COUNT, PIXELS = scalar("count"), scalar("pixels")  # the pixels of the batch, and of a sample
SHAPE = symbol(Operand("shape", ""))  # the pass's, for the torch function of a load
POSITION = image("position", "float32")  # each pixel's index in its sample; it has no tensor


def in_three_axes(values: Sequence[T], absent: T) -> tuple[T, ...]:
    """A value for the depth, the height and the width, from those of an image's own axes."""
    return (absent,) * (3 - len(values)) + tuple(values)


class Geometry(NamedTuple):
    """The run-time arguments of a load that changes an image's size. See `Sides` in the C++."""

    source: tuple[int, ...]  # the sides of the image that it reads
    target: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    shifts: tuple[int, ...] = ()
    fill: float = 0.0


@dataclass(frozen=True, eq=False)
class Load(Operator):
    """Reads its images at other pixels than the one being computed. Its arguments are symbols."""

    header: str = "stream.cuh"
    loader: Callable[[Any], str] = str  # from its settings to a C++ struct; see stream.cuh
    member: str = ""  # of that struct, if the struct itself does not hold this operator's lanes
    geometry: Callable[[Any], Geometry] | None = None  # from its settings


def geometry_of(node: Expr) -> Geometry | None:
    is_resized = isinstance(node.op, Load) and node.op.geometry
    return is_resized(node.attribute) if is_resized else None


class _Factors(NamedTuple):
    down: int = 1
    across: int = 1
    deep: int = 1


class ScaleFactors(_Factors):
    def _asdict(self) -> dict[str, int]:
        """An expression's text names the depth's factor only if it is not 1."""
        return dict(zip(self._fields, self[: 2 if self.deep == 1 else 3], strict=False))

    def of_rank(self, rank: int) -> tuple[int, ...]:
        """One for each spatial axis, in order."""
        return (self.deep, self.down, self.across)[5 - rank :]


def _summed_windows(images: Tensor, factors: ScaleFactors) -> Tensor:
    axes = zip(images.shape[2:], factors.of_rank(images.dim()), strict=True)
    sides = [size for side, factor in axes for size in (side // factor, factor)]
    return images.reshape(*images.shape[:2], *sides).sum(tuple(range(3, 2 + len(sides), 2)))


def _spatial(images: Tensor) -> tuple[int, ...]:
    return tuple(range(2, images.dim()))


# A sum is computed over a whole window, sample or channel, and only then stored or used further.
sum_pool = Operator("sum_pool", _summed_windows)
spatial_sum = Operator("spatial_sum", lambda x: x.sum(_spatial(x), keepdim=True))
channel_sum = Operator("channel_sum", lambda x: x.sum((0, *_spatial(x)), keepdim=True))

Ties = Literal["first", "last_nan", "all"]
"""Which of several equal maxima count: the first, as in `torch.max`; the first number or the last
NaN, as in a max-pool; or all of them, as in `torch.amax`."""


class MaximumSettings(NamedTuple):
    ties: Ties


def _at_maximum(values: Tensor, images: Tensor, settings: MaximumSettings) -> Tensor:
    values, flat = values.expand_as(images).flatten(2), images.flatten(2)
    if settings.ties == "all":
        found = torch.where(flat == flat.amax(2, keepdim=True), values, 0).sum(2)
    elif settings.ties == "first":
        found = values.gather(2, flat.argmax(2, keepdim=True))
    else:
        found = values.gather(2, F.adaptive_max_pool1d(flat.contiguous(), 1, True)[1])
    return found.reshape(*images.shape[:2], *[1] * (images.dim() - 2))


# A pass that takes a maximum takes no sum. Its outputs must come in this order: the maximum; then,
# unless all ties count, `POSITION` at the maximum; then any other values at the maximum.
spatial_max = Operator("spatial_max", lambda x, settings: x.amax(_spatial(x), keepdim=True))
at_maximum = Operator("at_maximum", _at_maximum)  # the first argument, where the second is greatest

upsampling = Load(
    "upsample",
    lambda images, factors: F.interpolate(images, scale_factor=factors.of_rank(images.dim())),
    gradient=lambda grad, images, factors: [sum_pool(grad, attribute=factors)],
    settings=ScaleFactors,
    loader="Upsampled<{0.down}, {0.across}, {0.deep}>".format,
)


def upsample(images: Expr, *factors: int) -> Expr:
    """Nearest upsampling, which repeats each pixel. It takes a factor for each spatial axis."""
    deep, down, across = in_three_axes(factors, 1)
    own = ScaleFactors(down, across, deep)
    return images if own == ScaleFactors() else upsampling(images, attribute=own)


def sums_in(*roots: Expr) -> list[Expr]:
    """The reductions over whole samples or channels, maxima among them."""
    reductions = spatial_sum, channel_sum, spatial_max, at_maximum
    return [node for node in nodes(*roots) if node.op in reductions]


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
    source_shape: tuple[int, ...] = ()  # of the images that a pool reads
    runs_if: Callable[[Mapping[str, Any]], bool] | None = None  # of the arguments
    # The operands whose channels lie in padded groups. A store also writes the padding's zeros.
    padded: Mapping[str, PaddedGroups] = field(default_factory=dict)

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
    def geometry(self) -> Geometry:
        """That of its pool, interpolation or padding, of which it may have one."""
        own = set(filter(None, map(geometry_of, self.loads)))
        (geometry,) = own or {Geometry(self.source_shape[2:])}
        return geometry

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """The values of `COUNT`, `PIXELS` and `SHAPE`."""
        pixels = math.prod(self.shape[2:])
        return {"count": self.shape[0] * pixels, "pixels": pixels, "shape": self.shape}

    def shape_of(self, node: Expr) -> tuple[int, ...]:
        """That of an input's or an output's tensor, without the axis of any stack."""
        (batch, channels, *sides), operand = self.shape, operand_of(node)
        if operand.name in self.slices:
            channels = len(self.slices[operand.name])
        if operand.name in self.padded:
            channels = self.padded[operand.name].padded_channels(channels)
        if operand.axes != "nchw":
            return tuple({"n": batch, "c": channels}[axis] for axis in operand.axes)
        stored = self.outputs.get(node)
        resized = [stored] if isinstance(stored, Expr) and stored.op is sum_pool else []
        resized += (load for load in self.loads if node in load.args)
        for each in resized[:1]:
            if isinstance(each.attribute, ScaleFactors):
                factors = each.attribute.of_rank(len(self.shape))
                sides = [side // factor for side, factor in zip(sides, factors, strict=True)]
            else:
                sides = list(self.geometry.source)
        return batch, channels, *sides

    def stack_of(self, output: Expr) -> tuple[int, ...]:
        """The size of the axis in front of a stack, or nothing for another output."""
        stored = self.outputs[output]
        return (len(stored),) if isinstance(stored, tuple) else ()

    @cached_property
    def loads(self) -> list[Expr]:
        return [x for x in nodes(*(own for _, own in self.stores)) if isinstance(x.op, Load)]

    def lanes(self, most: int) -> int:
        """The widest vector that divides the channels, and every slice or group of them."""
        edges = (edge for own in self.slices.values() for edge in (own.start, own.stop))
        return math.gcd(most, self.shape[1], *edges, *chain(*self.padded.values()))

    def is_wanted(self, arguments: Mapping[str, Any]) -> bool:
        """False if the caller passed None for all of its outputs, or `runs_if` says no."""
        writes = any(arguments.get(name, True) is not None for name in self.output_names)
        return writes and (self.runs_if is None or self.runs_if(arguments))
