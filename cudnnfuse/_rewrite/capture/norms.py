"""Torch's own batch norms: in a form that Dynamo can trace, and run by themselves."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._api import routing
from ..._api.functional import check_call
from ..._api.modules import PREFIXES, process_group, read_norm
from ..._kernels.layout import is_dense_channels_last, is_sliced
from ..._ops import IDENTITY, Norm
from ..._torch_private import BatchNorm, check_input_rank, is_plain_tensor
from ..rules.norms import (
    MIXED_DTYPES,
    NOT_PLAIN,
    UPDATES_AN_OPERAND,
    may_change_batch_norm_strides,
    mixes_dtypes,
    reason_to_leave,
)
from . import metadata

STOCK_CODE = (BatchNorm.forward.__code__, nn.SyncBatchNorm.forward.__code__)
FUNCTIONAL_CODE = F.batch_norm.__code__
SAMPLE_FUNCTIONAL_CODE = (F.group_norm.__code__, F.instance_norm.__code__)

Watcher = Callable[[Norm, object, str | None], None]
"""Is called with a norm that lies in no region, its module, and any reason why torch ran it."""


def breaks_the_graph(bn: BatchNorm) -> bool:
    """Torch's forward reads the counter on the host for `momentum=None`, and syncs in Python."""
    is_synchronised = isinstance(bn, nn.SyncBatchNorm) and process_group(bn) is not None
    return bn.training and (bn.momentum is None or is_synchronised)


def traceable_forward(bn: BatchNorm, input: object) -> Callable[..., Any] | None:
    """The function that Dynamo traces in place of the module's forward, for this example input.

    None if the norm must be left to torch, because fusing could change its result or its errors.
    """
    if not isinstance(input, Tensor) or input.dim() < 2:
        return _forward  # It raises the module's error.
    if mixes_dtypes(input, norm := read_norm(bn)) or _updates_a_parameter(norm):
        return None
    if norm.group is None and may_change_batch_norm_strides(input):
        return None
    if (copy := _copy_before(input, norm)) is None:
        return _forward
    return _on_clone if copy is Tensor.clone else _on_contiguous


def _updates_a_parameter(norm: Norm) -> bool:
    """True if the weight or bias has the address of a running statistic that the norm updates."""
    learned, updated = (
        {x.data_ptr() for x in pair if x is not None and is_plain_tensor(x)}
        for pair in ((norm.weight, norm.bias), (norm.mean, norm.var))
    )
    return norm.source == "batch" and not learned.isdisjoint(updated - {0})


def _copy_before(input: Tensor, norm: Norm) -> Callable[[Tensor], Tensor] | None:
    """How stock copies an input that our plans could read in place.

    It saves the copy, so the program may go on to change the input. A synchronised norm's result
    also has the copy's strides.
    """
    if norm.group is not None:
        is_dense = input.is_contiguous() or (input.dim() > 3 and is_dense_channels_last(input))
        return None if is_dense else Tensor.contiguous
    return Tensor.clone if torch.is_grad_enabled() and is_sliced(input) else None


def _forward(self: BatchNorm, input: Tensor) -> Any:
    norms = (read_norm(self),)
    check_input_rank(self, input)
    check_call(input, None, norms, PREFIXES)
    return routing.normalize(input, None, norms, IDENTITY)


def _on_contiguous(self: BatchNorm, input: Tensor) -> Any:
    return _forward(self, input.contiguous())


def _on_clone(self: BatchNorm, input: Tensor) -> Any:
    return _forward(self, input.clone())


def run_alone(
    function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], watcher: Watcher
) -> Any:
    """A call of a norm's stock `forward`, or of `F.batch_norm` with all its arguments."""
    if function.__code__ is FUNCTIONAL_CODE:
        input, mean, var, weight, bias, training, momentum, eps = args
        norm = Norm(
            "batch" if training else "running", weight, bias, mean, var, None, momentum, eps
        )
    else:
        if len(args) + len(kwargs) != 2 or not kwargs.keys() <= {"input"}:
            return function(*args, **kwargs)
        bn, input = *args, *kwargs.values()
        check_input_rank(bn, input)
        norm = read_norm(bn)
    origin = input if metadata.is_carried_by(input) else None
    input = input if origin is None else metadata.plain(input)
    reason = _reason_to_leave(input, norm)
    if reason:
        output = function(*args, **kwargs)
    else:
        if copy := _copy_before(input, norm):
            input = copy(input)
        output = routing.normalize(input, None, (norm,), IDENTITY)
        output = output if origin is None else metadata.labelled(output, origin)
    watcher(norm, args[0], reason)
    return output


def _reason_to_leave(input: Tensor, norm: Norm) -> str | None:
    operands = [each for each in (input, *norm[1:5]) if each is not None]
    if not all(type(each) in (Tensor, nn.Parameter) for each in operands):
        return NOT_PLAIN
    if _updates_a_parameter(norm):
        return UPDATES_AN_OPERAND
    return MIXED_DTYPES if mixes_dtypes(input, norm) else reason_to_leave(input, norm)
