"""A depthwise convolution of `activation(norm(input))`, whose operand is never stored.

Forward may also take the moments of its output, for the norm after it. Backward makes one pass for
the gradients of the input and the filters, and for the norm's sums. A norm in training then needs
a second pass, in place, for the part of the gradient that flows through its statistics.

A norm after the convolution may take only its sums in backward. It then hands `LaterNorm` over as
the gradients of three proxies, and the convolution computes that norm's gradient as it loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir import Expr, evaluate
from .._ir.activations import IDENTITY, Activation
from .._kernels.depthwise.launch import MAX_SIZE, MAX_STRIDE, Depthwise, DepthwiseLauncher
from .._kernels.gemm.launch import Kernels
from .._kernels.gemm.matrices import aligned_dense, rounded_images
from .._kernels.layout import MAX_REMEMBERED, check_operand, strides_of
from .._kernels.stream import COUNT, MAX_PIXELS, Pass, StreamProblem, image
from .._kernels.stream import cuda as streaming
from .._kernels.structs import NO_NORM
from .._planning import Settings, prepare
from .._planning.encoding import Fields
from .._planning.problem import Choice
from .._runtime import BuildOptions, Plan
from .._runtime.cuda.structs import addresses
from .._runtime.plan import Run
from .common import formulas, running
from .common.affine import (
    BIAS_GRAD,
    SAVED,
    WEIGHT_GRAD,
    batch_moments,
    differentiable_table,
    parameter_gradients,
    table_values,
    weight_and_bias,
)
from .common.cuda import pack_norm
from .common.epilogue import Epilogue, Window
from .common.op import Op, Tensors, proxy_of
from .common.operands import Norm, Source
from .conv.passes import ConvGradients
from .conv.problem import KernelOnlyProblem, WindowProblem
from .norm.passes import NormOp
from .norm.problem import NormBackward, Saved

_INPUT, _GRAD, _INPUT_GRAD = image("input"), image("grad"), image("input_grad")
_LATER_ROWS = *SAVED, WEIGHT_GRAD, BIAS_GRAD


def is_depthwise(channels: int, window: Window) -> bool:
    """True for the depthwise convolutions that the kernels serve."""
    axes = zip(window.size, window.stride, window.padding, strict=True)
    return (
        1 < channels == window.groups == window.filters
        and window.dilation == (1, 1)
        and all(by <= min(size, MAX_STRIDE) and pad < size <= MAX_SIZE for size, by, pad in axes)
    )


def has_kernel_sizes(shape: Sequence[int]) -> bool:
    """True if the kernels can run on an input of this shape."""
    batch, channels, height, width = shape
    # The kernels count the batch's pixels and a row's bytes in 32 bits.
    pixels, row_bytes = batch * (height + MAX_SIZE) * width, 4 * channels * (width + 4 * MAX_SIZE)
    return pixels > 0 and max(pixels, row_bytes) <= MAX_PIXELS


class Results(NamedTuple):
    output: Tensor
    table: Any  # the norm's, if there is one; see affine.py
    moments: Any  # (1, 3, C), as `Norm` takes them


class Gradients(NamedTuple):
    input: Tensor
    weight: Tensor
    norm_weight: Any = None
    norm_bias: Any = None


class LaterNorm(NamedTuple):
    """What the input gradient of the norm after the convolution is computed from."""

    grad: Tensor  # of its activation
    input: Tensor
    table: Tensor  # (6, C): the rows in affine.py, then the gradients of its weight and bias

    def input_gradient(self, activation: Activation) -> Tensor:
        grad, input, table = self
        rows = (formulas.per_channel(row, input) for row in table)
        values: dict[Expr, Any] = dict(zip(_LATER_ROWS, rows, strict=True))
        values |= {_GRAD: formulas.widened(grad), _INPUT: formulas.widened(input)}
        values[COUNT] = input.numel() // input.shape[1]
        inner = activation.backward(_GRAD, SAVED(_INPUT))
        return evaluate(SAVED.input_gradient(inner, _INPUT, "batch"), values).to(input.dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthwiseProblem(WindowProblem[Run], KernelOnlyProblem[Run]):
    op = "depthwise"
    cudnn_refusal = "it has no graph for a depthwise convolution with its neighbours"

    source: Source | None = None  # of the norm before it, if there is one
    activation: Activation = IDENTITY
    takes_moments: bool = False
    output_activation: Activation | None = None  # if backward takes a `LaterNorm`, its activation

    @property
    def pattern(self) -> str:
        before = ["bn"] * bool(self.source) + Epilogue(activation=self.activation).words()
        after = ["stats"] * self.takes_moments
        if self.output_activation:
            after = ["bn", *Epilogue(activation=self.output_activation).words()]
        return "+".join([*before, "depthwise", *after])

    @property
    def reserve_bytes(self) -> int:
        return len(SAVED) * self.channels * self.compute_dtype.itemsize * bool(self.source)

    def rule(self) -> Choice:
        return Choice("cuda", "only the kernels fuse this pattern")

    def own_fields(self) -> Fields:
        fields = super().own_fields() | Epilogue(activation=self.activation).fields()
        fields |= {"statistics": self.source} if self.source else {}
        if self.output_activation:
            later = Epilogue(activation=self.output_activation).fields()
            fields |= {f"output_{key}": value for key, value in later.items()}
        return fields | ({"output_statistics": True} if self.takes_moments else {})

    def remarks(self) -> list[str]:
        return ["frozen"] * (self.source == "running") + super().remarks()

    def _launcher(self, kernels: Kernels) -> DepthwiseLauncher:
        window, load = self.window, (self.source, self.activation)
        data = self.direction, self.dtype, window.size, window.stride
        kind = Depthwise(*data, *load, self.takes_moments, self.channels % 2 == 0)
        kind = kind._replace(output_activation=self.output_activation)
        return DepthwiseLauncher(kernels, kind, self.shape, self.output_shape[2:], window.padding)

    def _values(self, input: Tensor, table: Tensor | None) -> dict[Expr, Any]:
        """What the reference evaluates its expressions on."""
        values = {_INPUT: formulas.widened(input), COUNT: self.per_channel}
        return values if table is None else values | table_values(table, input)

    @property
    def _normalized(self) -> Expr:
        return SAVED(_INPUT) if self.source else _INPUT


class DepthwiseForward(DepthwiseProblem[Callable[[Tensor, Tensor, Norm | None], Results]]):
    """From the input, the filters and any norm. A norm in training comes with its moments."""

    @cached_property
    def backward(self) -> "DepthwiseBackward":
        return DepthwiseBackward(**self.values()).replace(takes_moments=False)

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        launch, empty, channels = self._launcher(kernels), kernels.gpu.empty, self.channels
        shape, strides = self.output_shape, strides_of(self, self.output_shape)

        def run(input: Tensor, weight: Tensor, norm: Norm | None) -> Results:
            output, table, partials, moments = empty(shape, strides, self.dtype), None, None, None
            if norm is not None:
                table = empty((len(SAVED), channels), (channels, 1), torch.float32)
            if self.takes_moments:
                partials = kernels.floats(launch.partial_bytes // 4)
                moments = empty((1, 3, channels), (3 * channels, channels, 1), torch.float32)
            tensors = addresses(input, weight, output, table, partials, moments)
            launch(*tensors, *(NO_NORM if norm is None else pack_norm(norm)))
            return Results(output, table, moments)

        return kernels.plan(run, launch.partial_bytes)

    def reference(self, input: Tensor, weight: Tensor, norm: Norm | None) -> Results:
        table = None if norm is None else _finalized(norm, self.per_channel)
        activated = evaluate(self.activation(self._normalized), self._values(input, table))
        with torch.autocast(input.device.type, enabled=False):
            output = self.window.convolve(activated, formulas.widened(weight))
        output = rounded_images(output, self.dtype)
        return Results(
            output, table, formulas.moments(output)[None] if self.takes_moments else None
        )


def _finalized(norm: Norm, count: int) -> Tensor:
    """The norm's table. It also moves the running statistics."""
    _, mean, var = (None, norm.mean, norm.var) if norm.moments is None else norm.moments[0]
    assert mean is not None and var is not None
    table = torch.stack([mean, (var + norm.eps).rsqrt(), *weight_and_bias(norm, mean)])
    if norm.source == "batch":
        running.update(norm, mean, var, count)
    return table


class _ThroughStatistics(StreamProblem):
    """Backward's second pass. It is part of the convolution's plan, and has none of its own."""

    op, pattern = "depthwise", "bn"

    def forward_passes(self) -> list[Pass]:
        return []

    def backward_passes(self) -> list[Pass]:
        outputs = {_INPUT_GRAD: SAVED.input_gradient(_GRAD, _INPUT, "batch")}
        return [Pass(outputs, self.shape, last_use=[_INPUT])]


class DepthwiseBackward(DepthwiseProblem[Callable[[Any, Tensor, Tensor, Any], Gradients]]):
    """From the output's gradient or a `LaterNorm`, the input, the filters and the norm's table."""

    direction = "backward"

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        launch, empty, channels = self._launcher(kernels), kernels.gpu.empty, self.channels
        strides, completion = strides_of(self, self.shape), None
        if self.source == "batch":
            problem = _ThroughStatistics(self.shape, self.dtype, self.device, direction="backward")
            completion = kernels.included(streaming.build(problem, BuildOptions()))

        def run(grad: Any, input: Tensor, weight: Tensor, table: Tensor | None) -> Gradients:
            grad, *later = grad if self.output_activation else (grad, None, None)
            input_grad = empty(self.shape, strides, self.dtype)
            weight_grad = empty(self.weight_shape, weight.stride(), self.dtype)
            partials, sums = kernels.floats(launch.partial_bytes // 4), None
            if table is not None:
                sums = empty((2, channels), (channels, 1), torch.float32)
            results = input_grad, partials, weight_grad, sums
            launch(*addresses(input, weight, grad, table, *results, *later))
            found = Gradients(input_grad, weight_grad, *(() if sums is None else sums))
            if completion:
                images = {"input": input, "grad": input_grad, "input_grad": input_grad}
                vectors = {"weight_grad": found.norm_weight, "bias_grad": found.norm_bias}
                completion({**images, **vectors, "table": table})
            return found

        return kernels.plan(run, launch.partial_bytes)

    def reference(self, grad: Any, input: Tensor, weight: Tensor, table: Any) -> Gradients:
        """Differentiable."""
        if self.output_activation:
            grad = grad.input_gradient(self.output_activation)
        values = self._values(input, table)
        activated = evaluate(self.activation(self._normalized), values)
        convolution = ConvGradients(self.window, (True, True, False), Settings())
        with torch.autocast(input.device.type, enabled=False):
            operands = map(formulas.widened, (grad, activated, weight))
            values[_GRAD], weight_grad, _ = convolution.in_torch(*operands)
        outputs = {_INPUT_GRAD: self.activation.backward(_GRAD, self._normalized)}
        if self.source:
            outputs = SAVED.backward(outputs[_INPUT_GRAD], _INPUT, self.source, _INPUT_GRAD)
        found = {name: evaluate(value, values) for name, value in outputs.items()}
        sums = (found[name].reshape(-1) for name in (WEIGHT_GRAD, BIAS_GRAD) if name in found)
        input_grad = rounded_images(found[_INPUT_GRAD], self.dtype)
        return Gradients(input_grad, weight_grad.to(self.dtype), *sums)


@lru_cache(MAX_REMEMBERED)
def _with_later_norm(problem: DepthwiseBackward, activation: Activation) -> DepthwiseBackward:
    return problem.replace(output_activation=activation)


class DepthwiseOp(Op):
    """Operands, all checked: the input, the filters, and the norm's weight and bias.

    Outputs: the convolution, and its moments if the problem takes them. Those get no gradient, as
    the next norm's backward accounts for its statistics by itself. With `output_activation`, the
    proxies for a `SumsOnlyNormOp` follow.
    """

    takes_absent_gradients = True

    def __init__(
        self,
        problem: DepthwiseForward,
        settings: Settings,
        norm: Norm | None,
        output_activation: Activation | None = None,
    ) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm
        self.output_activation = output_activation

    def prepare(self) -> None:
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        input, weight = aligned_dense(operands[0]), operands[1].contiguous()
        run = prepare(self.problem, self.settings).run
        if self.norm is None:
            return run(input, weight, None)
        with running.prepared((self.norm,), self.problem) as (norm,):
            if norm.source == "batch":
                norm = norm._replace(moments=batch_moments(norm, input, self.settings)[None])
            return run(input, weight, norm)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        output, _, moments = results
        if self.output_activation:
            images = (proxy_of(output, output.shape, output.dtype) for _ in range(2))
            table = proxy_of(output, (len(_LATER_ROWS), output.shape[1]), torch.float32)
            return output, moments, *images, table
        return (output, moments) if self.problem.takes_moments else (output,)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        _, table, _ = results
        return *operands[:2], table

    def _checked(self, grad: Tensor, saved: Tensors) -> Tensors:
        """Hooks, and assigning to `.data`, may have changed anything about the saved tensors."""
        problem, (input, weight, table) = self.problem, saved
        check_operand("the gradient", grad, problem.output_shape, problem.device)
        check_operand("input", input, problem.shape, problem.device)
        check_operand("weight", weight, problem.weight_shape, problem.device)
        if self.norm is not None:
            check_operand("the norm's table", table, (len(SAVED), problem.channels), problem.device)
            table = table.to(problem.compute_dtype).contiguous()
        return *(each.to(problem.dtype) for each in (grad, input, weight)), table

    def _output_gradient(self, grads: Tensors) -> Tensor:
        """A second derivative reaches the output both directly and through the later norm."""
        direct: Tensor = grads[0]
        if not self.output_activation or grads[-1] is None:
            return direct
        through_norm = LaterNorm(*grads[2:]).input_gradient(self.output_activation)
        return through_norm if direct is None else direct + through_norm

    def backward(self, grads: Tensors, saved: Tensors) -> Tensors:
        problem = self.problem.backward
        if self.output_activation and grads[0] is None:
            problem, later = (
                _with_later_norm(problem, self.output_activation),
                LaterNorm(*grads[2:]),
            )
            grad, input, weight, table = self._checked(later.grad, saved)
            grad = LaterNorm(aligned_dense(grad), aligned_dense(later.input), later.table)
        else:
            grad, input, weight, table = self._checked(self._output_gradient(grads), saved)
            grad = aligned_dense(grad)
        run = prepare(problem, self.settings).run
        return run(grad, aligned_dense(input), weight.contiguous(), table)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        grad, input, weight, table = self._checked(self._output_gradient(grads), saved)
        table = None if self.norm is None else differentiable_table(table, input, self.norm)
        return self.problem.backward.reference(grad, input, weight, table)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        found = Gradients(*results)
        if self.norm is None:
            return found
        sums = {"weight_grad": found.norm_weight, "bias_grad": found.norm_bias}
        return found.input, found.weight, *parameter_gradients(self.norm, sums)


class SumsOnlyNormOp(NormOp):
    """A norm in training, with at most an activation, that alone reads a `DepthwiseOp`'s output.

    That op's proxies are its last operands. Its plan leaves the input's gradient to that op. The
    reference, whose results may be differentiated again, gives that gradient directly.
    """

    def _run_backward(self, problem: NormBackward, grads: Tensors, own: Saved) -> list[Any]:
        if problem.pitched:  # The convolution would have to copy a slice.
            return super()._run_backward(problem, grads, own)
        sums = prepare(problem.stages[0], self.settings).run(tuple(grads), own)
        ((mean, invstd),) = problem.reserve.statistics(own.reserve)
        weight = torch.ones_like(mean) if own.weight is None else own.weight
        # Only an activation's gradient needs the bias, and the reserve space has none otherwise.
        has_bias = problem.gradient_from == "input"
        (bias,) = problem.reserve.biases(own.reserve) if has_bias else [torch.zeros_like(mean)]
        table = torch.stack([mean, invstd, weight, bias, *sums])
        return [None, *sums, *LaterNorm(grads[0], own.input.detach(), table)]

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return *super().gradients(results[:3], grads), *(results[3:] or [None] * 3)
