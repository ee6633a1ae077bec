"""Expressions in torch and as text. tests/ops/streaming/test_pointwise.py runs their kernels."""

import random

import pytest
import torch

from cudnnfuse import _ir
from cudnnfuse._ir.activations import BY_NAME, X
from cudnnfuse._ops import IDENTITY, Activation
from tests.support.expressions import draw, leaf

A, B, GRAD = map(_ir.symbol, ("a", "b", "grad"))
NAMES = {"a": A, "b": B}


@pytest.mark.parametrize("seed", range(100))
def test_values_gradients_and_text_of_random_expressions(seed):
    expression, stock = draw(random.Random(seed), [leaf(A), leaf(B)])
    tensors = {each: torch.randn(64, dtype=torch.float64).requires_grad_() for each in (A, B, GRAD)}
    expected = stock(tensors)
    grads = torch.autograd.grad(expected, [tensors[A], tensors[B]], tensors[GRAD])
    roots = expression, *_ir.gradients(expression, GRAD, [A, B])
    for root, wanted in zip(roots, (expected, *grads), strict=True):
        torch.testing.assert_close(_ir.evaluate(root, tensors), wanted, rtol=1e-9, atol=1e-9)
    if _ir.is_printable(expression):
        assert _ir.parse(repr(expression), NAMES) is expression


def test_a_derived_gradient_ignores_an_overflow_on_the_other_side():
    def overflowing(x):
        return _ir.where(x > 0, x, _ir.expm1(x))

    (gradient,) = _ir.gradients(_ir.function(overflowing)(A), GRAD, [A])
    assert _ir.evaluate(gradient, {A: torch.tensor(1e4), GRAD: torch.tensor(3.0)}) == 3


@pytest.mark.parametrize("number", [-0.0, 1e-30, -2.5, float("inf"), float("-inf"), float("nan")])
def test_constants_survive_as_text(number):
    assert _ir.parse(repr(A - number), NAMES) is A - number


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a +", "not an expression"),
        ("c * 2", "'c' is no operand"),
        ("__import__('os')", "no operand, number or known function"),
        ("a ** 2", "no operand, number or known function"),
        ("relu(a, b)", "relu does not take"),
        ("exp()", "exp does not take"),
        ("exp(a, base=2)", "exp cannot be called"),
        ("lt(a)", "lt cannot be called"),
        ("symbol(a)", "symbol cannot be called"),
        ("where(a, a, b)", "condition"),
        ("a > 0", "condition"),
        ("a" + " + a" * 100, "at most 250 characters"),
    ],
)
def test_bad_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        _ir.parse(text, NAMES)


def test_an_activation_written_out():
    assert Activation.of(X) == IDENTITY
    assert Activation.of(_ir.sigmoid(X) * X) == BY_NAME["silu"]
    assert Activation.of(BY_NAME["leaky_relu"]._replace(slope=0.2)(X)) == ("leaky_relu", 0.2)
    quick_gelu, values = Activation.of(X * _ir.sigmoid(1.702 * X)), torch.randn(9).double()
    assert quick_gelu.word == "mul+sigmoid"
    torch.testing.assert_close(quick_gelu.apply(values), values * (1.702 * values).sigmoid())


def test_an_expression_with_exponential_text_is_no_activation():
    squared = X
    for _ in range(60):
        squared = squared * squared
    assert Activation.of(squared) is None
