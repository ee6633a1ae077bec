"""Other people's code around a call, which changes no value but how the call must run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class DropsGradient(torch.autograd.Function):
    """Backward returns no gradient, as that of a `_foreach` op does for an unused output."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class WatchesOps(TorchDispatchMode):
    """Under any such mode, calls run as registered ops."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})
