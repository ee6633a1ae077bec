"""Gives a run in another precision the random numbers of an earlier run.

The same seed is not enough, because torch's kernels use the generator differently for each dtype.
"""

from typing import Any

import torch
from torch import Tensor

from .._rewrite.dynamo import DispatchMode
from .._rewrite.replay.operators import DRAWS, base_name


class RecordedDraws(DispatchMode):
    """Records one run's random numbers. After each `rewind`, the next run gets the same ones."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[Tensor] = []
        self._pending: list[Tensor] | None = None  # in reverse order, and None while it records

    def rewind(self) -> None:
        self._pending = self._draws[::-1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), base_name(func.__name__)
        if name not in DRAWS or torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        is_dropout = name == "native_dropout"
        drawn: Tensor = result[1] if is_dropout else result
        if self._pending is None:
            self._draws.append(drawn.to("cpu", copy=True))
        elif self._pending and self._pending[-1].shape == drawn.shape:
            drawn.copy_(self._pending.pop())
            if is_dropout and args[2] is not False:
                result[0].copy_(args[0] * drawn / ((1 - args[1]) or 1))
        return result
