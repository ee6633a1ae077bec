"""Makes a dry run quick. Most CPUs emulate 16-bit convolutions, over ten times more slowly."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


class WideConvolutions(TorchDispatchMode):
    """Computes 16-bit convolutions in fp32. Their results keep their dtype and format."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else Dynamo captures nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _CONVOLUTIONS or args[0].dtype.itemsize != 2:
            return func(*args, **kwargs or {})
        results = func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {})
        return tree_map_only(Tensor, lambda result: result.to(args[0].dtype), results)
