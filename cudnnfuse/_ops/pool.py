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
from .._kernels.stream import SHAPE, Load, Pass, image
from .._planning.encoding import Fields
from .._planning.problem import Choice
from .common import masks as max_pooling
from .common.epilogue import Window
from .pointwise import Pointwise

MAX_AVERAGED_PIXELS = 16  # pixels in a window, all of which a thread holds in registers


class Pooling(NamedTuple):
    """The arguments of `avg_pool2d`, in its order. A max-pool ignores the last."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    ceil_mode: bool = False
    count_include_pad: bool = True

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape[2:], self.size, self.stride, self.padding, strict=True)
        return *shape[:2], *(self._windows(*axis) for axis in axes)

    def _windows(self, side: int, size: int, stride: int, padding: int) -> int:
        steps = (side + 2 * padding - size + self.ceil_mode * (stride - 1)) // stride
        starts_outside = self.ceil_mode and steps * stride >= side + padding
        return steps + (not starts_outside)

    @property
    def window(self) -> Window:
        return Window(self.size, self.stride, self.padding)


def _load(name: str, loader: str, function: Any, **others: Any) -> Load:
    def with_axes(own: Pooling) -> str:
        axes = zip(own.size, own.stride, own.padding, strict=True)
        counts = int(own.count_include_pad)
        return f"{loader}<{', '.join(f'Axis<{a}, {b}, {c}, {counts}>' for a, b, c in axes)}>"

    return Load(name, function, header="pool_loaders.cuh", loader=with_axes, **others)


def _avg_pool_backward(grad: Tensor, shape: Sequence[int], pooling: Pooling) -> Any:
    like = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(shape)
    # On a GPU, torch 2.11's gradient is wrong for channels-last data with padding.
    return torch.ops.aten.avg_pool2d_backward(grad.contiguous(), like, *pooling, None)


def _max_pool(input: Tensor, pooling: Pooling) -> tuple[Tensor, Tensor, Tensor]:
    return max_pooling.max_pool(input, input, pooling.window, pooling.ceil_mode)


def _max_unpool(grad: Tensor, indices: Tensor, shape: Sequence[int], pooling: Pooling) -> Tensor:
    return max_pooling.unpool(grad, indices, torch.empty(shape, device="meta"), pooling.window)


avg_pool_backward = _load("avg_pool_backward", "AvgPoolBackward", _avg_pool_backward)
avg_pool = _load(
    "avg_pool",
    "AvgPool",
    lambda input, pooling: F.avg_pool2d(input, *pooling),
    gradient=lambda grad, input, pooling: [avg_pool_backward(grad, SHAPE, attribute=pooling)],
)

# A maximum's index counts within its window, and so fits one byte.
argmax = _load("argmax", "MaxPool", lambda *args: _max_pool(*args)[2], member=".indices")
max_unpool = _load("max_unpool", "MaxUnpool", _max_unpool)
max_pool = _load(
    "max_pool",
    "MaxPool",
    lambda *args: _max_pool(*args)[0],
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
        pooling, window = self.pooling, self.pooling.window.fields()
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
