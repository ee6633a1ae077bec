"""A whole call as one node of TorchDynamo's graph, where the rewrite can recognise and extend it.

The ops are composite: whoever runs or traces that graph sees `normalize` and `update_running`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..._problem import Activation, Norm, Window
from ..._torch_private import group_named
from .fused import fused_norm
from .revision import REVISION

_NORM = (
    "str {0}source, Tensor? {0}weight, Tensor? {0}bias, Tensor({0}m!)? {0}mean, "
    "Tensor({0}v!)? {0}var, Tensor({0}c!)? {0}counter, float? {0}momentum, float {0}eps, "
    "str {0}group"
)
_ARGUMENTS = (
    "Tensor input, Tensor? residual, str activation, float slope, int[] pool, "
    f"{_NORM.format('')}, {_NORM.format('residual_')}"
)
_NO_NORM = ("", None, None, None, None, None, None, 0.0, "")


def pack(
    input: Any, residual: Any, norms: tuple[Norm, ...], activation: Activation, pool: Window | None
) -> tuple[Any, ...]:
    """The ops' arguments. Graph nodes may stand in for tensors."""
    window = [] if pool is None else [*pool.size, *pool.stride, *pool.padding]
    second = _pack_norm(norms[1]) if len(norms) == 2 else _NO_NORM
    name, slope = activation
    return input, residual, name, slope, window, *_pack_norm(norms[0]), *second


def _pack_norm(norm: Norm) -> tuple[Any, ...]:
    source, weight, bias, mean, var, counter, momentum, eps, _, group = norm
    name = "" if group is None else group.group_name
    return source, weight, bias, mean, var, counter, momentum, eps, name


def unpack(
    arguments: Sequence[Any],
) -> tuple[Any, Any, tuple[Norm, ...], Activation, Window | None]:
    input, residual, name, slope, window, *rest = arguments
    norms = tuple(
        Norm(*fields)._replace(group=group_named(group) if group else None)
        for *fields, group in (rest[: len(_NO_NORM)], rest[len(_NO_NORM) :])
        if fields[0]
    )
    pairs = list(zip(window[::2], window[1::2], strict=True))
    pool = Window(pairs[0], pairs[1], pairs[2]) if pairs else None
    return input, residual, norms, Activation(name, slope), pool


_library = torch.library.Library("cudnnfuse", "FRAGMENT")


def _define(name: str, returns: str, twin: bool) -> Any:
    _library.define(f"{name}({_ARGUMENTS}) -> {returns}")
    _library.impl(name, lambda *args: fused_norm(*unpack(args), twin), "CompositeImplicitAutograd")
    return getattr(torch.ops.cudnnfuse, name).default


FUSED_NORM = _define(f"fused_norm_{REVISION:08x}", "Tensor", twin=False)
FUSED_NORM_TWICE = _define(f"fused_norm_twice_{REVISION:08x}", "(Tensor, Tensor)", twin=True)
