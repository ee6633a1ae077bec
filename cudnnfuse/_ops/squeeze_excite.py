"""Squeeze-and-excitation after a norm and an activation, whose result is never written.

The squeeze takes the mean of each feature map. The excitation computes the activation again, and
multiplies it by a scale for each map. Two stacks of shape (3, N, C) let backward find the norm's
sums without another pass:

- `averages`, from the squeeze: of the activation, of its derivative, and of that derivative times
  the centred input.
- `excite_sums`, from the excitation's backward: the scale, and then the sums of the gradient that
  reaches the norm through the excitation, and of that gradient times the centred input.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._ir import Expr, constant, fma, where
from .._ir.activations import IDENTITY, Activation
from .._ir.operators import eq
from .._kernels.stream import (
    PIXELS,
    Arguments,
    Pass,
    channel_sum,
    image,
    per_sample_channel,
    rows,
    spatial_sum,
    varies_by_pixel,
)
from .._planning import Settings
from .._planning.encoding import Fields
from .common.affine import (
    BIAS_GRAD,
    SAVED,
    WEIGHT_GRAD,
    finalize,
    parameter_gradients,
)
from .common.epilogue import Epilogue
from .common.op import Op, Tensors, proxy_of
from .common.operands import Norm
from .padded_norm import PaddableOp, PaddableProblem

_INPUT, _RESIDUAL, _INPUT_GRAD = image("input"), image("residual"), image("input_grad")
_PRODUCT_GRAD = image("product_grad", is_optional=True)
_SCALE, _MEANS_GRAD = per_sample_channel("scale"), per_sample_channel("means_grad", default=0)
_AVERAGES = per_sample_channel("averages", "float32")
_EXCITE_SUMS = per_sample_channel("excite_sums", "float32", default=0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Squeeze(PaddableProblem):
    op = "squeeze"

    @property
    def pattern(self) -> str:
        return "+".join([*self.norm_words, "mean"])

    @property
    def reserve_bytes(self) -> int:
        return self.table_bytes + 3 * self.shape[0] * self.channels * self.compute_dtype.itemsize

    def forward_passes(self) -> list[Pass]:
        norm, updates = finalize(self.source)
        derivative = self.activation.backward(constant(1), norm(_INPUT))
        terms = self.activation(norm(_INPUT)), derivative, derivative * (_INPUT - norm.mean)
        # A linear activation's derivative is a constant, whose average needs no sum.
        averages = tuple(spatial_sum(x) / PIXELS if varies_by_pixel(x) else x for x in terms)
        outputs = {per_sample_channel("means"): averages[0], _AVERAGES: averages, **updates}
        return [Pass(outputs, self.shape)]

    @property
    def norm_gradient(self) -> Expr:
        grad = fma(_PRODUCT_GRAD, rows(_EXCITE_SUMS, 3)[0], _MEANS_GRAD / PIXELS)
        return self.activation.backward(grad, SAVED(_INPUT))

    def backward_passes(self) -> list[Pass]:
        # A feature map whose every ReLU is closed stops an infinite gradient too.
        total, centred = (
            channel_sum(where(eq(average, 0), 0, average * _MEANS_GRAD) + through_excitation)
            for average, through_excitation in zip(
                rows(_AVERAGES, 3)[1:], rows(_EXCITE_SUMS, 3)[1:], strict=True
            )
        )
        input_grad = SAVED.input_gradient(self.norm_gradient, _INPUT, self.source)
        return [
            Pass({WEIGHT_GRAD: centred * SAVED.invstd, BIAS_GRAD: total}, self.shape),
            Pass({_INPUT_GRAD: input_grad}, self.shape, last_use=[_INPUT, _PRODUCT_GRAD]),
        ]


class SqueezeOp(PaddableOp):
    """Operands: the input, the weight and the bias. Outputs: the means, two proxies and the table.

    The proxies are for one excitation alone. Its backward returns the product's gradient as the
    first one's and its sums as the second one's, so that one pass here makes the input's gradient.
    """

    problem: Squeeze
    takes_absent_gradients = True
    backward_names = "input", "averages", "table", "means_grad", "product_grad", "excite_sums"

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        found = self.problem.run_on(operands[0], self.norm, self.settings)
        input, shape = found["input"], self.problem.shape
        proxy = proxy_of(input, shape, input.dtype) if self.problem.padded_input else input.detach()
        return found["means"], proxy, found["averages"], found["table"]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        _, _, averages, table = results
        return operands[0], averages, table


@dataclass(frozen=True, eq=False, kw_only=True)
class Excite(PaddableProblem):
    """`outer(activation(norm(input)) * scale + residual)`.

    It reads the squeeze's table, so the norms in training and in eval share a plan.
    """

    op = "excite"

    adds: bool = False
    outer: Activation = IDENTITY
    concat: bool = False  # Its output is a slice of a concatenation's buffer.

    @property
    def _ending(self) -> Epilogue:
        return Epilogue("plain" if self.adds else None, self.outer)

    @property
    def pattern(self) -> str:
        return "+".join([*self.norm_words, "gate", *self._ending.words(), *["cat"] * self.concat])

    @property
    def keeps_residual(self) -> bool:
        return self.adds and self.outer != IDENTITY

    def own_fields(self) -> Fields:
        ending = {} if self._ending == Epilogue() else {"after_gate": self._ending.fields()}
        return super().own_fields() | ending | ({"concat": True} if self.concat else {})

    @property
    def _activated(self) -> Expr:
        return self.activation(SAVED(_INPUT))

    @property
    def _sum(self) -> Expr:
        return fma(self._activated, _SCALE, _RESIDUAL) if self.adds else self._activated * _SCALE

    def forward_passes(self) -> list[Pass]:
        outputs = {image("output"): self.outer(self._sum)}
        return [Pass(outputs, self.shape, last_use=[_INPUT, _RESIDUAL])]

    def shared_outputs(self) -> tuple[Expr, dict[Expr, Expr]]:
        """The product's gradient, and the outputs that both kinds of backward have.

        Without an outer activation that gradient is the incoming one, and is not written.
        """
        grad, outputs = image("grad"), {}
        if self.outer != IDENTITY:
            grad = self.outer.backward(grad + image("other_grad", is_optional=True), self._sum)
            outputs[_PRODUCT_GRAD] = grad
        outputs[per_sample_channel("scale_grad")] = spatial_sum(grad * self._activated)
        return grad, outputs

    def backward_passes(self) -> list[Pass]:
        grad, outputs = self.shared_outputs()
        inner = self.activation.backward(grad, SAVED(_INPUT))
        sums = (_SCALE * spatial_sum(each) for each in (inner, inner * (_INPUT - SAVED.mean)))
        last_use = [image("other_grad", is_optional=True), _RESIDUAL]
        return [Pass({**outputs, _EXCITE_SUMS: (_SCALE, *sums)}, self.shape, last_use=last_use)]


class ExciteOp(Op):
    """Operands: scale, residual, then the squeeze's table, two proxies, input, weight and bias.

    The plans leave the gradients of the last three to the squeeze, through the proxies. The
    reference, whose results may be differentiated again, gives its share of them directly.
    """

    def __init__(
        self, problem: Excite, settings: Settings, norm: Norm, two_aliases: bool, out: Tensor | None
    ) -> None:
        """With `two_aliases`, backward adds two gradients. That needs an outer activation."""
        self.problem, self.settings, self.norm, self.two_aliases = (
            problem,
            settings,
            norm,
            two_aliases,
        )
        self._given = {} if out is None else {"output": out}

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        scale, residual, table, _, _, input, _, _ = operands
        # The op lets go of the concatenation's buffer, which backward does not need.
        arguments, self._given = self._given, {}
        arguments.update(input=input, table=table, scale=scale, residual=residual)
        return [self.problem.run(self.settings, arguments)["output"]]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return (results[0], results[0].detach()) if self.two_aliases else (results[0],)

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        return [grad for grad in grads if grad is not None]

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        scale, residual, table, _, _, input, _, _ = operands
        return input, table, scale, residual if self.problem.keeps_residual else None

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        names = "input", "table", "scale", "residual", "grad", "other_grad"
        return dict(zip(names, (*saved, *grads), strict=False))

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        found = self.problem.backward.run(self.settings, self._arguments(grads, saved))
        product_grad = found.get("product_grad", found["grad"])
        own = found["scale_grad"], product_grad if self.problem.adds else None
        return *own, None, product_grad, found["excite_sums"], None, None, None

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> Tensors:
        problem, arguments = self.problem.backward, self._arguments(grads, saved)
        arguments["table"] = problem.differentiable_table(arguments, self.norm)
        grad, outputs = problem.shared_outputs()
        grad = problem.activation.backward(grad * _SCALE, SAVED(_INPUT))
        outputs |= SAVED.backward(grad, _INPUT, self.norm.source, _INPUT_GRAD)
        found = problem.run_in_torch(arguments, outputs)
        residual_grad = found.get("product_grad", found["grad"]) if problem.adds else None
        parameters = parameter_gradients(self.norm, found)
        return (
            found["scale_grad"],
            residual_grad,
            None,
            None,
            None,
            found["input_grad"],
            *parameters,
        )
