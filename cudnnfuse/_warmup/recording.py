"""Runs one step of a model to learn its problems, leaving its buffers and gradients alone."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._api.scratch import scratch_buffers
from .._autograd import history
from .._ops.conv import choice
from .._planning import Problem, current_settings, record, use_backend
from .._torch_private import tree_leaves, tree_map_only


def record_step(model: nn.Module, inputs: tuple[Any, ...]) -> list[Problem[Any]]:
    """The problem of each launch of a forward pass and, if it has one, of its backward pass."""
    inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    with ExitStack() as stack:
        stack.enter_context(scratch_buffers(model))
        if isinstance(model, nn.parallel.DistributedDataParallel):
            stack.enter_context(model.no_sync())
        plans = stack.enter_context(record())
        _run_backward(model, model(*inputs))
    return [plan._problem for plan in plans]


def record_fused_step(
    model: nn.Module, inputs: tuple[Any, ...], convolutions: Mapping[Any, Any] | None = None
) -> list[Problem[Any]]:
    """The same under `fuse`, which leaves no trace. See `fused_for_now` for `convolutions`."""
    from .._rewrite import fused_for_now  # Dynamo is slow to import, and manifests do without it

    with fused_for_now(model, convolutions or {}):
        return record_step(model, inputs)


@contextmanager
def listing_convolutions(is_wanted: bool) -> Iterator[list[Any]]:
    """Collects the passes of bare convolutions, which have no plan until they are tuned.

    The block ignores tuned choices, so that it also runs whatever torch's call needs. And with
    other settings than the job's, it replays none of the job's CUDA graphs.
    """
    if is_wanted:
        untuned = use_backend(current_settings().backend, tuned=False)
        with untuned, choice.listings.holding([]) as problems:
            yield problems
    else:
        yield []


def _run_backward(model: nn.Module, result: object) -> None:
    outputs = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
    if not outputs:
        return
    grads = [torch.ones_like(output) for output in outputs]
    nodes = history.nodes_behind(outputs)
    leaves = history.leaves_of(nodes)
    # grad() runs no accumulation hook, where an optimizer may sit. Reentrant checkpoints refuse it.
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        torch.autograd.grad(outputs, leaves, grads, allow_unused=True)
        return
    earlier = {leaf: leaf.grad for leaf in (*leaves, *model.parameters())}
    try:
        for leaf in earlier:
            leaf.grad = None
        torch.autograd.backward(outputs, grads)
    finally:
        for leaf, grad in earlier.items():
            leaf.grad = grad


def tensors_in(result: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif hasattr(leaf, "__dataclass_fields__"):
            yield from tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])
