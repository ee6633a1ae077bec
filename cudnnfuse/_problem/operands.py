"""The run-time operands that go with a problem."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .problem import Source

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Norm(NamedTuple):
    """The per-channel operands of one normalised tensor. Any of the tensors may be absent.

    `mean` and `var` are running buffers that a "batch" norm updates and a "running" norm reads.
    A "given" norm has no `var`: it computes `(x - mean) * weight + bias`.

    By the time a backend sees a Norm, its vectors are contiguous and in the compute dtype, and
    `momentum` is a number.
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


class Gradients(NamedTuple):
    """What a backward plan returns. A stage leaves out what it does not compute."""

    input: Tensor | None
    residual: Tensor | None
    parameters: tuple[Tensor, ...]  # weight's and bias's, for each norm in turn
