"""The activations that can be fused. Each is a row here and a struct in kernels/activation.cuh."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.cudnn.builder import Builder, Node

CONSTANTS = {"zero": 0.0, "three": 3.0, "six": 6.0, "sixth": 1 / 6}  # of the cuDNN nodes below


class Nodes(NamedTuple):
    """An activation in a cuDNN graph."""

    apply: Callable[[Builder, Node, float], Node]  # of the value and the slope
    gradient: Callable[[Builder, Node, Node, float], Node]  # of the gradient, value and slope
    passes: Callable[[Builder, Node, Node], Node] | None = None  # of the value and the output


@dataclass(frozen=True)
class Row:
    """It has `passes`, if one bit says whether its derivative is 1 or the slope, or `gradient`."""

    module: type[nn.Module]
    function: Callable[..., Tensor]
    nodes: Nodes | None  # None if cuDNN has no way to say it
    passes: Callable[[Tensor], Tensor] | None = None
    gradient: Callable[[Tensor, Tensor], Tensor] | None = None  # of the gradient and the value
    selects: bool = False  # its gradient is the incoming one or 0, and it never falls
    output_passes: bool = False  # `passes` says the same of a rounded output as of its value
    slope: float | None = None  # the default of its `negative_slope`, if it has one
    settings: dict[str, Any] = field(default_factory=dict)  # that its module and function take
    aliases: tuple[Any, ...] = ()  # other functions and methods, for captured graphs
    in_place: tuple[Any, ...] = ()  # those that always overwrite their operand

    def __post_init__(self) -> None:
        if (self.passes is None) == (self.gradient is None):
            raise TypeError(f"{self.module.__name__} needs either `passes` or `gradient`")
        if self.nodes and (self.nodes.passes is None) != (self.passes is None):
            raise TypeError(
                f"{self.module.__name__} needs `passes` in its nodes too, or in neither"
            )


def _clipped(b: Builder, value: Node, _: float = 0.0) -> Node:
    return b.graph.relu(value, lower_clip=0.0, upper_clip=6.0)


def _clipped_gradient(b: Builder, grad: Node, value: Node, _: float = 0.0) -> Node:
    return b.graph.relu_backward(grad, value, lower_clip=0.0, upper_clip=6.0)


def _clipped_passes(b: Builder, value: Node, _: Node) -> Node:
    g, boolean = b.graph, b.cudnn.data_type.BOOLEAN
    both = g.cmp_gt(value, b.scalar("zero")), g.cmp_lt(value, b.scalar("six"))
    return g.logical_and(*(each.set_data_type(boolean) for each in both), compute_data_type=boolean)


def _hardswish(b: Builder, value: Node, _: float) -> Node:
    ramp = _clipped(b, b.graph.add(value, b.scalar("three")))
    return b.graph.mul(value, b.graph.mul(ramp, b.scalar("sixth")))


def _hardswish_gradient(b: Builder, grad: Node, value: Node, _: float) -> Node:
    """The product rule, on value * ramp / 6."""
    g, shifted = b.graph, b.graph.add(value, b.scalar("three"))
    terms = _clipped(b, shifted), _clipped_gradient(b, value, shifted)
    return g.mul(grad, g.mul(g.add(*terms), b.scalar("sixth")))


def _own_nodes(name: str, passes: Callable[[Builder, Node, Node], Node] | None = None) -> Nodes:
    """For an activation that is one node of cuDNN's, with no settings."""
    return Nodes(
        lambda b, value, _: getattr(b.graph, name)(value),
        lambda b, grad, value, _: getattr(b.graph, f"{name}_backward")(grad, value),
        passes,
    )


def _gelu_gradient(grad: Tensor, x: Tensor) -> Tensor:
    density = (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    return grad * ((1 + (x / math.sqrt(2)).erf()) / 2 + x * density)


def _gelu_tanh_gradient(grad: Tensor, x: Tensor) -> Tensor:
    gain = 2 * math.sqrt(2 / math.pi)
    sigmoid = (gain * x * (1 + 0.044715 * x * x)).sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid) * gain * (1 + 3 * 0.044715 * x * x))


def _mish_gradient(grad: Tensor, x: Tensor) -> Tensor:
    tanh = F.softplus(x).tanh()
    return grad * (tanh + x * x.sigmoid() * (1 - tanh * tanh))


ROWS = {
    "identity": Row(
        nn.Identity,
        lambda value: value,
        Nodes(lambda b, value, _: value, lambda b, grad, value, _: grad),
        gradient=lambda grad, _: grad,
        selects=True,
    ),
    "relu": Row(
        nn.ReLU,
        F.relu,
        # cuDNN's fused pattern compares the output.
        _own_nodes("relu", lambda b, _, output: b.graph.cmp_gt(output, b.scalar("zero"))),
        passes=lambda x: ~(x <= 0),  # NaN passes, as in torch
        selects=True,
        output_passes=True,
        aliases=(torch.relu, "relu"),
        in_place=(torch.relu_, "relu_"),
    ),
    "relu6": Row(
        nn.ReLU6,
        F.relu6,
        Nodes(_clipped, _clipped_gradient, _clipped_passes),
        passes=lambda x: ~((x <= 0) | (x >= 6)),
        selects=True,
    ),
    "leaky_relu": Row(
        nn.LeakyReLU,
        F.leaky_relu,
        Nodes(
            lambda b, value, slope: b.graph.leaky_relu(value, negative_slope=slope),
            lambda b, dy, x, slope: b.graph.leaky_relu_backward(dy, x, negative_slope=slope),
            lambda b, value, _: b.graph.cmp_gt(value, b.scalar("zero")),
        ),
        passes=lambda x: x > 0,
        output_passes=True,
        slope=0.01,
        in_place=(F.leaky_relu_,),
    ),
    "silu": Row(
        nn.SiLU,
        F.silu,
        _own_nodes("swish"),
        gradient=lambda dy, x: dy * (x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
    ),
    "hardswish": Row(
        nn.Hardswish,
        F.hardswish,
        Nodes(_hardswish, _hardswish_gradient),
        gradient=lambda dy, x: torch.where(
            x <= -3, 0.0, torch.where(x < 3, dy * (x / 3 + 0.5), dy)
        ),
    ),
    "gelu": Row(
        nn.GELU,
        F.gelu,
        _own_nodes("gelu"),
        gradient=_gelu_gradient,
        settings={"approximate": "none"},
    ),
    "gelu_tanh": Row(
        nn.GELU,
        F.gelu,
        _own_nodes("gelu_approx_tanh"),
        gradient=_gelu_tanh_gradient,
        settings={"approximate": "tanh"},
    ),
    "mish": Row(nn.Mish, F.mish, None, gradient=_mish_gradient),
}


class Activation(NamedTuple):
    name: str
    slope: float = 0.0

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    def apply(self, value: Tensor) -> Tensor:
        row = ROWS[self.name]
        return row.function(value, *(() if row.slope is None else (self.slope,)), **row.settings)

    def gated(self, grad: Tensor, passes: Tensor) -> Tensor:
        """A select, not a product: an infinite gradient at a closed ReLU gives 0."""
        return torch.where(passes, grad, 0.0 if self.row.selects else grad * self.slope)

    def gradient(self, grad: Tensor, value: Tensor) -> Tensor:
        if self.row.passes:
            return self.gated(grad, self.row.passes(value))
        assert self.row.gradient
        return self.row.gradient(grad, value)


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
        if isinstance(spelling, row.module) and all(
            getattr(spelling, key) == value for key, value in row.settings.items()
        ):
            module: Any = spelling
            return Activation(name, 0.0 if row.slope is None else float(module.negative_slope))
    raise ValueError(
        f"activation must be None, {', '.join(map(repr, BY_NAME))} "
        f"or the matching torch.nn module, got {spelling!r}"
    )
