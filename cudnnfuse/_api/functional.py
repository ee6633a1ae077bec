"""The fused ops on tensors."""

import torch.nn.functional as F
from torch import Tensor

from .._ops import Norm
from . import checks, routing
from .activations import ActivationLike, finish, split_activation


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = "relu",
    num_batches_tracked: Tensor | None = None,
) -> Tensor:
    """`activation(batch_norm(input) + residual)`, in one pass each way and rounded once.

    The first eight arguments are those of `torch.nn.functional.batch_norm`. The output has the
    input's dtype and memory format.

    Args:
        residual: a tensor of the input's shape, added before the activation.
        activation: None, "relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh",
            "mish", "sigmoid", "tanh", "elu", or the matching `torch.nn` module.
        num_batches_tracked: a counter that goes up by one in training. `momentum=None`, the
            cumulative average, needs it.
    """
    fused, unfused = split_activation(activation)
    norm = Norm(
        "batch" if training else "running",
        weight,
        bias,
        running_mean,
        running_var,
        num_batches_tracked if training else None,
        momentum,
        eps,
    )
    if checks.has_no_channels(input):
        checks.check_floating("input", input)
        if residual is not None:
            checks.check_residual(residual, input.shape, input.device)
        output = F.batch_norm(input, running_mean, running_var, weight, bias, training, 0.0, eps)
        if norm.counter is not None:
            norm.counter.add_(1)
        return finish((output if residual is None else output + residual).to(input.dtype), unfused)
    check_call(input, residual, (norm,))
    return finish(routing.normalize(input, residual, (norm,), fused), unfused)


def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = "relu",
) -> Tensor:
    """`activation(group_norm(input) + residual)`, rounded once.

    The first five arguments are those of `torch.nn.functional.group_norm`, and the others those of
    `batch_norm_act`. The output has the input's dtype and memory format, under autocast too.
    """
    fused, unfused = split_activation(activation)
    checks.check_input(input)
    checks.check_groups(num_groups, input.shape[1])
    norm = Norm("batch", weight, bias, eps=eps, num_groups=int(num_groups))
    check_call(input, residual, (norm,))
    return finish(routing.normalize(input, residual, (norm,), fused), unfused)


def instance_norm_act(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: ActivationLike = "relu",
) -> Tensor:
    """`activation(instance_norm(input) + residual)`, rounded once.

    The first eight arguments are those of `torch.nn.functional.instance_norm`, and the others those
    of `batch_norm_act`. The output has the input's dtype and memory format.
    """
    fused, unfused = split_activation(activation)
    checks.check_input(input)
    if momentum is None:
        raise TypeError("momentum must be a number, got None")
    norm = Norm("running", weight, bias, running_mean, running_var, None, momentum, eps)
    if use_input_stats:
        checks.check_pixels(input.shape)
        norm = norm._replace(source="batch", num_groups=input.shape[1])
    check_call(input, residual, (norm,))
    return finish(routing.normalize(input, residual, (norm,), fused), unfused)


def check_call(
    input: Tensor,
    residual: Tensor | None,
    norms: tuple[Norm, ...],
    prefixes: tuple[str, str] = ("", "residual_"),
) -> None:
    checks.check_input(input)
    shape, device = input.shape, input.device
    if residual is not None:
        checks.check_residual(residual, shape, device)
    for index, norm in enumerate(norms):
        checks.check_norm(norm, shape[1], device, prefixes[index])
        checks.check_batch(norm, shape)
