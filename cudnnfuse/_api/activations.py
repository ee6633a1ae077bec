"""The `activation` argument."""

from weakref import WeakSet

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._ir.activations import ROWS
from .._ops import IDENTITY, Activation, parse_activation
from .._torch_private import has_global_hooks, has_hooks, is_inside_backward

ActivationLike = str | nn.Module | None

_STOCK_FORWARDS = frozenset(row.module.forward for row in ROWS.values() if row.module)
_last_ran_hooked: WeakSet[nn.Module] = WeakSet()


def is_customised(module: nn.Module, stock_forwards: frozenset[object]) -> bool:
    """True if calling the module does anything but run one of torch's own forwards."""
    return (
        type(module).forward not in stock_forwards
        or "forward" in module.__dict__
        or has_hooks(module)
        or _meets_global_hooks(module)
    )


def _meets_global_hooks(module: nn.Module) -> bool:
    """A checkpoint must recompute a call as it ran, even if a profiler has come or gone since."""
    if is_dynamo_compiling():
        return has_global_hooks()
    if not has_global_hooks() and not _last_ran_hooked:
        return False
    if not is_inside_backward():
        (_last_ran_hooked.add if has_global_hooks() else _last_ran_hooked.discard)(module)
    return module in _last_ran_hooked


def split_activation(spelling: ActivationLike) -> tuple[Activation, nn.Module | None]:
    """The activation to fuse, and a module that must be called as it is on the result."""
    activation = parse_activation(spelling)
    if isinstance(spelling, nn.Module) and is_customised(spelling, _STOCK_FORWARDS):
        return IDENTITY, spelling
    return activation, None


def finish(output: Tensor, unfused: nn.Module | None) -> Tensor:
    return output if unfused is None else unfused(output)
