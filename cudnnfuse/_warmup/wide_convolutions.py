"""Makes a dry run quick. Most CPUs emulate 16-bit convolutions, many times more slowly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch_private import tree_map_only


@contextmanager
def wide_convolutions() -> Iterator[None]:
    """Compute the CPU's 16-bit convolutions in fp32. Their results keep their dtype and format.

    These are kernels, and so hold for the whole process, because a dispatch mode stops `fuse`.
    """
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in ("convolution", "convolution_backward"):
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, partial(_in_fp32, stock), "CPU", with_keyset=True)
        yield
    finally:
        del library  # which removes its kernels


def _in_fp32(stock: Any, keys: Any, *arguments: Any) -> Any:
    dtype = arguments[0].dtype
    if dtype.itemsize != 2:
        return stock.call_boxed(keys, *arguments)
    results = stock.call_boxed(keys, *tree_map_only(Tensor, Tensor.float, arguments))
    return tree_map_only(Tensor, lambda result: result.to(dtype), results)
