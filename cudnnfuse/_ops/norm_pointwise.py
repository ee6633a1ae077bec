"""A batch norm inside any pointwise expression, for the epilogues that its own kernels lack.

It reads the input once more than those kernels do in each direction, but takes operands of mixed
dtypes and any broadcast, such as a layer scale under autocast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._ir import Expr, substitute
from .._kernels.stream import Arguments, Pass, image
from .._planning import Settings
from .._planning.encoding import Fields
from .common.affine import (
    SAVED,
    TABLE,
    differentiable_table,
    finalize,
    norm_arguments,
    parameter_gradients,
)
from .common.op import Tensors
from .common.operands import Norm, Source
from .pointwise import Pointwise, PointwiseOp

INPUT, _INPUT_GRAD = image("a"), image("input_grad")


@dataclass(frozen=True, eq=False, kw_only=True)
class NormPointwise(Pointwise):
    """In its expression, the first operand stands for the norm of that operand."""

    op: str = "norm_pointwise"
    source: Source = "batch"

    @property
    def pattern(self) -> str:
        return f"bn+{super().pattern}"

    def own_fields(self) -> Fields:
        frozen = {"statistics": "running"} if self.source == "running" else {}
        return super().own_fields() | frozen

    def remarks(self) -> list[str]:
        return ["frozen"] * (self.source == "running") + super().remarks()

    @cached_property
    def kept(self) -> Mapping[Expr, Expr]:
        return {TABLE: TABLE}

    def forward_passes(self) -> list[Pass]:
        norm, updates = finalize(self.source)
        outputs = {self.output: substitute(self.expression, {INPUT: norm(INPUT)}), **updates}
        return [Pass(outputs, self.shape, last_use=[INPUT])]

    @cached_property
    def _all_gradients(self) -> dict[Expr, Expr]:
        normalised = {INPUT: SAVED(INPUT)}
        return {x: substitute(own, normalised) for x, own in self.derived_gradients().items()}

    @cached_property
    def gradients(self) -> dict[Expr, Expr]:
        return {each: own for each, own in self._all_gradients.items() if each is not INPUT}

    @cached_property
    def saved(self) -> list[str]:
        return self.read_by(*self._all_gradients.values(), SAVED(INPUT))

    def backward_passes(self) -> list[Pass]:
        if INPUT not in self._all_gradients:
            return super().backward_passes()
        grad, others = self._all_gradients[INPUT], self.other_outputs()
        input_grad = {_INPUT_GRAD: SAVED.input_gradient(grad, INPUT, self.source)}
        if self.source == "running":
            return self.passes_for(others | SAVED.sums(grad, INPUT) | input_grad)
        return self.passes_for(others | SAVED.sums(grad, INPUT)) + self.passes_for(input_grad)

    def other_outputs(self) -> dict[Expr, Expr]:
        return {self.gradient_outputs[each]: own for each, own in self.gradients.items()}

    def norm_outputs(self) -> dict[Expr, Expr]:
        """For the differentiable backward."""
        grad = self._all_gradients.get(INPUT)
        return {} if grad is None else SAVED.backward(grad, INPUT, self.source, _INPUT_GRAD)


class NormPointwiseOp(PointwiseOp):
    """Its operands are those of the expression, then the norm's weight and bias."""

    _backward: NormPointwise

    def __init__(self, problem: NormPointwise, settings: Settings, norm: Norm) -> None:
        super().__init__(problem, settings)
        self.norm = norm

    def _run_forward(self, arguments: Arguments) -> Arguments:
        arguments = self.problem.fitted(arguments)
        with norm_arguments(self.norm, arguments["a"], self.problem, self.settings) as own:
            return self.problem.run(self.settings, arguments | own)

    def _needs_of(self, operands: Tensors) -> tuple[bool, ...]:
        input, *others, weight, bias = (x is not None and x.requires_grad for x in operands)
        self._declined = {} if input else {"input_grad": None}
        return input or weight or bias, *others

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        """A learned scale is a view of its parameter, and is copied for `snapshot`'s reason."""
        with torch.enable_grad():
            saved = super().saved(operands, results)
            return [x.clone() if x.dim() == 1 and x.requires_grad else x for x in saved]

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        return super()._arguments(grads, saved) | self._declined

    def _found(self, arguments: Arguments) -> Tensors:
        others = super()._found(arguments)[1:]
        return arguments.get("input_grad"), *others, *parameter_gradients(self.norm, arguments)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, arguments = self._backward, self._arguments(grads, saved)
        arguments["table"] = differentiable_table(arguments["table"], arguments["a"], self.norm)
        outputs = problem.other_outputs() | problem.norm_outputs()
        return self._found(problem.run_in_torch(arguments, outputs))
