"""A 1x1 convolution that applies the norm before it as it loads, so the activation is never stored.

The norm, or the excitation, is still a node of its own, with its own backward. But its forward
returns only a *proxy*: a tensor with the activation's shape and no data. The convolution reads the
norm's input and table, and hands the activation's gradient to the proxy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from .._ir import evaluate
from .._ir.activations import IDENTITY, Activation
from .._kernels.gemm.epilogue import ACCUMULATOR, GemmEpilogue, Operand
from .._kernels.gemm.gemm import Gemm, GemmLauncher
from .._kernels.gemm.gemm_tn import GemmTnLauncher
from .._kernels.gemm.launch import Kernels
from .._kernels.gemm.matrices import (
    aligned_dense,
    in_chunks,
    pack_dense,
    pack_images,
    rounded_images,
)
from .._kernels.gemm.operand_load import OperandLoad, pack_load
from .._kernels.layout import MAX_REMEMBERED, check_operand
from .._kernels.stream import image
from .._planning import Settings, prepare
from .._planning.encoding import Fields
from .._planning.problem import VECTOR_BYTES
from .._runtime import Plan
from .._runtime.plan import Run
from .common import formulas, running
from .common.affine import SAVED, batch_moments, differentiable_table, table_values, weight_and_bias
from .common.epilogue import Epilogue
from .common.op import Op, Tensors, proxy_of
from .common.operands import Norm
from .conv.passes import ConvGradients
from .conv.problem import PointwiseProblem
from .conv_norm.problem import POINTWISE
from .depthwise import SumsOnlyNormOp
from .finalize import FinalizeForward
from .norm.passes import NormOp
from .squeeze_excite import ExciteOp

_INPUT = image("input")
_finalize_problem = lru_cache(MAX_REMEMBERED)(FinalizeForward)


@dataclass(frozen=True, eq=False, kw_only=True)
class NormConvProblem(PointwiseProblem[Run]):
    op = "norm_conv"
    cudnn_refusal = "its graphs with a norm in the load are slower than the two steps apart"

    activation: Activation = IDENTITY
    excitation: bool = False  # the activation is multiplied by a scale for each feature map
    takes_moments: bool = False  # of the output, for the norm after it

    @property
    def pattern(self) -> str:
        activation = Epilogue(activation=self.activation).words()
        before = ["bn", *activation, *["gate"] * self.excitation]
        return "+".join([*before, "conv", *["stats"] * self.takes_moments])

    def own_fields(self) -> Fields:
        fields = super().own_fields() | Epilogue(activation=self.activation).fields()
        flags = {"excitation": self.excitation, "output_statistics": self.takes_moments}
        return fields | {key: True for key, is_set in flags.items() if is_set}

    @property
    def _load(self) -> OperandLoad:
        return OperandLoad(self.activation, self.excitation)

    def _activated(self, input: Tensor, table: Tensor, scale: Tensor | None) -> Tensor:
        """Rounded as the tensor cores see it, but in fp32. Differentiable."""
        values = {_INPUT: input.float()} | table_values(table, input)
        activated = evaluate(self.activation(SAVED(_INPUT)), values)
        if scale is not None:
            activated = activated * formulas.per_channel(scale, input)
        return activated.to(self.dtype).float()


class NormConvForward(NormConvProblem[Callable[[Tensor, Tensor, Any, Tensor], Tensors]]):
    """The output and any moments, from the norm's input and table, any scale, and the weight."""

    @cached_property
    def backward(self) -> "NormConvBackward":
        return NormConvBackward(**self.values()).replace(takes_moments=False)

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        stores, pixels = {Operand("output", self.dtype): ACCUMULATOR}, self.pixels
        epilogue = GemmEpilogue(stores, takes_moments=self.takes_moments)
        gemm = Gemm("norm_conv", self.output_shape, self.dtype, (self.channels,), epilogue)
        convolve = GemmLauncher(kernels, gemm._replace(load=self._load))

        def run(input: Tensor, table: Tensor, scale: Tensor | None, weight: Tensor) -> Any:
            a, b = pack_images(input), pack_dense(weight.data_ptr(), self.filters, self.channels)
            found = convolve(a, b, (), {}, load=pack_load(table, scale, pixels))
            return [found[name] for name in ("output", "moments") if name in found]

        return kernels.plan(run, 4 * convolve.sum_floats)

    def reference(self, input: Tensor, table: Tensor, scale: Any, weight: Tensor) -> Tensors:
        with torch.autocast(input.device.type, enabled=False):
            output = torch.conv2d(self._activated(input, table, scale), weight.float())
        output = rounded_images(output, self.dtype)
        return [output, formulas.moments(output)[None]] if self.takes_moments else [output]


class NormConvBackward(NormConvProblem[Callable[[Tensor, Tensor, Any, Tensor], Tensor]]):
    """The weight's gradient, from the same with the output's gradient in place of the weight."""

    direction = "backward"

    def cuda_plan(self, kernels: Kernels) -> Plan[Any]:
        filters, channels, pixels = self.filters, self.channels, self.pixels
        sizes = channels, filters, self.per_channel  # The wider matrix fills the taller tile.
        gemm_tn = GemmTnLauncher(kernels, self.dtype, sizes, load=self._load)

        def run(input: Tensor, table: Tensor, scale: Tensor | None, grad: Tensor) -> Tensor:
            load = pack_load(table, scale, pixels)
            totals = gemm_tn.reduce(gemm_tn(pack_images(input), pack_images(grad), load=load))
            totals = totals[: channels * filters].view(channels, filters, 1, 1).transpose(0, 1)
            return totals.to(self.dtype, memory_format=torch.contiguous_format)

        return kernels.plan(run, gemm_tn.workspace_bytes)

    def reference(self, input: Tensor, table: Tensor, scale: Any, grad: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            activated = self._activated(input, table, scale)
            totals = torch.einsum("nkhw,nchw->kc", grad.float(), activated)
        return totals[:, :, None, None].to(self.dtype)


class NormConvOp(Op):
    """Operands, all checked: the proxy, the weight, and the norm's input, table and any scale.

    The last three get no gradient here. A second derivative reaches them through their history.
    Any moments are a second output, which gets no gradient either.
    """

    takes_absent_gradients = True

    def __init__(self, problem: NormConvForward, settings: Settings, norm: Norm) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm

    def prepare(self) -> None:
        prepare(self.problem, self.settings)

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        _, weight, input, table, scale = operands
        run = prepare(self.problem, self.settings).run
        return run(*_readable(input, table, scale), aligned_dense(weight))

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        _, weight, *loaded = operands
        self._weight_learns = weight.requires_grad
        return weight, *loaded

    def _checked(self, saved: Tensors) -> Tensors:
        """Hooks, and assigning to `.data`, may have changed anything about the saved tensors."""
        problem, (weight, input, table, scale) = self.problem, saved
        check_operand("weight", weight, (problem.filters, problem.channels, 1, 1), problem.device)
        check_operand("input", input, problem.shape, problem.device)
        check_operand("the norm's table", table, (len(SAVED), problem.channels), problem.device)
        if problem.excitation:
            check_operand("the excitation", scale, problem.shape[:2], problem.device)
            scale = scale.to(problem.dtype)
        return weight.to(problem.dtype), input.to(problem.dtype), table.float(), scale

    def _activation_grad(
        self, grad: Tensor, input: Tensor, weight: Tensor, is_planned: bool
    ) -> Any:
        window = POINTWISE._replace(filters=self.problem.filters)
        convolution = ConvGradients(window, (True, False, False), self.settings)
        find = convolution.planned if is_planned else convolution.in_torch
        return find(grad, input.detach(), weight)[0]

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        (weight, input, table, scale), grad, weight_grad = self._checked(saved), grads[0], None
        if self._weight_learns:
            run = prepare(self.problem.backward, self.settings).run
            weight_grad = run(*_readable(input, table, scale), grad := in_chunks(grad))
        return self._activation_grad(grad, input, weight, True), weight_grad, None, None, None

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        weight, input, table, scale = self._checked(saved)
        table = differentiable_table(table, input, self.norm)
        weight_grad = self.problem.backward.reference(input, table, scale, grads[0])
        return self._activation_grad(grads[0], input, weight, False), weight_grad, None, None, None


def _readable(input: Tensor, table: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    def aligned(vector: Tensor) -> Tensor:
        is_ready = vector.is_contiguous() and vector.data_ptr() % VECTOR_BYTES == 0
        return vector if is_ready else vector.clone(memory_format=torch.contiguous_format)

    return in_chunks(input), aligned(table), None if scale is None else aligned(scale)


class DeferredNormOp(NormOp):
    """A norm in training that only finds its statistics. It returns the proxy and the table."""

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, input = self.problem, operands[0]
        finalize = _finalize_problem((1, problem.channels), torch.float32, problem.device)
        with running.prepared(self.norms, problem) as (norm,):
            _, mean, var = batch_moments(norm, input, self.settings)
            run = prepare(finalize, self.settings).run
            _, _, invstd = run(mean, var, problem.per_channel, norm._replace(moments=None))
        weight, bias = weight_and_bias(norm, mean)
        # One launch writes the rows of both the reserve space and the table.
        rows = torch.stack([mean, invstd, bias, mean, invstd, weight, bias])
        reserve = rows.flatten().view(torch.uint8)[: problem.reserve_bytes]
        return proxy_of(input, input.shape, input.dtype), reserve, rows[-len(SAVED) :].detach()

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        proxy, _, table = results
        return proxy, table


class DeferredSumsOnlyNormOp(DeferredNormOp, SumsOnlyNormOp):
    """Between a depthwise and a 1x1 convolution, a norm writes no feature map in either pass."""


class DeferredExciteOp(ExciteOp):
    """An excitation with nothing after it, whose output is the proxy."""

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        return [proxy_of(operands[0], self.problem.shape, self.problem.dtype)]
