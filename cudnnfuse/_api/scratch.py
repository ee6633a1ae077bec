"""Lets a model run without leaving a trace in its buffers or in the random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy


@contextmanager
def scratch_buffers(model: nn.Module) -> Iterator[None]:
    """Lend the model copies, so that its own buffers are never written."""
    if any(map(is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has lazy modules that are not initialised: call it once first")
    originals = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
    ]
    copies = {id(buffer): buffer.detach().clone() for _, _, buffer in originals}
    try:
        for module, name, buffer in originals:
            setattr(module, name, copies[id(buffer)])
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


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
