"""A batch norm beside a grouped convolution, which reads or writes that one's padded groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from .._ir import Expr
from .._kernels.stream import Arguments, PaddedGroups, Pass, image
from .._planning import Settings
from .._planning.encoding import Fields
from .common.affine import SAVED, NormedProblem, differentiable_table, finalize, parameter_gradients
from .common.op import Op, Tensors
from .common.operands import Norm

_INPUT, _GRAD, _INPUT_GRAD = image("input"), image("grad"), image("input_grad")


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddableProblem(NormedProblem):
    """The norm's input may have padded groups. The problem's shape is without the padding."""

    padded_input: PaddedGroups | None = None

    @cached_property
    def padded(self) -> Mapping[str, PaddedGroups]:
        names = "input", "input_grad", "batch_moments"
        return dict.fromkeys(names, self.padded_input) if self.padded_input else {}

    def own_fields(self) -> Fields:
        groups = {"padded_input": self.padded_input._asdict()} if self.padded_input else {}
        return super().own_fields() | groups

    def differentiable_table(self, arguments: Arguments, norm: Norm) -> Tensor:
        input = arguments["input"]
        input = self.padded_input.unpadded(input) if self.padded_input else input
        return differentiable_table(arguments["table"], input, norm)

    def reference_gradients(self, grad: Expr, arguments: Arguments, norm: Norm) -> Tensors:
        """The input's, the weight's and the bias's, from the gradient of the norm's result."""
        arguments["table"] = self.differentiable_table(arguments, norm)
        found = self.run_in_torch(arguments, SAVED.backward(grad, _INPUT, self.source, _INPUT_GRAD))
        return found["input_grad"], *parameter_gradients(norm, found)


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedNorm(PaddableProblem):
    op = "padded_norm"

    padded_output: PaddedGroups | None = None

    @property
    def pattern(self) -> str:
        before, after = (["pad_groups"] * bool(x) for x in (self.padded_input, self.padded_output))
        return "+".join([*before, *self.norm_words, *after])

    @property
    def reserve_bytes(self) -> int:
        return self.table_bytes

    @cached_property
    def padded(self) -> Mapping[str, PaddedGroups]:
        own = dict.fromkeys(("output", "grad"), self.padded_output) if self.padded_output else {}
        return {**super().padded, **own}

    def own_fields(self) -> Fields:
        groups = {"padded_output": self.padded_output._asdict()} if self.padded_output else {}
        return super().own_fields() | groups

    def forward_passes(self) -> list[Pass]:
        norm, updates = finalize(self.source)
        outputs = {image("output"): self.activation(norm(_INPUT)), **updates}
        return [Pass(outputs, self.shape, last_use=[_INPUT])]

    @property
    def norm_gradient(self) -> Expr:
        return self.activation.backward(_GRAD, SAVED(_INPUT))

    def backward_passes(self) -> list[Pass]:
        sums = SAVED.sums(self.norm_gradient, _INPUT)
        input_grad = {_INPUT_GRAD: SAVED.input_gradient(self.norm_gradient, _INPUT, self.source)}
        passes = [Pass(sums, self.shape)] if self.source == "batch" else []
        outputs = input_grad if passes else input_grad | sums
        return [*passes, Pass(outputs, self.shape, last_use=[_INPUT, _GRAD])]


class PaddableOp(Op):
    """Operands: the input, the weight and the bias."""

    backward_names: ClassVar[tuple[str, ...]]  # of the saved tensors, and then of the gradients

    def __init__(self, problem: Any, settings: Settings, norm: Norm) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        return dict(zip(self.backward_names, (*saved, *grads), strict=False))

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        found = self.problem.backward.run(self.settings, self._arguments(grads, saved))
        return found["input_grad"], *parameter_gradients(self.norm, found)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem: Any = self.problem.backward
        arguments = self._arguments(grads, saved)
        found: Tensors = problem.reference_gradients(problem.norm_gradient, arguments, self.norm)
        return found


class PaddedNormOp(PaddableOp):
    problem: PaddedNorm
    backward_names = "input", "table", "grad"

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        found = self.problem.run_on(operands[0], self.norm, self.settings)
        return found["output"], found["table"]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[0], results[1]
