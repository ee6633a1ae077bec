"""The maximum of each feature map, as in PointNet, perhaps of a norm and its activation.

The activation is never written. Only one pixel of each map gets a gradient, so backward finds the
norm's sums from the inputs that forward kept of those pixels, and makes a single pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._ir import Expr, where
from .._ir.operators import eq
from .._kernels.stream import (
    POSITION,
    Arguments,
    MaximumSettings,
    Pass,
    StreamProblem,
    Ties,
    at_maximum,
    image,
    per_sample_channel,
    spatial_max,
)
from .._planning import Settings
from .._planning.encoding import Fields
from .common.affine import (
    SAVED,
    NormedProblem,
    differentiable_table,
    finalize,
    parameter_gradients,
)
from .common.op import Op, Tensors
from .common.operands import Norm

MAX_MAP_PIXELS = 2**24  # A float holds a pixel's index, and the number of ties.

_INPUT, _INPUT_GRAD = image("input"), image("input_grad")
_MAXIMA, _GRAD = per_sample_channel("maxima"), per_sample_channel("grad")
_INDICES, _COUNTS, _WINNERS = (
    per_sample_channel(name, "float32") for name in ("indices", "counts", "winners")
)


def _at_winner(grad: Expr) -> Expr:
    return where(eq(POSITION, _INDICES), grad, 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class GlobalMax(StreamProblem):
    op = "global_max"

    ties: Ties = "first"

    @property
    def pattern(self) -> str:
        return "max"

    @property
    def saved(self) -> tuple[str, ...]:
        return ("input", "maxima", "counts") if self.ties == "all" else ("indices",)

    def own_fields(self) -> Fields:
        return {"ties": self.ties}

    def forward_passes(self) -> list[Pass]:
        settings = MaximumSettings(self.ties)
        kept, value = (_COUNTS, 1) if self.ties == "all" else (_INDICES, POSITION)
        outputs = {
            _MAXIMA: spatial_max(_INPUT, attribute=settings),
            kept: at_maximum(value, _INPUT, attribute=settings),
        }
        return [Pass(outputs, self.shape)]

    def backward_passes(self) -> list[Pass]:
        # As in torch, a map with a NaN has no tie, and so all of its shares are NaN.
        shared = _GRAD / _COUNTS * where(eq(_INPUT, _MAXIMA), 1, 0)
        grad = shared if self.ties == "all" else _at_winner(_GRAD)
        return [Pass({_INPUT_GRAD: grad}, self.shape, last_use=[_INPUT])]


class GlobalMaxOp(Op):
    """Its one operand is the input, and its output has the shape (N, C)."""

    def __init__(self, problem: GlobalMax, settings: Settings) -> None:
        self.problem, self.settings = problem, settings

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        found = self.problem.run(self.settings, {"input": operands[0]})
        return found["maxima"], found[self.problem.saved[-1]]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return (operands[0], *results) if self.problem.ties == "all" else results[1:]

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        return dict(zip(self.problem.saved, saved, strict=True), grad=grads[0])

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        found = self.problem.backward.run(self.settings, self._arguments(grads, saved))
        return [found["input_grad"]]

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        return [self.problem.backward.run_in_torch(self._arguments(grads, saved))["input_grad"]]


@dataclass(frozen=True, eq=False, kw_only=True)
class NormMax(NormedProblem):
    op = "norm_max"

    ties: Ties = "first"  # It cannot be "all".

    @property
    def pattern(self) -> str:
        return "+".join([*self.norm_words, "max"])

    @property
    def reserve_bytes(self) -> int:
        return self.table_bytes + 2 * self.shape[0] * self.channels * self.compute_dtype.itemsize

    def own_fields(self) -> Fields:
        return super().own_fields() | {"ties": self.ties}

    def forward_passes(self) -> list[Pass]:
        (norm, updates), settings = finalize(self.source), MaximumSettings(self.ties)
        activated = self.activation(norm(_INPUT))
        outputs = {
            _MAXIMA: spatial_max(activated, attribute=settings),
            _INDICES: at_maximum(POSITION, activated, attribute=settings),
            _WINNERS: at_maximum(_INPUT, activated, attribute=settings),
        }
        return [Pass({**outputs, **updates}, self.shape)]

    def backward_passes(self) -> list[Pass]:
        grad = self.activation.backward(_GRAD, SAVED(_WINNERS))
        input_grad = SAVED.input_gradient(_at_winner(grad), _INPUT, self.source)
        return [
            Pass(SAVED.sums(grad, _WINNERS), self.shape),
            Pass({_INPUT_GRAD: input_grad}, self.shape, last_use=[_INPUT]),
        ]


class NormMaxOp(Op):
    """Operands: the input, the weight and the bias. The output has the shape (N, C)."""

    _KEPT = "table", "indices", "winners"

    def __init__(self, problem: NormMax, settings: Settings, norm: Norm) -> None:
        self.problem, self.settings, self.norm = problem, settings, norm

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        found = self.problem.run_on(operands[0], self.norm, self.settings)
        return [found[name] for name in ("maxima", *self._KEPT)]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0],)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return operands[0], *results[1:]

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        return dict(zip(("input", *self._KEPT), saved, strict=True), grad=grads[0])

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        found = self.problem.backward.run(self.settings, self._arguments(grads, saved))
        return found["input_grad"], *parameter_gradients(self.norm, found)

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, arguments = self.problem.backward, self._arguments(grads, saved)
        arguments["table"] = differentiable_table(arguments["table"], saved[0], self.norm)
        grad = problem.activation.backward(_at_winner(_GRAD), SAVED(_INPUT))
        outputs = SAVED.backward(grad, _INPUT, problem.source, _INPUT_GRAD)
        found = problem.run_in_torch(arguments, outputs)
        return found["input_grad"], *parameter_gradients(self.norm, found)
