"""Linear interpolation and padding, as loads for `Pointwise`. See resize_loaders.cuh.

Their settings hold the sides of the image that they read, so an expression's text is all that a
manifest needs. Those numbers reach the kernels as run-time arguments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir import Expr
from .._kernels.stream import MAX_PIXELS, Geometry, Load, geometry_of, upsample

MAX_SIDE = 2**23  # A kernel holds a coordinate, and a half more, in a float.
SCALE_FACTORS = (1, 2, 4, 8)  # of a nearest upsampling
LINEAR_MODES = ("linear", "bilinear", "trilinear")

PadMode = Literal["constant", "reflect", "replicate"]


def _with_backward(
    name: str, settings: Any, forward: dict[str, Any], backward: dict[str, Any]
) -> Load:
    gather = Load(f"{name}_backward", header="resize_loaders.cuh", **backward)

    def gradient(grad: Expr, images: Expr, own: Any) -> list[Expr]:
        return [gather(grad, attribute=own)]

    return Load(name, gradient=gradient, settings=settings, header=gather.header, **forward)


def _reversed(geometry: Geometry) -> Geometry:
    return geometry._replace(source=geometry.target, target=geometry.source)


class Interpolation(NamedTuple):
    source: tuple[int, ...]
    size: tuple[int, ...]
    align_corners: bool = False
    scale_factor: tuple[float, ...] | None = None  # if it is not `size / source`

    def geometry(self) -> Geometry:
        axes = zip(self.source, self.size, strict=True)
        if self.align_corners:
            scales = [(old - 1) / (new - 1) if new > 1 else 0.0 for old, new in axes]
        elif self.scale_factor:
            scales = [1 / factor for factor in self.scale_factor]
        else:
            scales = [old / new for old, new in axes]
        return Geometry(self.source, self.size, tuple(scales))

    def loader(self, name: str) -> str:
        return f"{name}<{len(self.size)}, {self.align_corners:d}>"

    def operator(self, suffix: str = "") -> Any:
        axes = len(self.size)
        return getattr(torch.ops.aten, f"upsample_{LINEAR_MODES[axes - 1]}{axes}d{suffix}").default


def _interpolated(images: Tensor, own: Interpolation) -> Any:
    return own.operator()(images, own.size, own.align_corners, *own.scale_factor or ())


def _interpolation_backward(grad: Tensor, own: Interpolation) -> Any:
    shape, factors = (*grad.shape[:2], *own.source), own.scale_factor or ()
    return own.operator("_backward")(grad, own.size, shape, own.align_corners, *factors)


interpolation = _with_backward(
    "interpolate",
    Interpolation,
    {
        "torch": _interpolated,
        "loader": lambda own: own.loader("Interpolate"),
        "geometry": Interpolation.geometry,
    },
    {
        "torch": _interpolation_backward,
        "loader": lambda own: own.loader("InterpolateBackward"),
        "geometry": lambda own: _reversed(own.geometry()),
    },
)


class Padding(NamedTuple):
    source: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    value: float = 0.0

    @classmethod
    def of(cls, sides: Sequence[int], pad: Sequence[int], value: float) -> "Padding":
        """`pad` is as in `F.pad`."""
        margins = (*pad, *[0] * (2 * len(sides) - len(pad)))[::-1]
        return cls(tuple(sides), margins[1::2], margins[::2], value)

    @property
    def pad(self) -> list[int]:
        """The margins as `F.pad` takes them."""
        return [each for pair in zip(self.after, self.before, strict=True) for each in pair][::-1]

    def geometry(self) -> Geometry:
        sides = tuple(map(sum, zip(self.source, self.before, self.after, strict=True)))
        return Geometry(self.source, sides, shifts=self.before, fill=self.value)

    def undone(self) -> "Padding":
        return Padding.of(self.geometry().target, [-each for each in self.pad], 0.0)


def _padded(mode: PadMode, images: Tensor, own: Padding) -> Tensor:
    return F.pad(images, own.pad, mode, own.value if mode == "constant" else None)


def _padding_backward(operator: str, grad: Tensor, own: Padding) -> Any:
    like = grad.new_empty((*grad.shape[:2], *own.source))
    backward = getattr(torch.ops.aten, f"{operator}_pad{len(own.source)}d_backward")
    return backward(grad.contiguous(), like, own.pad)


def _loader(template: str) -> Callable[[Padding], str]:
    return lambda own: template.format(axes=len(own.source))


def _padding_with_copies(mode: PadMode, operator: str) -> Load:
    return _with_backward(
        f"{mode}_pad",
        Padding,
        {
            "torch": partial(_padded, mode),
            "loader": _loader(f"Pad<{{axes}}, {mode.title()}, false>"),
            "geometry": Padding.geometry,
        },
        {
            "torch": partial(_padding_backward, operator),
            "loader": _loader(f"PadBackward<{{axes}}, {mode.title()}>"),
            "geometry": lambda own: _reversed(own.geometry()),
        },
    )


_constant_padding: Load = Load(
    "pad",
    partial(_padded, "constant"),
    gradient=lambda grad, images, own: [_constant_padding(grad, attribute=own.undone())],
    settings=Padding,
    header="resize_loaders.cuh",
    loader=_loader("Pad<{axes}, Replicate, true>"),
    geometry=Padding.geometry,
)
PADDINGS: dict[str, Load] = {
    "constant": _constant_padding,
    "reflect": _padding_with_copies("reflect", "reflection"),
    "replicate": _padding_with_copies("replicate", "replication"),
}
LOADS = (interpolation, *PADDINGS.values())


def obstacle(load: Expr, shape: Sequence[int]) -> str | None:
    """Why no plan runs one of `LOADS` for a result of that shape. A manifest may hold anything."""
    own, sides = load.attribute, tuple(shape[2:])

    def are_numbers(values: Any, least: float, kinds: tuple[type, ...] = (int,)) -> bool:
        is_for_each_axis = type(values) is tuple and len(values) == len(sides)
        return is_for_each_axis and all(type(x) in kinds and least <= x <= MAX_SIDE for x in values)

    if not (are_numbers(own.source, 1) and are_numbers(sides, 1)):
        return "source needs a side from 1 to 2**23 for each spatial axis, and so does the result"
    if shape[0] * math.prod(own.source) > MAX_PIXELS:
        return "source must have fewer than 2**31 pixels"
    if load.op is interpolation:
        if not are_numbers(own.size, 1) or type(own.align_corners) is not bool:
            return "size needs a side for each spatial axis, and align_corners a truth value"
        if (factors := own.scale_factor) is not None:
            if not are_numbers(factors, 1 / MAX_SIDE, (int, float)):
                return "scale_factor needs a positive number for each spatial axis"
            # Torch's CPU and GPU kernels disagree on whether to copy an axis that keeps its size.
            axes = zip(own.source, own.size, factors, strict=True)
            if any(new != int(old * by) or (new == old and by != 1) for old, new, by in axes):
                return "scale_factor must give the size, and be 1 where that does not change"
    else:
        is_constant = load.op is _constant_padding
        if not all(are_numbers(x, -MAX_SIDE * is_constant) for x in (own.before, own.after)):
            return "before and after need a margin for each spatial axis, and only pad can crop"
        if type(own.value) not in (int, float) or not abs(own.value) <= torch.finfo().max:
            return "value must be a finite number"
        axes = zip(own.source, own.before, own.after, strict=True)
        if load.op is PADDINGS["reflect"] and any(max(ends) >= side for side, *ends in axes):
            return "a reflected margin must be smaller than the side"
        axes = zip(own.source, own.before, own.after, strict=True)
        if any(side + min(before, 0) + min(after, 0) <= 0 for side, before, after in axes):
            return "the margins crop the whole image"
    geometry = geometry_of(load)
    return None if geometry and geometry.target == sides else "it does not give the result's sides"


class Upsampling(NamedTuple):
    """A call of `F.interpolate`, before the sides of its input are known.

    By default it leaves an image as it is. A nearest one has whole factors, or a size that
    `with_whole_factors` turns into those. A linear one with neither stands for `expand`: it repeats
    one pixel to the sides of whatever it meets.
    """

    scale_factor: tuple[Any, ...] | None = None
    size: tuple[Any, ...] | None = None
    is_linear: bool = False
    align_corners: bool = False
    recomputes_scale: bool = False

    def sides(self, source: Sequence[int]) -> tuple[int, ...] | None:
        """Those of its result, or None for an `expand`."""
        if self.scale_factor:
            return tuple(int(side * by) for side, by in zip(source, self.scale_factor, strict=True))
        return tuple(self.size) if self.size else None if self.is_linear else tuple(source)

    def is_broadcast(self, source: Sequence[int]) -> bool:
        return self.is_linear and math.prod(source) == 1

    def load(self, images: Expr, source: Sequence[int]) -> Expr:
        """A single pixel needs no load: it is a vector, which the expression broadcasts."""
        if not self.is_linear:
            return upsample(images, *self.scale_factor or ())
        if (size := self.sides(source)) is None or self.is_broadcast(source):
            return images
        factors = None if self.align_corners or self.recomputes_scale else self.scale_factor
        own = Interpolation(tuple(source), size, self.align_corners, factors)
        return interpolation(images, attribute=own)

    def in_torch(self, images: Tensor, sides: Sequence[int] = ()) -> Tensor:
        """`sides` are those for an `expand`."""
        if not self.is_linear:
            return F.interpolate(images, None, self.scale_factor) if self.scale_factor else images
        if self.size is self.scale_factor is None:
            return images.expand(-1, -1, *sides)
        mode, recomputes = LINEAR_MODES[images.dim() - 3], self.recomputes_scale or None
        return F.interpolate(
            images, self.size, self.scale_factor, mode, self.align_corners, recomputes
        )


UNCHANGED, EXPANDED = Upsampling(), Upsampling(is_linear=True)


def with_whole_factors(
    images: Sequence[Tensor], upsamplings: Sequence[Upsampling]
) -> tuple[list[Tensor], tuple[Upsampling, ...]]:
    """Gives each nearest upsampling to a size its factors. Torch runs any that has none."""
    images, upsamplings = list(images), list(upsamplings)
    for at, (image, own) in enumerate(zip(images, upsamplings, strict=True)):
        if own.size is None or own.is_linear:
            continue
        pairs = zip(image.shape[2:], own.size, strict=True)
        factors = tuple(new // old if old and new % old == 0 else 0 for old, new in pairs)
        if math.prod(factors) > 1 and all(each in SCALE_FACTORS for each in factors):
            upsamplings[at] = Upsampling(factors)
        else:  # Autocast widens the result, which holds only the image's own values.
            images[at], upsamplings[at] = F.interpolate(image, own.size).to(image.dtype), UNCHANGED
    return images, tuple(upsamplings)
