"""What the ops' cuDNN plans share: per-channel vectors as cuDNN needs them."""

from typing import Any

from torch import Tensor

from ..._kernels.layout import new_vector
from ..._planning import Problem
from ..._runtime.cudnn.engines import Operands
from .operands import Norm
from .running import writable


def aligned(problem: Problem[Any], vector: Tensor | None, default: float = 0.0) -> Tensor:
    """The vector on a 16-byte boundary, or one filled with the default if it is absent."""
    if vector is None:
        return new_vector(problem).fill_(default)
    return vector.clone() if vector.data_ptr() % 16 else vector


class Buffers:
    """A norm's running buffers for the length of one execution, which updates them in place."""

    def __init__(self, problem: Problem[Any], norm: Norm) -> None:
        self._norm = norm
        self._mean, self._var = aligned(problem, norm.mean), aligned(problem, norm.var)

    def operands(self, suffix: object = "") -> Operands:
        vectors = {"mean": self._mean, "var": self._var}
        return {
            f"{age}_{name}{suffix}": vectors[name] for age in ("old", "new") for name in vectors
        }

    def commit(self) -> None:
        for buffer, updated in ((self._norm.mean, self._mean), (self._norm.var, self._var)):
            if buffer is not None and buffer is not updated:
                writable(buffer).copy_(updated)
        if self._norm.counter is not None:
            self._norm.counter.add_(1)
