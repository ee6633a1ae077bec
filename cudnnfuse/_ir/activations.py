"""The activations that can be fused. Each is one declaration.

The API, manifests and `fuse` read these. The C++, the gradient and the cuDNN nodes are generated.
"""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import autodiff, cpp, text
from .expr import Expr, Operator, constant, substitute, symbol
from .interpreter import evaluate
from .operators import erf, exp, expm1, fast_div, fma, sigmoid, tanh, where

X, SLOPE, _GRAD, _PASSES = map(symbol, ("x", "slope", "grad", "passes"))


@dataclass(frozen=True)
class Row:
    """What is known of an activation besides its formula."""

    operator: Callable[..., Expr]
    module: type[nn.Module] | None = None
    function: Callable[..., Tensor] | None = None
    # Where the derivative is 1, if it is the slope or 0 everywhere else. Backward then needs only a
    # bit mask. It takes a tensor or an expression.
    passes: Callable[[Any], Any] | None = None
    output_passes: bool = False  # `passes` says the same of the rounded output as of the input
    slope: float | None = None  # the default of its one parameter, if it has one
    slope_name: str = ""  # that parameter's name in the module and the function
    settings: dict[str, Any] = field(default_factory=dict)  # that its module and function take
    aliases: tuple[Any, ...] = ()  # other functions and methods, for captured graphs
    in_place: tuple[Any, ...] = ()  # those that always overwrite their operand

    @property
    def selects(self) -> bool:
        """True if the gradient is the incoming one or 0, and so needs no rounding."""
        return self.module is nn.Identity or (self.passes is not None and self.slope is None)


ROWS = {"identity": Row(lambda x: x, nn.Identity, lambda x: x)}


def activation(
    module: type[nn.Module],
    function: Callable[..., Tensor],
    gradient: Callable[..., Expr] | None = None,
    cudnn: str | None = None,
    cudnn_settings: dict[str, float] | None = None,
    **facts: Any,
) -> Callable[[Callable[..., Expr]], Operator]:
    """Declares a formula of `x`, and of at most one parameter with torch's name and default.

    Args:
        gradient: of the incoming gradient and the formula's arguments. It is derived if left out.
        cudnn: the name of cuDNN's own node. Without one, the formula becomes pointwise nodes.
        facts: further fields of `Row`.
    """

    def declare(formula: Callable[..., Expr]) -> Operator:
        if isinstance(formula, Operator):
            ROWS[formula.name] = Row(formula, module, function, **facts)
            return formula
        for parameter in list(inspect.signature(formula).parameters.values())[1:]:
            facts.update(slope=parameter.default, slope_name=parameter.name)
        nodes = _cudnn_nodes(cudnn, cudnn_settings or {}, facts.get("slope_name"))
        return declare(autodiff.function(formula, gradient, nodes))

    return declare


def _cudnn_nodes(name: str | None, settings: dict[str, float], parameter: str | None) -> Any:
    def node(method: str) -> Callable[..., Any]:
        def add(graph: Any, *args: Any) -> Any:
            tensors, own = (args[:-1], {parameter: args[-1]}) if parameter else (args, {})
            return getattr(graph, method)(*tensors, **settings, **own)

        return add

    return (node(name), node(f"{name}_backward")) if name else (None, None)


# NaN comes through each of these, as in torch.


@activation(
    nn.ReLU,
    F.relu,
    cudnn="relu",
    passes=lambda x: ~(x <= 0),
    output_passes=True,
    aliases=(torch.relu, "relu"),
    in_place=(torch.relu_, "relu_"),
)
def relu(x: Expr) -> Expr:
    return where(x <= 0, 0, x)


@activation(
    nn.ReLU6,
    F.relu6,
    cudnn="relu",
    cudnn_settings={"lower_clip": 0.0, "upper_clip": 6.0},
    passes=lambda x: ~((x <= 0) | (x >= 6)),
)
def relu6(x: Expr) -> Expr:
    return where(x <= 0, 0, where(x >= 6, 6, x))


@activation(
    nn.LeakyReLU,
    F.leaky_relu,
    cudnn="leaky_relu",
    passes=lambda x: x > 0,
    output_passes=True,
    in_place=(F.leaky_relu_,),
)
def leaky_relu(x: Expr, negative_slope: Any = 0.01) -> Expr:
    return where(x > 0, x, x * negative_slope)


@activation(
    nn.SiLU, F.silu, lambda g, x: g * (sigmoid(x) * fma(x, 1 - sigmoid(x), 1)), cudnn="swish"
)
def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


@activation(
    nn.Hardswish,
    F.hardswish,
    lambda g, x: where(x <= -3, 0, where(x < 3, g * fma(x, 1 / 3, 0.5), g)),
)
def hardswish(x: Expr) -> Expr:
    return x * (relu6(x + 3) * (1 / 6))


def _normal_cdf(x: Expr) -> Expr:
    return fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


@activation(
    nn.GELU,
    F.gelu,
    lambda g, x: g * fma(x * (1 / math.sqrt(2 * math.pi)), exp(-0.5 * x * x), _normal_cdf(x)),
    cudnn="gelu",
    settings={"approximate": "none"},
)
def gelu(x: Expr) -> Expr:
    return x * _normal_cdf(x)


# The tanh form of GELU is x * (1 + tanh(u)) / 2, which equals x * sigmoid(2u).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _approximate_cdf(x: Expr) -> Expr:
    return sigmoid(x * fma(_CUBIC * x, x, _LINEAR))


def _gelu_tanh_gradient(grad: Expr, x: Expr) -> Expr:
    cdf = _approximate_cdf(x)
    return grad * (cdf * fma(x * (1 - cdf), fma(3 * _CUBIC * x, x, _LINEAR), 1))


@activation(
    nn.GELU, F.gelu, _gelu_tanh_gradient, cudnn="gelu_approx_tanh", settings={"approximate": "tanh"}
)
def gelu_tanh(x: Expr) -> Expr:
    return x * _approximate_cdf(x)


def _mish_terms(x: Expr) -> tuple[Expr, Expr, Expr]:
    """With e = exp(x) and n = e * (e + 2), tanh(softplus(x)) is n / (n + 2)."""
    capped = where(x > 20, 20, x)  # which keeps n finite
    return capped, exp(capped), exp(capped) * (exp(capped) + 2)


def _mish_gradient(grad: Expr, x: Expr) -> Expr:
    capped, e, n = _mish_terms(x)
    reciprocal = fast_div(1, n + 2)
    return grad * (reciprocal * fma(4 * capped * reciprocal, fma(e, e, e), n))


@activation(nn.Mish, F.mish, _mish_gradient)
def mish(x: Expr) -> Expr:
    *_, n = _mish_terms(x)
    return x * fast_div(n, n + 2)


@activation(nn.ELU, F.elu, in_place=(F.elu_,))
def elu(x: Expr, alpha: Any = 1.0) -> Expr:
    return where(x > 0, x, alpha * expm1(x))


activation(
    nn.Sigmoid,
    torch.sigmoid,
    aliases=(F.sigmoid, torch.special.expit, "sigmoid"),
    in_place=(torch.sigmoid_, "sigmoid_"),
)(sigmoid)

activation(nn.Tanh, torch.tanh, aliases=(F.tanh, "tanh"), in_place=(torch.tanh_, "tanh_"))(tanh)


@lru_cache(1024)
def _written_out(source: str) -> Row:
    formula = text.parse(source, {"x": X})
    return Row(lambda x: substitute(formula, {X: x}))


class Activation(NamedTuple):
    """The name of a declared activation, or the text of any expression of `x`."""

    name: str
    slope: float = 0.0

    @classmethod
    def of(cls, formula: Expr) -> "Activation | None":
        """For an expression of `X`, as declared if it is. None if it is too long to store.

        A step function is refused too, because torch records no gradient for it.
        """
        if autodiff.gradients(formula, _GRAD, [X]) == [constant(0)]:
            return None
        spellings = {formula}
        if formula.op.name in ("add", "mul"):
            spellings.add(formula.op(*formula.args[::-1]))
        for name, row in ROWS.items():
            slope = formula.args[-1].attribute if formula.args else None
            own = cls(name, slope if row.slope is not None and type(slope) is float else 0.0)
            if own(X) in spellings or (own(X).op.definition and own(X).definition in spellings):
                return own
        return cls(repr(formula)) if text.is_printable(formula) else None

    @property
    def row(self) -> Row:
        return ROWS.get(self.name) or _written_out(self.name)

    @property
    def word(self) -> str:
        """How a pattern names it."""
        return self.name if self.name in ROWS else "+".join(text.words(self(X)))

    def __call__(self, value: Expr, slope: Expr | None = None) -> Expr:
        """The expression. Its slope is a constant unless another is given."""
        parameters = [] if self.row.slope is None else [slope or self.slope]
        return self.row.operator(value, *parameters)

    def backward(self, grad: Expr, value: Expr, slope: Expr | None = None) -> Expr:
        """The expression of its input's gradient."""
        (generic,) = autodiff.gradients(self(X, SLOPE), _GRAD, [X])
        own_slope = slope or constant(self.slope)
        return substitute(generic, {_GRAD: grad, X: value, SLOPE: own_slope})

    def masked(self, grad: Expr, passes: Expr, slope: Expr | None = None) -> Expr:
        """The same from a bit mask. An infinite gradient at a closed ReLU gives 0."""
        return where(passes, grad, 0 if self.row.selects else grad * (slope or self.slope))

    def apply(self, value: Tensor) -> Tensor:
        row = self.row
        if row.function is None:
            return evaluate(self(X), {X: value})
        return row.function(value, *(() if row.slope is None else (self.slope,)), **row.settings)

    def gated(self, grad: Tensor, passes: Tensor) -> Tensor:
        return evaluate(self.masked(_GRAD, _PASSES), {_GRAD: grad, _PASSES: passes})

    def gradient(self, grad: Tensor, value: Tensor) -> Tensor:
        return evaluate(self.backward(_GRAD, X), {_GRAD: grad, X: value})

    def in_cpp(self) -> tuple[str, str]:
        """The name and the source of its functor, which takes the slope at run time."""
        name, row = self.name, self.row
        if name not in ROWS:
            name = "formula_" + hashlib.sha256(name.encode()).hexdigest()[:16]
        inputs = {each: repr(each) for each in (X, SLOPE, _GRAD, _PASSES)}
        methods = {
            "float apply(float x, float slope)": self(X, SLOPE),
            "float gradient(float grad, float x, float slope)": self.backward(_GRAD, X, SLOPE),
        }
        if row.passes:
            methods["bool passes(float x)"] = row.passes(X)
            gate = "float gate(float grad, bool passes, float slope)"
            methods[gate] = self.masked(_GRAD, _PASSES, SLOPE)
        lines = [f"static constexpr bool kSelects = {row.selects:d};"]
        lines += (line for item in methods.items() for line in cpp.method(item[0], inputs, item[1]))
        source = cpp.block("namespace activation", cpp.block(f"struct {name}", lines, ";"))
        return f"activation::{name}", "\n".join([*source, ""])


IDENTITY, RELU = Activation("identity"), Activation("relu")
PRELU = Activation("leaky_relu")  # with slopes for operands
BY_NAME = {name: Activation(name, row.slope or 0.0) for name, row in ROWS.items()}
del BY_NAME["identity"]  # users say None


def parse_activation(spelling: Any) -> Activation:
    """The activation for None, a name or a `torch.nn` module."""
    if isinstance(spelling, str) and spelling in BY_NAME:
        return BY_NAME[spelling]
    if spelling is None:
        return IDENTITY
    for name, row in ROWS.items():
        if isinstance(spelling, row.module or ()) and all(
            getattr(spelling, key) == value for key, value in row.settings.items()
        ):
            slope = 0.0 if row.slope is None else float(getattr(spelling, row.slope_name))
            return Activation(name, slope)
    raise ValueError(
        f"activation must be None, {', '.join(map(repr, BY_NAME))} "
        f"or the matching torch.nn module, got {spelling!r}"
    )
