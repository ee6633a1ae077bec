"""A batch norm inside a streaming pass, where its statistics are already known.

Forward leaves a table of shape (4, C) for backward: mean, inverse deviation, weight and bias.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir import Expr, constant, fma, rsqrt
from ..._ir.activations import IDENTITY, Activation
from ..._kernels.stream import (
    COUNT,
    Arguments,
    Outputs,
    StreamProblem,
    channel_sum,
    counter,
    per_channel,
    rows,
    scalar,
)
from ..._planning import Settings
from ..._planning.encoding import Fields
from ..stats import run_moments
from . import formulas, running
from .epilogue import Epilogue
from .operands import Norm, Source


def vector(name: str, default: float | None = None) -> Expr:
    return per_channel(name, "float32", default)


TABLE, WEIGHT_GRAD, BIAS_GRAD = map(vector, ("table", "weight_grad", "bias_grad"))
_, BATCH_MEAN, BATCH_VAR = rows(vector("batch_moments", 0), 3)  # the count comes first


class Affine(NamedTuple):
    mean: Expr
    invstd: Expr
    weight: Expr
    bias: Expr

    @property
    def scale(self) -> Expr:
        return self.weight * self.invstd

    def __call__(self, input: Expr) -> Expr:
        """Both directions compute this same `fma`, so they agree on the side of every kink."""
        return fma(input - self.mean, self.scale, self.bias)

    def sums(self, grad: Expr, input: Expr) -> dict[Expr, Expr]:
        """The gradients of the weight and the bias, from that of the norm's result."""
        weight_grad = channel_sum(grad * (input - self.mean)) * self.invstd
        return {WEIGHT_GRAD: weight_grad, BIAS_GRAD: channel_sum(grad)}

    def through_statistics(
        self, input: Expr, weight_grad: Expr = WEIGHT_GRAD, bias_grad: Expr = BIAS_GRAD
    ) -> Expr:
        """The part of the input's gradient that flows through the batch's mean and variance."""
        share = -self.scale / COUNT
        return fma(input - self.mean, share * weight_grad * self.invstd, share * bias_grad)

    def input_gradient(self, grad: Expr, input: Expr, source: Source, *sums: Expr) -> Expr:
        """It reads the parameters' gradients from an earlier pass, unless `sums` gives them."""
        if source == "running":
            return grad * self.scale
        return fma(grad, self.scale, self.through_statistics(input, *sums))

    def backward(self, grad: Expr, input: Expr, source: Source, output: Expr) -> dict[Expr, Expr]:
        """All three gradients at once, which only the torch reference can compute in one pass."""
        sums = self.sums(grad, input)
        return {output: self.input_gradient(grad, input, source, *sums.values()), **sums}


SAVED = Affine(*rows(TABLE, len(Affine._fields)))


def finalize(
    source: Source, mean: Expr = BATCH_MEAN, var: Expr = BATCH_VAR
) -> tuple[Affine, Outputs]:
    """Forward's norm, and the outputs that write its table and move its running statistics."""
    old_mean, old_var = vector("running_mean", 0), vector("running_var", 0)
    if source == "running":
        mean, var = old_mean, old_var
    affine = Affine(mean, rsqrt(var + scalar("eps")), vector("weight", 1), vector("bias", 0))
    if source == "running":
        return affine, {TABLE: tuple(affine)}
    momentum = scalar("momentum")
    return affine, {
        TABLE: tuple(affine),
        old_mean: fma(momentum, mean, (1 - momentum) * old_mean),
        old_var: fma(momentum, var * COUNT / (COUNT - 1), (1 - momentum) * old_var),
        counter("batches"): constant(1),
    }


@contextmanager
def norm_arguments(
    norm: Norm, input: Tensor, problem: StreamProblem, settings: Settings
) -> Iterator[Arguments]:
    """What `finalize` reads and writes. The batch's moments are those of `input`."""
    with running.prepared((norm,), problem) as (own,):
        yield {
            "weight": own.weight,
            "bias": own.bias,
            "running_mean": own.mean,
            "running_var": own.var,
            "batches": own.counter,
            "momentum": own.momentum or 0.0,
            "eps": own.eps,
            "batch_moments": batch_moments(own, input, settings) if own.source == "batch" else None,
        }


def batch_moments(norm: Norm, input: Tensor, settings: Settings) -> Tensor:
    """(3, C): the count, mean and biased variance, which an earlier kernel may have found."""
    return run_moments(input, True, settings) if norm.moments is None else norm.moments[0]


def weight_and_bias(norm: Norm, like: Tensor) -> tuple[Tensor, Tensor]:
    """The table's last two rows, which are ones and zeros for a norm without parameters."""
    weight = torch.ones_like(like) if norm.weight is None else norm.weight
    return weight, torch.zeros_like(like) if norm.bias is None else norm.bias


def table_values(table: Tensor, input: Tensor) -> dict[Expr, Tensor]:
    """What `evaluate` needs for `SAVED`: each row of the table, to broadcast over the input."""
    return {name: formulas.per_channel(row, input) for name, row in zip(SAVED, table, strict=True)}


def differentiable_table(table: Tensor, input: Tensor, norm: Norm) -> Tensor:
    """The values that forward saw, as a function of the input and the parameters again."""
    mean, invstd, weight, bias = table.detach()
    if norm.source == "batch" and torch.is_grad_enabled():
        mean, var = formulas.mean_and_var(input)
        invstd = (var + norm.eps).rsqrt()
    return torch.stack([mean, invstd, _tied(weight, norm.weight), _tied(bias, norm.bias)])


def _tied(value: Tensor, parameter: Tensor | None) -> Tensor:
    if parameter is None or not (parameter.requires_grad and torch.is_grad_enabled()):
        return value
    return value + (parameter - parameter.detach())


def parameter_gradients(norm: Norm, found: Arguments) -> tuple[Any, Any]:
    return (
        None if norm.weight is None else found.get("weight_grad"),
        None if norm.bias is None else found.get("bias_grad"),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class NormedProblem(StreamProblem):
    """It begins with a norm and an activation."""

    source: Source = "batch"
    activation: Activation = IDENTITY

    @property
    def norm_words(self) -> list[str]:
        return ["bn", *Epilogue(activation=self.activation).words()]

    @property
    def table_bytes(self) -> int:
        return len(SAVED) * self.channels * self.compute_dtype.itemsize

    def own_fields(self) -> Fields:
        frozen = {"statistics": "running"} if self.source == "running" else {}
        return Epilogue(activation=self.activation).fields() | frozen

    def remarks(self) -> list[str]:
        return ["frozen"] * (self.source == "running") + super().remarks()

    def run_on(self, input: Tensor, norm: Norm, settings: Settings) -> Arguments:
        """Forward, for a problem whose only image is the norm's input."""
        input = self.fitted_input("input", input)
        with norm_arguments(norm, input, self, settings) as arguments:
            return self.run(settings, arguments | {"input": input})
