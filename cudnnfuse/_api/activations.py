"""The `activation` argument."""

from torch import Tensor, nn

from .._problem import IDENTITY, Activation, parse_activation
from .._torch_private import has_hooks

ActivationLike = str | nn.Module | None

_STOCK_FORWARDS = frozenset(
    stock.forward for stock in (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish, nn.Identity)
)


def is_customised(module: nn.Module, stock_forwards: frozenset[object]) -> bool:
    """True if calling the module does anything but run one of torch's own forwards."""
    return (
        type(module).forward not in stock_forwards
        or "forward" in module.__dict__
        or has_hooks(module)
    )


def split_activation(spelling: ActivationLike) -> tuple[Activation, nn.Module | None]:
    """The activation to fuse, and a module that must be called as it is on the result."""
    activation = parse_activation(spelling)
    if isinstance(spelling, nn.Module) and is_customised(spelling, _STOCK_FORWARDS):
        return IDENTITY, spelling
    return activation, None


def finish(output: Tensor, unfused: nn.Module | None) -> Tensor:
    return output if unfused is None else unfused(output)
