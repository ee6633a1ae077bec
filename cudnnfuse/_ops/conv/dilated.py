"""A 3x3 convolution with a large dilation as cuBLAS's GEMMs, since cuDNN's kernels for it are slow.

Forward multiplies each input pixel by all nine taps, and col2im adds up the shifted partial sums.
Backward takes im2col of the output's gradient, and multiplies that by the weight and by the input.
Both passes move nine values for each filter, where im2col of the input would for each channel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ir import Expr
from ..._kernels.layout import MAX_REMEMBERED, empty_channels_last
from ..._kernels.stream import Arguments, Geometry, Load, Pass, StreamProblem, image
from ..._planning import prepare_if_allowed
from ..._planning.encoding import Fields
from ..._runtime import BuildOptions, Plan
from ..common.op import Tensors
from . import matmul, rules
from .bare import Run
from .passes import Backward, ConvolutionOp

TAPS = 9


class _Taps(NamedTuple):
    source: tuple[int, ...]  # the sides of the image that is read
    dilation: tuple[int, ...]

    def geometry(self) -> Geometry:
        return Geometry(self.source, shifts=self.dilation)

    def shifted(self, images: Tensor) -> list[Tensor]:
        """For each tap, the pixels that it reads. They are zero outside the images."""
        (down, across), (height, width) = self.dilation, images.shape[2:]
        padded = F.pad(images, (across, across, down, down))
        corners = product((0, down, 2 * down), (0, across, 2 * across))
        return [padded[..., y : y + height, x : x + width] for y, x in corners]


def _col2im(partials: Tensor, taps: _Taps) -> Tensor:
    return torch.stack([taps.shifted(partials[..., x::TAPS])[x] for x in range(TAPS)]).sum(0)


def _im2col(grad: Tensor, taps: _Taps) -> Tensor:
    return torch.stack(taps.shifted(grad)[::-1], -1).flatten(-2)


_load = partial(Load, header="dilated_loaders.cuh", geometry=_Taps.geometry)
col2im = _load("col2im", _col2im, loader=lambda taps: "Col2im")
im2col = _load("im2col", _im2col, loader=lambda taps: "Im2col")


@dataclass(frozen=True, eq=False, kw_only=True)
class DilatedConv(StreamProblem):
    """Its shape is the output's. Forward's plan holds its GEMMs too, and backward's is im2col."""

    op = pattern = "dilated_conv"

    dilation: tuple[int, ...]

    @property
    def unfolded_shape(self) -> tuple[int, ...]:
        """Each pixel's taps lie side by side, so this is also a matrix with a row for each."""
        return *self.shape[:3], TAPS * self.shape[3]

    def own_fields(self) -> Fields:
        return {"dilation": list(self.dilation)}

    def _gathered(self, load: Load, images: Expr, shape: tuple[int, ...]) -> Expr:
        """A dilation beyond the image's side has the effect of one that equals it."""
        return load(images, attribute=_Taps(shape[2:], (*map(min, self.dilation, self.shape[2:]),)))

    def forward_passes(self) -> list[Pass]:
        total = self._gathered(col2im, image("partial_sums", "float32"), self.unfolded_shape)
        return [Pass({image("output"): total}, self.shape)]

    def backward_passes(self) -> list[Pass]:
        columns = self._gathered(im2col, image("grad"), self.shape)
        return [Pass({image("columns"): columns}, self.unfolded_shape)]

    def backend(self, name: str) -> Any:
        own = super().backend(name)
        return SimpleNamespace(forward=partial(_in_chunks, own.forward), backward=own.backward)


def _in_chunks(
    build: Callable[..., Plan[Any]], problem: DilatedConv, options: BuildOptions
) -> Plan[Any]:
    """Runs the GEMM and col2im on a few samples at a time, which share one buffer."""
    batch, *sample = problem.shape
    step = min(rules.samples_in_chunk(problem.shape), batch)
    counts = {step, batch % step or step}
    plans = {count: build(problem.replace(shape=(count, *sample)), options) for count in counts}

    def run(arguments: Arguments) -> Arguments:
        input, matrix, device = arguments["input"], arguments["matrix"], problem.device
        output = empty_channels_last(problem.shape, problem.dtype, device)
        buffer = empty_channels_last((step, *problem.unfolded_shape[1:]), torch.float32, device)
        for first in range(0, batch, step):
            images, out = input[first : first + step], output[first : first + step]
            partials = buffer[: len(out)]
            matmul.multiply(matmul.rows(images), matrix.t(), matmul.rows(_by_pixel(partials)))
            plans[len(out)].run({"partial_sums": partials, "output": out})
        return {"output": output}

    return Plan(run, from_disk=all(plan.from_disk for plan in plans.values()))


def _by_pixel(unfolded: Tensor) -> Tensor:
    """A view with the output's sides, whose channels are the filters of each tap in turn."""
    batch, filters, height, _ = unfolded.shape
    return unfolded.permute(0, 2, 3, 1).view(batch, height, -1, TAPS * filters).permute(0, 3, 1, 2)


def _matrix(weight: Tensor) -> Tensor:
    """A copy with a row for each of those channels."""
    return weight.permute(2, 3, 0, 1).contiguous().flatten(0, 2)


def _weight_gradient(columns: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    """It is channels-last whatever the weight is, as cuDNN's is for such an input."""
    total = matmul.sum_over_pixels(columns, input).view(3, 3, *weight.shape[:2])
    result = empty_channels_last(weight.shape, weight.dtype, weight.device)
    return result.copy_(total.permute(2, 3, 0, 1))


_problem = lru_cache(MAX_REMEMBERED)(DilatedConv)


class DilatedOp(ConvolutionOp):
    """All GEMMs run on the main stream. A pass that no warm-up has stored is left to cuDNN."""

    def _problem_for(self, input: Tensor) -> DilatedConv:
        window = self.conv_gradients.window
        shape = len(input), window.filters, *input.shape[2:]
        return _problem(shape, input.dtype, input.device, dilation=window.dilation)

    def forward_for(self, input: Tensor, weight: Tensor) -> Run | None:
        pays, settings = rules.col2im_pays(input), self.conv_gradients.settings
        if not (pays and (plan := prepare_if_allowed(self._problem_for(input), settings))):
            return None
        return lambda input, weight: plan.run({"input": input, "matrix": _matrix(weight)})["output"]

    def backward_for(self, grad: Tensor, input: Tensor, weight: Tensor) -> Backward | None:
        problem, own = self._problem_for(input).backward, self.conv_gradients
        # Hooks, and assigning to `.data`, may have changed the saved tensors.
        fits = grad.shape == problem.shape and weight.shape == (grad.shape[1], input.shape[1], 3, 3)
        is_served = fits and matmul.settings_allow_cublas(grad.dtype)
        if not (is_served and (plan := prepare_if_allowed(problem, own.settings))):
            return None

        def run(grad: Tensor, input: Tensor, weight: Tensor) -> Tensors:
            columns = _by_pixel(plan.run(problem.fitted({"grad": grad}))["columns"])
            # The weight's comes first, so that its fp32 sums are freed before the input's is made.
            weight_grad = _weight_gradient(columns, input, weight) if own.needs[1] else None
            return matmul.product(columns, _matrix(weight)) if own.needs[0] else None, weight_grad

        return run
