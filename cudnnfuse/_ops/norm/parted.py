"""The norm's passes where its result is only read in parts, as after `chunk` or `split`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._kernels.layout import new_tensor, placed
from ..op import Tensors
from .joined import JoinedOp, aligned_to_pieces
from .problem import Extras, NormBackward, Piece


class PartedOp(JoinedOp):
    """Its results are the outlets' readers alone, each a dense tensor. Nothing is added."""

    def _destinations(self, room: Any) -> tuple[Tensor | None, tuple[Piece, ...]]:
        tensors = [new_tensor(self.problem, shape) for shape in self._result_shapes()]
        return tensors[0], self._as_pieces(tensors)

    def _as_pieces(self, tensors: Tensors) -> tuple[Piece, ...]:
        return tuple(Piece(x, first) for x, (first, _) in zip(tensors, self._spans, strict=True))

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(results[2:])

    def _result_shapes(self) -> list[tuple[int, ...]]:
        return [self._shape_with(count) for _, count in self._spans]

    def dense_backward(self) -> NormBackward:
        return self.problem.backward()

    def _plan_operands(self, problem: NormBackward, grads: Tensors, saved: Tensors) -> Any:
        extras = Extras(saved[-2], saved[-1], self._as_pieces(grads))
        return (grads[0],), *saved[:4], saved[4:-2], None, extras

    def _placed_backward(self, grads: Tensors, saved: Tensors) -> NormBackward:
        return aligned_to_pieces(placed(self.dense_backward(), saved[1]), self._as_pieces(grads))
