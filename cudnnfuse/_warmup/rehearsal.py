"""Runs one step of a model to learn its problems, and puts back what the step changed."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from .._planning import record
from .._problem import Problem


def rehearse(model: nn.Module, inputs: tuple[Any, ...]) -> list[Problem]:
    """The problem of each launch of a forward pass and, if it has one, of its backward pass."""
    inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    with ExitStack() as stack:
        stack.enter_context(_buffers_kept(model))
        if isinstance(model, nn.parallel.DistributedDataParallel):
            stack.enter_context(model.no_sync())
        plans = stack.enter_context(record())
        _run_backward(model, model(*inputs))
    return [plan._problem for plan in plans]


def fused_twin(model: nn.Module) -> nn.Module:
    """A fused model that shares the parameters, buffers and children of this one."""
    from .._rewrite import fuse  # TorchDynamo is slow to import, and manifests do without it

    return fuse(copy.copy(model))


@contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(list(gpus), device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    if any(map(is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("the model has lazy modules: call it once before warming it up")
    values = [buffer.detach().clone() for _, _, buffer in buffers]
    try:
        yield
    finally:
        for (module, name, buffer), value in zip(buffers, values, strict=True):
            setattr(module, name, buffer)  # a module may rebind its buffer
            if buffer.shape == value.shape:
                buffer.data.copy_(value)  # unseen by autograd, as a batch norm's update is
            else:
                buffer.data = value


def _run_backward(model: nn.Module, result: object) -> None:
    outputs = [tensor for tensor in _tensors_in(result) if tensor.grad_fn is not None]
    if not outputs:
        return
    grads = [torch.ones_like(output) for output in outputs]
    nodes = _nodes_behind(outputs)
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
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


def _tensors_in(result: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif hasattr(leaf, "__dataclass_fields__"):
            yield from _tensors_in([getattr(leaf, name) for name in leaf.__dataclass_fields__])


def _nodes_behind(outputs: list[Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += (parent for parent, _ in node.next_functions)
    return nodes
