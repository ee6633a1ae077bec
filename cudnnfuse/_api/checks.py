"""Argument checks. All of them run before any launch or buffer update."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._ops import Norm

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

BATCH_NORM_NAMES = ("weight", "bias", "running_mean", "running_var")


def check_floating(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a strided tensor, got {tensor.layout}")


def check_device(name: str, tensor: Tensor, device: torch.device, owner: str = "input") -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but {owner} is on {device}")


def has_no_channels(input: object) -> bool:
    """True for the empty tensors that torch's batch norm passes through."""
    return isinstance(input, Tensor) and input.dim() > 0 and input.shape[:2][-1] == 0


def check_input(input: Tensor, name: str = "input") -> None:
    check_floating(name, input)
    if not 2 <= input.dim() <= 5:
        raise ValueError(f"{name} must have 2 to 5 dimensions, got shape {tuple(input.shape)}")
    if input.shape[1] == 0:
        raise ValueError(f"{name} must have at least one channel, got shape {tuple(input.shape)}")


def check_residual(residual: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_floating("residual", residual)
    if residual.shape != shape:
        raise ValueError(f"residual has shape {tuple(residual.shape)}, expected {tuple(shape)}")
    check_device("residual", residual, device)


def check_vectors(
    names: Sequence[str],
    vectors: Sequence[object],
    channels: int,
    device: torch.device,
    prefix: str = "",
    owner: str = "input",
) -> None:
    """Each vector that is present holds one floating-point value per channel."""
    shape = (channels,)
    for index, vector in enumerate(vectors):
        if vector is None or (
            isinstance(vector, Tensor)
            and vector.shape == shape
            and vector.dtype in _FLOATS
            and vector.device == device
        ):
            continue
        name = prefix + names[index]
        check_floating(name, vector)
        assert isinstance(vector, Tensor)
        check_device(name, vector, device, owner)
        raise ValueError(
            f"{name} has shape {tuple(vector.shape)}, expected {shape} "
            f"for the {channels} channels of {owner}"
        )


def check_norm(
    norm: Norm, channels: int, device: torch.device, prefix: str = "", owner: str = "input"
) -> None:
    """Check a "batch" or "running" norm. `prefix` names the module that its operands came from."""
    source, weight, bias, mean, var, counter, momentum, eps = norm[:8]
    check_vectors(BATCH_NORM_NAMES, (weight, bias, mean, var), channels, device, prefix, owner)
    if (mean is None) != (var is None):
        given = "running_mean" if var is None else "running_var"
        raise ValueError(
            f"{prefix}running_mean and {prefix}running_var go together, got only {given}"
        )
    if mean is None and source == "running":
        raise ValueError(f"{prefix}running_mean and {prefix}running_var are needed in eval mode")
    if mean is not None and var is not None and (mean.requires_grad or var.requires_grad):
        raise ValueError(f"{prefix}running_mean and {prefix}running_var must not require grad")
    if not _is_number(eps):
        raise TypeError(f"{prefix}eps must be a number, got {eps!r}")
    if not (eps > 0 if source == "batch" else eps >= 0):
        raise ValueError(f"{prefix}eps must be positive (or 0 in eval mode), got {eps}")
    if momentum is None:
        if source == "batch" and mean is not None and counter is None:
            raise ValueError("momentum=None needs num_batches_tracked, got None")
    elif not _is_number(momentum):
        raise TypeError(f"{prefix}momentum must be a number or None, got {momentum!r}")
    if counter is not None:
        _check_counter(counter, device, prefix, owner)


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real, torch.SymFloat))


def _check_counter(counter: object, device: torch.device, prefix: str, owner: str) -> None:
    name = prefix + "num_batches_tracked"
    if not isinstance(counter, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(counter).__name__}")
    if counter.numel() != 1 or counter.dim() > 1:
        raise ValueError(f"{name} must hold one value, got shape {tuple(counter.shape)}")
    if counter.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int64 or int32, got {counter.dtype}")
    if counter.device.type != "cpu":  # loading an old checkpoint with assign=True leaves it there
        check_device(name, counter, device, owner)


def check_groups(num_groups: object, channels: int) -> None:
    if not isinstance(num_groups, (Integral, torch.SymInt)) or isinstance(num_groups, bool):
        raise TypeError(f"num_groups must be an integer, got {num_groups!r}")
    groups: Any = num_groups
    if groups <= 0 or channels % groups:
        raise ValueError(
            f"num_groups must be positive and divide the {channels} channels of input, got {groups}"
        )


def check_pixels(shape: Sequence[int]) -> None:
    """An instance norm's variance needs two values."""
    if all(side == 1 for side in shape[2:]):
        raise ValueError(
            f"Expected more than 1 spatial element when training, got input of shape {tuple(shape)}"
        )


def check_batch(norm: Norm, shape: Sequence[int], name: str = "input") -> None:
    """A variance needs two values. Across ranks the others may supply the second."""
    if (
        norm.source == "batch"
        and norm.group is None
        and shape[0] == 1
        and norm.num_groups in (0, shape[1])
        and all(side == 1 for side in shape[2:])
    ):
        raise ValueError(
            f"Expected more than 1 value per channel when training, got {name} "
            f"of shape {tuple(shape)}"
        )
