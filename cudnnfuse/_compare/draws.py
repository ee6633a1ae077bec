"""Gives a run in another precision the random numbers of an earlier run.

The same seed is not enough, because torch's kernels use the generator differently for each dtype.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from .._rewrite.dynamo import DispatchMode
from .._rewrite.replay.operators import DRAWS, base_name


class RecordedDraws(DispatchMode):
    """The first block that it surrounds is recorded, and the second gets the same numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: deque[Tensor] = deque()
        self.is_recording = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), base_name(func.__name__)
        if name not in DRAWS or torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        is_dropout = name == "native_dropout"
        drawn: Tensor = result[1] if is_dropout else result
        if self.is_recording:
            self._draws.append(drawn.to("cpu", copy=True))
        elif self._draws and self._draws[0].shape == drawn.shape:
            drawn.copy_(self._draws.popleft())
            if is_dropout and args[2] is not False:
                result[0].copy_(args[0] * drawn / ((1 - args[1]) or 1))
        return result
