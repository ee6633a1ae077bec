"""Lets a model run without leaving a trace in its buffers or in the random generators."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._torch_private import is_plain_tensor


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Afterwards each buffer is the same tensor, with the same values."""
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy modules that are not initialised: call it once first")
    with ExitStack() as undo:
        for buffer in filter(_is_writable, model.buffers()):
            undo.enter_context(_values_kept(buffer))
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)  # a module may rebind its buffer
                if not _is_writable(buffer):
                    setattr(module, name, buffer.clone())
        yield


def _is_writable(buffer: Tensor) -> bool:
    """The others, such as sparse and sharded ones, are swapped for copies."""
    is_packed = buffer.is_nested or buffer.is_quantized
    return is_plain_tensor(buffer) and (buffer.is_cpu or buffer.is_cuda) and not is_packed


@contextmanager
def _values_kept(buffer: Tensor) -> Iterator[None]:
    """In place, because a model may also reach a buffer through a view or a list of its own."""
    alias = buffer.data  # autograd does not see writes to it, and resizing the buffer spares it
    unexpanded = alias[tuple(slice(None if stride else 1) for stride in alias.stride())]
    values = unexpanded.clone()
    try:
        yield
    finally:
        with torch.inference_mode():  # the only mode in which every tensor may be written
            unexpanded.copy_(values)
        if not buffer.is_set_to(alias):
            buffer.data = alias


@contextmanager
def scratch_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(list(gpus), device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
