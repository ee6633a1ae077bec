"""The way of a captured backward's gradients out of its graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._planning.problem import VECTOR_BYTES
from ..._runtime.batches import FEW, Copier
from .requests import Grads

MAX_JOINED_BYTES = 64 << 10  # of one vector


class Gradients:
    """Made within the capture. A call gives copies, each in its leaf's dtype.

    Most are a norm's two vectors, and each copy costs the host an allocation. So the graph joins
    those, and one copy is cut up again.
    """

    def __init__(self, grads: Grads, leaves: Sequence[Tensor]) -> None:
        vectors: dict[int, Any] = {at: x for at, x in enumerate(grads) if _can_be_joined(x)}
        vectors = vectors if len(vectors) >= FEW else {}
        joined = torch.cat(list(vectors.values())) if vectors else None
        self.in_graph = [*grads, joined]  # the vectors too: autograd may be late to let them go
        self._places, self._sizes = list(vectors), list(map(len, vectors.values()))
        copied = [None if at in vectors else x for at, x in enumerate(self.in_graph)]
        self._copy = Copier(copied, [*leaves, joined], {})

    def __call__(self) -> list[Tensor | None]:
        *grads, joined = self._copy()
        # "Unsafe" pieces are no views: each has a version of its own, as stock's gradients do.
        pieces = joined.unsafe_split_with_sizes(self._sizes) if self._places else ()
        for at, piece in zip(self._places, pieces, strict=True):
            grads[at] = piece
        return grads


def _can_be_joined(grad: Tensor | None) -> bool:
    """No fp32 gradient is found aside. An optimiser's kernels want each one aligned."""
    return (
        grad is not None
        and (grad.dim(), grad.dtype) == (1, torch.float32)
        and 0 < grad.nbytes <= MAX_JOINED_BYTES
        and grad.nbytes % VECTOR_BYTES == 0
    )
