"""Checks what these ops are handed, and makes it fit their plans."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import check_operand, fitted, gap_of, new_tensor
from .. import running
from ..op import Op, Tensors
from ..operands import Norm
from .problem import MapProblem, NormedProblem

_ABSENT = torch.empty(0, device="cpu")


def as_rows(name: str, tensor: Any, problem: MapProblem[Any], shape: Sequence[int] = ()) -> Any:
    """The tensor, if there is one, with each of its rows on the boundary of a vector."""
    tensor = fitted(name, tensor, problem, shape)
    if tensor is None:
        return None
    gap_bytes = (gap_of(tensor.shape, tensor.stride()) or 0) * tensor.itemsize
    is_aligned = (tensor.data_ptr() | gap_bytes) % (problem.lanes * tensor.itemsize) == 0
    return tensor if is_aligned else new_tensor(problem, tensor.shape).copy_(tensor)


def as_table(name: str, tensor: Any, problem: MapProblem[Any], *shape: int) -> Any:
    """The tensor, if there is one, contiguous and in the compute dtype."""
    if tensor is None:
        return None
    check_operand(name, tensor, shape, problem.device)
    return tensor.to(problem.compute_dtype).contiguous()


def per_map(name: str, tensor: Tensor, problem: MapProblem[Any]) -> Tensor:
    """One value for each channel of each sample, contiguous and in the data's dtype."""
    check_operand(name, tensor, problem.shape[:2], problem.device)
    return tensor.to(problem.dtype).contiguous()


def ready(norm: Norm, problem: NormedProblem[Any]) -> AbstractContextManager[tuple[Norm, ...]]:
    """`running.prepared`, skipped where it has nothing to do."""
    norms = (norm,)
    is_ready = running.are_plain(norms, problem) and running.can_move_in_a_plan(norms)
    return nullcontext(norms) if is_ready else running.prepared(norms, problem)


def parameter_gradients(norm: Norm, weight_grad: Any, bias_grad: Any) -> tuple[Any, Any]:
    return None if norm.weight is None else weight_grad, None if norm.bias is None else bias_grad


class LinkedOp(Op):
    """An op with outputs that only link it to the next, any of which may get no gradient."""

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        marked = [_ABSENT if grad is None else grad for grad in grads]
        return marked if any(grad is not None for grad in grads) else []

    @staticmethod
    def unmarked(grads: Sequence[Tensor]) -> list[Any]:
        return [None if grad is _ABSENT else grad for grad in grads]
