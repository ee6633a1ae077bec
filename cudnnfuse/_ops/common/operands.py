"""A norm's run-time operands."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Source = Literal["batch", "running", "given"]
"""Where a norm's mean and deviation come from: the data, the running buffers, or the caller."""

VECTOR_NAMES = {"weight": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}


class Norm(NamedTuple):
    """The per-channel operands of one normalised tensor. Any of the tensors may be absent.

    `mean` and `var` are running buffers that a "batch" norm updates and a "running" norm reads.
    A "given" norm has no `var`: it computes `(x - mean) * weight + bias`.

    By the time a backend sees a Norm, its vectors are contiguous and in the compute dtype, and
    `momentum` is a number.

    With `num_groups`, a "batch" norm takes its statistics from each sample alone, over each group
    of channels. It is an instance norm if each channel is a group, and only then may it have
    buffers. Its weight and bias may be (N, C) as well as (C,).
    """

    source: Source
    weight: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None
    var: Tensor | None = None
    counter: Tensor | None = None
    momentum: float | None = 0.0
    eps: float = 0.0
    moments: Tensor | None = None  # (parts, 3, C) counts, means and variances, found beforehand
    group: "ProcessGroup | None" = None  # the ranks that share the batch
    num_groups: int = 0
    shifts: tuple[Tensor, ...] = ()  # (C,) or (N, C): added to the input just before the norm

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.mean, self.var, self.counter, *self.shifts

    @property
    def buffers(self) -> tuple[Tensor | None, ...]:
        return self.mean, self.var, self.counter
