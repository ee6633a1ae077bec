"""Average and max pools that no norm has taken in. Their loads are in pool_loaders.cuh."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ir import Expr, Operator
from .._kernels.stream import SHAPE, Load, Pass, image, in_three_axes
from .._planning.encoding import Fields
from .._planning.problem import Choice
from .pointwise import Pointwise

MAX_AVERAGED_PIXELS = 16  # pixels in a window, all of which a thread holds in registers


class Pooling(NamedTuple):
    """The arguments of `avg_pool2d`, for one to three axes. A max-pool ignores the last."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape[2:], self.size, self.stride, self.padding, strict=True)
        return *shape[:2], *(self._windows(*axis) for axis in axes)

    def _windows(self, side: int, size: int, stride: int, padding: int) -> int:
        steps = (side + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        starts_outside = self.ceil_mode and steps * stride >= side + padding
        return steps + (not starts_outside)

    def fields(self) -> Fields:
        return {key: list(getattr(self, key)) for key in ("size", "stride", "padding")}

    def in_three_axes(self) -> "Pooling":
        size, stride = in_three_axes(self.size, 1), in_three_axes(self.stride, 1)
        return self._replace(size=size, stride=stride, padding=in_three_axes(self.padding, 0))


def torch_avg_pool(input: Tensor, pooling: Pooling) -> Tensor:
    return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[input.dim() - 3](input, *pooling)


def torch_max_pool(input: Tensor, pooling: Pooling, return_indices: bool = False) -> Any:
    function: Any = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[input.dim() - 3]
    size, stride, padding, ceil_mode, _ = pooling
    return function(input, size, stride, padding, 1, ceil_mode, return_indices)


def _load(name: str, loader: str, function: Any, **others: Any) -> Load:
    def with_axes(pooling: Pooling) -> str:
        own, counts = pooling.in_three_axes(), int(pooling.count_include_pad)
        windows = zip(own.size, own.stride, own.padding, strict=True)
        axes = [f"Axis<{size}, {stride}, {padding}, {counts}>" for size, stride, padding in windows]
        return f"{loader}<{', '.join(axes if len(pooling.size) == 3 else ['Flat', *axes[1:]])}>"

    return Load(name, function, header="pool_loaders.cuh", loader=with_axes, **others)


def _avg_pool_backward(grad: Tensor, shape: Sequence[int], pooling: Pooling) -> Any:
    if len(shape) == 3:  # Torch has no operator for sequences.
        size, stride, padding = (each[1:] for each in pooling.in_three_axes()[:3])
        planar = pooling._replace(size=size, stride=stride, padding=padding)
        return _avg_pool_backward(grad.unsqueeze(2), (*shape[:2], 1, shape[2]), planar).squeeze(2)
    like = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(shape)
    backward = getattr(torch.ops.aten, f"avg_pool{len(shape) - 2}d_backward")
    # On a GPU, torch 2.11's gradient is wrong for channels-last data with padding.
    return backward(grad.contiguous(), like, *pooling, None)


def _window_starts(pooled: Tensor, pooling: Pooling) -> list[Tensor]:
    """For each spatial axis, the coordinate at which each window starts."""
    axes = zip(pooled.shape[2:], pooling.stride, pooling.padding, strict=True)
    starts = [torch.arange(n, device=pooled.device) * stride - pad for n, stride, pad in axes]
    return list(torch.meshgrid(*starts, indexing="ij"))


def _renumbered(
    index: Tensor, old: Sequence[int], new: Sequence[int], shifts: Sequence[Tensor]
) -> Tensor:
    """From a flat index in a box with the old sides to one in a shifted box with the new."""
    return sum(
        (index // math.prod(old[axis + 1 :]) % old[axis] + shift) * math.prod(new[axis + 1 :])
        for axis, shift in enumerate(shifts)
    )  # type: ignore[return-value]


def _argmax(input: Tensor, pooling: Pooling) -> Tensor:
    # Channels-last on a GPU, torch names the image's first pixel for a window that is all -inf.
    index = torch_max_pool(input.contiguous(), pooling, return_indices=True)[1]
    shifts = [-start for start in _window_starts(index, pooling)]
    return _renumbered(index, input.shape[2:], pooling.size, shifts)


def _max_unpool(grad: Tensor, indices: Tensor, shape: Sequence[int], pooling: Pooling) -> Tensor:
    starts = _window_starts(grad, pooling)
    index = _renumbered(indices.long(), pooling.size, shape[2:], starts).flatten(2)
    zeros = grad.new_zeros((*shape[:2], math.prod(shape[2:])))
    # A batch of gradients cannot be flattened, only reshaped.
    return zeros.scatter_add(2, index, grad.reshape(index.shape)).view(shape)


avg_pool_backward = _load("avg_pool_backward", "AvgPoolBackward", _avg_pool_backward)
avg_pool = _load(
    "avg_pool",
    "AvgPool",
    torch_avg_pool,
    gradient=lambda grad, input, pooling: [avg_pool_backward(grad, SHAPE, attribute=pooling)],
)

# A maximum's index counts within its window, and so fits one byte.
argmax = _load("argmax", "MaxPool", _argmax, member=".indices")
max_unpool = _load("max_unpool", "MaxUnpool", _max_unpool)
max_pool = _load(
    "max_pool",
    "MaxPool",
    torch_max_pool,
    gradient=lambda grad, input, pooling: [
        max_unpool(grad, argmax(input, attribute=pooling), SHAPE, attribute=pooling)
    ],
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Pointwise):
    """Its shape is the input's."""

    @classmethod
    def of(cls, kind: Operator, pooling: Pooling, *data: Any) -> "Pool":
        return cls(*data, op=kind.name, expression=kind(image("a"), attribute=pooling))

    @property
    def pooling(self) -> Pooling:
        pooling: Pooling = self.expression.attribute
        return pooling

    @property
    def pattern(self) -> str:
        return self.op.replace("_", "")

    @cached_property
    def output_shape(self) -> tuple[int, ...]:
        return self.pooling.output_shape(self.shape)

    @property
    def max_pixels(self) -> int:
        return max(self.numel, math.prod(self.output_shape)) // self.channels

    def rule(self) -> Choice:
        if self.expression.op is avg_pool:
            return Choice("cuda", "the kernel moves whole vectors, where torch's moves elements")
        return Choice("cuda", "the kernel keeps a byte for each maximum, where torch's keeps eight")

    def own_fields(self) -> Fields:
        pooling, window = self.pooling, self.pooling.fields()
        if self.expression.op is avg_pool:
            flags = {"ceil_mode": pooling.ceil_mode, "count_include_pad": pooling.count_include_pad}
            return {"window": window | flags}
        return {"max_pool": window} | ({"ceil_mode": True} if pooling.ceil_mode else {})

    def remarks(self) -> list[str]:
        return super(Pointwise, self).remarks()

    @cached_property
    def kept(self) -> Mapping[Expr, Expr]:
        indices = argmax(*self.operands, attribute=self.pooling)
        return {image("indices", "uint8"): indices} if self.expression.op is max_pool else {}

    def forward_passes(self) -> list[Pass]:
        outputs = {self.output: self.expression, **self.kept}
        return [Pass(outputs, self.output_shape, source_shape=self.shape)]

    def passes_for(self, outputs: Mapping[Expr, Expr]) -> list[Pass]:
        return [Pass(outputs, self.shape, source_shape=self.output_shape)]
