"""A batch norm in three differentiable stages: statistics, finalize, scale-bias-add-ReLU."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._autograd import run
from .._ops import Norm, is_channels_last
from .._ops.common import formulas, running
from .._ops.finalize import FinalizeOp, fold
from .._ops.stats import StatsOp
from .._planning import current_settings
from . import checks, registered, routing
from .activations import ActivationLike, finish, split_activation


class BatchStats(NamedTuple):
    """Each channel's mean and biased variance, over `count` values (an int or a 0-d tensor)."""

    mean: Tensor
    var: Tensor
    count: int | Tensor  # type: ignore[assignment]

    @classmethod
    def from_sums(cls, sum: Tensor, sq_sum: Tensor, count: int | Tensor) -> "BatchStats":
        """Statistics from raw sums of the values and of their squares.

        Raw sums lose the variance when the mean dwarfs the deviation: in fp32 its relative error
        is about 1e-7 * (mean / deviation) ** 2. It is never negative. `bn_stats` has no such limit.
        """
        _check_statistics(("sum", "sq_sum"), sum, sq_sum, count)
        divisor = count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
        mean = formulas.widened(sum) / divisor
        return cls(mean, (formulas.widened(sq_sum) / divisor - mean * mean).clamp(min=0), count)


class Folded(NamedTuple):
    """A batch norm as `input * scale + bias`, with the mean folded into `bias`.

    Folding loses accuracy when the mean dwarfs the deviation. There, pass the norm's own bias and
    `mean=folded.mean` to `scale_bias_add_relu`.
    """

    scale: Tensor
    bias: Tensor
    mean: Tensor
    invstd: Tensor


def _check_statistics(names: tuple[str, str], first: Tensor, second: Tensor, count: object) -> None:
    checks.check_floating(names[0], first)
    checks.check_floating(names[1], second)
    if first.dim() != 1 or first.shape[0] == 0:
        raise ValueError(f"{names[0]} must have one value per channel, got {tuple(first.shape)}")
    checks.check_vectors(names[1:], (second,), first.shape[0], first.device, owner=names[0])
    if isinstance(count, Tensor):
        if count.dim() != 0:
            raise ValueError(f"count must be an int or a 0-d tensor, got {tuple(count.shape)}")
        if count.device.type != "cpu":
            checks.check_device("count", count, first.device, names[0])
    elif not isinstance(count, (int, torch.SymInt)):
        raise TypeError(f"count must be an int or a 0-d tensor, got {count!r}")
    elif count < 0:
        raise ValueError(f"count must not be negative, got {count}")


def bn_stats(input: Tensor) -> BatchStats:
    """Each channel's mean and biased variance, from centred sums, in fp32 (fp64 for fp64)."""
    checks.check_input(input)
    route = routing.route(input)
    if route == "plans":
        mean, var = run(StatsOp(input, current_settings(), is_channels_last(input)), (input,))
    elif route == "registered ops":
        mean, var = registered.BN_STATS(input)
    else:
        mean, var = formulas.mean_and_var(input)
    return BatchStats(mean, var, input.numel() // input.shape[1])


def bn_finalize(
    stats: BatchStats,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    *,
    num_batches_tracked: Tensor | None = None,
) -> Folded:
    """Fold a batch's statistics and the parameters into a scale and a bias.

    Updates the running buffers and the counter, where given. See `Folded` for the accuracy limit.
    """
    if not isinstance(stats, BatchStats):
        raise TypeError(f"stats must be a BatchStats, got {type(stats).__name__}")
    mean, var, count = stats
    _check_statistics(("stats.mean", "stats.var"), mean, var, count)
    norm = Norm(
        "batch", weight, bias, running_mean, running_var, num_batches_tracked, momentum, eps
    )
    checks.check_norm(norm, mean.shape[0], mean.device, owner="stats")
    if not isinstance(count, Tensor) and count == 1:
        raise ValueError("Expected more than 1 value per channel when training, got stats.count=1")
    mean = formulas.widened(mean)
    var = var.to(mean.dtype)
    route = routing.route(mean, var, weight, bias)
    if route == "registered ops":
        counts = count if isinstance(count, Tensor) else mean.new_full((), count)
        registered.count_batch(norm, mean, running.unbiased(var.detach(), counts), True)
    elif route == "torch operations":
        running.update(running.counted_once(norm), mean, var, count)
    if route == "torch operations" or torch.compiler.is_compiling():
        scale, folded_bias, invstd = fold(mean, var, norm)  # a compiler can fuse these operations
    else:  # a checkpoint may recompute on the other route, so both save the same tensors
        op = FinalizeOp(mean, count, norm, current_settings() if route == "plans" else None)
        scale, folded_bias, invstd = run(op, (mean, var, weight, bias))
    return Folded(scale, folded_bias, mean, invstd)


def scale_bias_add_relu(
    input: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    mean: Tensor | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
    residual_bias: Tensor | None = None,
    residual_mean: Tensor | None = None,
    activation: ActivationLike = "relu",
) -> Tensor:
    """`activation((input - mean) * scale + bias + the residual likewise)`, per channel.

    With a `Folded`'s scale and bias this finishes a batch norm. Pass the norm's own bias and
    `mean` instead to stay accurate when the mean dwarfs the deviation.
    """
    fused, unfused = split_activation(activation)
    checks.check_input(input)
    norms: tuple[Norm, ...] = (Norm("given", scale, bias, mean),)
    if residual is not None:
        checks.check_residual(residual, input.shape, input.device)
    second = Norm("given", residual_scale, residual_bias, residual_mean)
    if any(vector is not None for vector in second.tensors):
        if residual is None:
            raise ValueError("residual_scale, residual_bias and residual_mean need a residual")
        norms += (second,)
    for norm, prefix in zip(norms, ("", "residual_")[: len(norms)], strict=True):
        names = ("scale", "bias", "mean")
        checks.check_vectors(names, norm.tensors, input.shape[1], input.device, prefix)
    return finish(routing.normalize(input, residual, norms, fused), unfused)
