"""The norm's epilogue, declared once. The kernels, cuDNN's graphs and the reference all read it."""

from functools import lru_cache
from typing import NamedTuple

from ... import _ir
from ..._ir import Expr, cpp, fma
from ..._ir.activations import PRELU, SLOPE, Activation, X
from ..common.epilogue import Epilogue
from .reserve import GradientFrom

# RESIDUAL has been through its own norm, if it has one. In the epilogue, X is the preactivation.
NORMALIZED, RESIDUAL, SAMPLE_SCALE = map(_ir.symbol, ("normalized", "residual", "sample_scale"))
GRAD, MASK, OUTPUT = map(_ir.symbol, ("grad", "mask", "output"))


class Formula(NamedTuple):
    """The epilogue is cut at X, because the max-pool and backward's shared sums need that value."""

    activation: Activation
    preactivation: Expr
    output: Expr

    def preactivation_grad(self, gradient_from: GradientFrom) -> Expr:
        """From the output's gradient. A mask or the output may stand in for X."""
        if gradient_from == "mask":
            return self.activation.masked(GRAD, MASK, SLOPE)
        (grad,) = _ir.gradients(self.output, GRAD, [X])
        return _ir.substitute(grad, {X: OUTPUT}) if gradient_from == "output" else grad

    @property
    def slope_grad(self) -> Expr:
        """From the output's gradient, before the sum over each channel."""
        return _ir.gradients(self.output, GRAD, [SLOPE])[0]

    @property
    def normalized_grad(self) -> Expr:
        """From the preactivation's gradient, which is also the residual's."""
        return _ir.gradients(self.preactivation, GRAD, [NORMALIZED])[0]


@lru_cache(1024)
def formula_of(epilogue: Epilogue) -> Formula:
    if epilogue.sample_scale and epilogue.residual:
        preactivation = fma(SAMPLE_SCALE, NORMALIZED, RESIDUAL)
    elif epilogue.sample_scale:
        preactivation = SAMPLE_SCALE * NORMALIZED
    else:
        preactivation = NORMALIZED + RESIDUAL if epilogue.residual else NORMALIZED
    activation = PRELU if epilogue.learned_slope else epilogue.activation
    activated = activation(X, SLOPE)
    output = activated + RESIDUAL if epilogue.post_add else activated
    return Formula(activation, preactivation, output)


def _with_norms(preactivation: Expr, has_two_norms: bool) -> Expr:
    """The preactivation in terms of the tensors and of each norm's coefficients."""

    def normalized(index: int, tensor: Expr, addend: Expr | None = None) -> Expr:
        mean, scale, bias = (_ir.symbol(f"{name}[{index}]") for name in ("mean", "scale", "bias"))
        return fma(tensor - mean, scale, addend or bias)

    first = normalized(0, _ir.symbol("input"))
    if has_two_norms and preactivation is NORMALIZED + RESIDUAL:
        return normalized(1, RESIDUAL, first)  # coefficients.cuh has merged the two biases
    residual = normalized(1, RESIDUAL) if has_two_norms else RESIDUAL
    return _ir.substitute(preactivation, {NORMALIZED: first, RESIDUAL: residual})


@lru_cache(1024)
def cpp_methods(
    epilogue: Epilogue, gradient_from: GradientFrom, input_activation: Activation
) -> tuple[str, ...]:
    """The functions that epilogue.cuh lists."""
    formula, has_two_norms = formula_of(epilogue), epilogue.residual not in (None, "plain")
    results = {
        "float preactivation": _with_norms(formula.preactivation, has_two_norms),
        "float output": formula.output,
        "float preactivation_grad": formula.preactivation_grad(gradient_from),
        "float slope_grad": formula.slope_grad,
        "float normalized_grad": formula.normalized_grad,
    }
    if passes := formula.activation.row.passes:
        results["bool passes"] = passes(X)
    inputs = {each: f"in.{each}" for each in _ir.symbols(*results.values())}
    inputs[X] = "in.preactivation"
    lines = []
    for head, result in results.items():
        lines += cpp.method(f"{head}(const EpilogueInputs& in)", inputs, result)
    inputs, input_grad = {X: "x", GRAD: "grad"}, input_activation.backward(GRAD, X)
    lines += cpp.method("float activate_input(float x)", inputs, input_activation(X))
    return *lines, *cpp.method("float input_grad(float grad, float x)", inputs, input_grad)
