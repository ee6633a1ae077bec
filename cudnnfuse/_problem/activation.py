"""The activations that can be fused, and the ways users spell them."""

from typing import NamedTuple

from torch import nn


class Activation(NamedTuple):
    name: str
    slope: float = 0.0  # leaky_relu alone has one


IDENTITY = Activation("identity")
RELU = Activation("relu")

_BY_NAME = {
    "relu": RELU,
    "relu6": Activation("relu6"),
    "leaky_relu": Activation("leaky_relu", 0.01),
    "silu": Activation("silu"),
    "hardswish": Activation("hardswish"),
}
_BY_MODULE: dict[type[nn.Module], Activation] = {
    nn.ReLU: RELU,
    nn.ReLU6: _BY_NAME["relu6"],
    nn.SiLU: _BY_NAME["silu"],
    nn.Hardswish: _BY_NAME["hardswish"],
    nn.Identity: IDENTITY,
}


def parse_activation(spelling: object) -> Activation:
    """The activation for None, a name or a `torch.nn` module."""
    if isinstance(spelling, str) and spelling in _BY_NAME:
        return _BY_NAME[spelling]
    if spelling is None:
        return IDENTITY
    if isinstance(spelling, nn.LeakyReLU):
        return Activation("leaky_relu", float(spelling.negative_slope))
    for module_class, activation in _BY_MODULE.items():
        if isinstance(spelling, module_class):
            return activation
    raise ValueError(
        f"activation must be None, {', '.join(map(repr, _BY_NAME))} "
        f"or the matching torch.nn module, got {spelling!r}"
    )
