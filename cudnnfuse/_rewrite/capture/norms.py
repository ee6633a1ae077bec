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
from ..._kernels.layout import is_sliced
from ..._ops import IDENTITY, Norm
from ..._torch_private import BatchNorm, check_input_rank
from ..rules.norms import NOT_PLAIN, reason_to_leave
from . import metadata

STOCK_CODE = (BatchNorm.forward.__code__, nn.SyncBatchNorm.forward.__code__)
FUNCTIONAL_CODE = F.batch_norm.__code__
SAMPLE_FUNCTIONAL_CODE = (F.group_norm.__code__, F.instance_norm.__code__)

Watcher = Callable[[Norm, object, str | None], None]
"""Is called with a norm that lies in no region, its module, and any reason why torch ran it."""


def breaks_the_graph(bn: BatchNorm) -> bool:
    """Torch's forward reads the counter on the host for `momentum=None`, and syncs in Python."""
    is_shared = isinstance(bn, nn.SyncBatchNorm) and process_group(bn) is not None
    return bn.training and (bn.momentum is None or is_shared)


def traceable_forward(self: BatchNorm, input: Tensor) -> Any:
    norms = (read_norm(self),)
    check_input_rank(self, input)
    check_call(input, None, norms, PREFIXES)
    return routing.normalize(input, None, norms, IDENTITY)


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
    else:  # cuDNN's norm saves a copy of a slice, so the caller may go on to change the slice.
        input = input.clone() if is_sliced(input) and torch.is_grad_enabled() else input
        output = routing.normalize(input, None, (norm,), IDENTITY)
        output = output if origin is None else metadata.labelled(output, origin)
    watcher(norm, args[0], reason)
    return output


def _reason_to_leave(input: Tensor, norm: Norm) -> str | None:
    operands = [each for each in (input, *norm[1:5]) if each is not None]
    if not all(type(each) in (Tensor, nn.Parameter) for each in operands):
        return NOT_PLAIN
    if any(each.dtype not in (input.dtype, torch.float32) for each in operands) or (
        input.dtype == torch.float64 and any(each.dtype != input.dtype for each in operands)
    ):
        return "its operands' dtypes do not go together"
    return reason_to_leave(input, norm)
