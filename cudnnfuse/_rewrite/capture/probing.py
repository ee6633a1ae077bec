"""Gives a trace's examples the strides that torch's real kernels give.

Torch often finds a fake result by decomposing the operator, and the parts need not choose the
layout that the kernel does. On channels-last data, `roll` and `2 ** x` are two examples.
Dynamo would answer `is_contiguous()` from the wrong strides, and our conversions would restore
them. So unless all its tensors are contiguous, an operator is run once on real tensors of zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from ..._api.scratch import scratch_random_state
from ..._ops.convert import strides_in
from .. import dynamo
from ..ir.nodes import tensors_in
from ..layout.strides import as_traced, is_first, is_last, is_last_for_torch, order_of
from ..replay import operators

# An operator may be run if a CUDA graph may hold it, or if its name starts with one of these.
_ALSO_SAFE = ("fft_", "index_", "max_unpool", "native_batch_norm", "native_group_norm", "rrelu")


def with_real_strides(node: Node, run: Callable[..., Any], operands: Any, result: Any) -> Any:
    """The fake result, or one like it with the real strides.

    `operands` holds the node's fake arguments and keywords, and `run(*operands)` calls it.
    """
    args, kwargs = operands
    inputs = list(tensors_in([*args, *kwargs.values()]))
    if not _needs_probe(node, inputs, list(tensors_in(result))):
        return result
    try:
        with dynamo.outside_the_trace(), torch.no_grad(), scratch_random_state():
            real_args, real_kwargs = _made_real(operands, inputs)
            real = run(real_args, real_kwargs)
    except Exception:  # Zeros may be bad input, as for a division of integers.
        return result
    if real_args and real is real_args[0] and as_traced(real) != as_traced(result):
        return args[0]  # Torch 2.11 predicts a copy for a dropout that is turned off.
    if isinstance(result, Tensor):
        return _restrided(result, real)
    return type(result)([_restrided(*pair) for pair in zip(result, real, strict=True)])


def _needs_probe(node: Node, inputs: list[Tensor], results: list[Tensor]) -> bool:
    if not (inputs and results and _is_safe_to_run(node)):
        return False
    tensors = *inputs, *results
    if not all(map(_is_strided, tensors)) or any(x is y for x in inputs for y in results):
        return False
    if all(order_of(each) == tuple(range(each.dim())) for each in tensors):
        return False
    # Running a convolution or a norm makes cuDNN build a plan that may never be used. So they are
    # run only if their input fits both memory formats or neither, where predictions go wrong.
    name, input = operators.name_of(node), inputs[0]
    if name.startswith("conv"):
        return is_first(input) == is_last(input)
    if name in ("batch_norm", "instance_norm"):
        return input.dim() < 4 or is_first(input) or not is_last_for_torch(input)
    return True


def _is_safe_to_run(node: Node) -> bool:
    """False for an unlisted operator, which may have side effects or trip a device assert."""
    if node.op not in ("call_function", "call_method") or dynamo.is_foreign_operator(node):
        return False
    is_listed = operators.is_ordinary(node) or operators.name_of(node).startswith(_ALSO_SAFE)
    return is_listed and operators.is_torch_call(node)


def _is_strided(tensor: Tensor) -> bool:
    is_plain = dynamo.stands_for_plain_tensor(tensor) and not tensor.is_nested
    return is_plain and tensor.layout == torch.strided and bool(dynamo.usual(tensor.numel()))


def _made_real(operands: Any, inputs: list[Tensor]) -> Any:
    """The operands with zeros for the fake tensors, and numbers for the symbols.

    A tensor that is passed twice stays one tensor, because attention tests `query is key`.
    """
    zeros = {
        id(x): torch.empty_strided(*as_traced(x), dtype=x.dtype, device=x.device).zero_()
        for x in inputs
    }

    def real(value: Any) -> Any:
        is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return value.node.hint if is_symbolic else zeros.get(id(value), value)

    return map_aggregate(operands, real)


def _restrided(fake: Any, real: Any) -> Any:
    if not isinstance(fake, Tensor) or as_traced(fake) == as_traced(real):
        return fake
    if (order := order_of(real)) is None:  # Only dense strides can be rebuilt for symbolic sizes.
        return fake
    strides, (sizes, predicted) = strides_in(order, fake.shape), as_traced(fake)
    axes = zip(sizes, predicted, real.stride(), strict=True)
    if all(size == 1 or own == true for size, own, true in axes):
        # Only size-1 axes differ. A copy would hide that the result may alias an operand.
        return fake.as_strided(fake.shape, strides)
    return fake.new_empty_strided(fake.shape, strides).copy_(fake)
