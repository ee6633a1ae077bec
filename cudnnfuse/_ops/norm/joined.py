"""The norm's passes where paths part and meet: further steps, and a result for each reader."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._kernels.layout import P, check_operand, fitted, fitted_vector, gap_of, new_tensor, placed
from ..._planning import Settings, prepare
from ..._planning.problem import VECTOR_BYTES
from .. import running
from ..epilogue import Epilogue, Steps
from ..memo import Memo
from ..op import Tensors
from ..operands import Norm
from . import reference
from .passes import NormOp
from .problem import Extras, NormBackward, NormForward, Piece

Span = tuple[int, int]
"""A first channel, and how many there are."""


class Outlets(NamedTuple):
    """The results, each of which gets a gradient of its own. Nobody may change or hook one.

    The first is the output. Then comes one for each span of `readers`, or a pool's input. With a
    `place`, the first full-size result lies from that channel on in the *room* of a concatenation,
    and the readers get a dense copy. If it `is_parted` there is no output, and the spans cut the
    channels up in order.
    """

    readers: tuple[Span, ...] = ()
    place: int | None = None
    is_parted: bool = False

    @property
    def copied(self) -> Span:
        first = min(first for first, _ in self.readers)
        return first, max(map(sum, self.readers)) - first


NO_OUTLETS = Outlets()


def step_vectors(steps: Steps, input: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The scale and the slopes, as plans take them. Differentiable."""
    dtype, (scale, _, slopes) = torch.promote_types(input.dtype, torch.float32), steps
    if scale is not None:  # a copy, since torch saves it only if the norm needs a gradient
        scale = scale.flatten().to(dtype, copy=True)
        check_operand("the scale for each sample", scale, input.shape[:1], input.device)
    if slopes is not None:
        slopes = slopes.flatten()
        slopes = slopes.expand(input.shape[1]) if slopes.shape[0] == 1 else slopes
        check_operand("the PReLU's weight", slopes, input.shape[1:2], input.device)
        slopes = slopes.to(dtype).contiguous()
    return scale, slopes


def _aligned_to(problem: P, offsets: Sequence[int]) -> P:
    """`offsets` are in bytes."""
    bits = problem.alignment
    for offset in offsets:
        bits |= offset
    return problem.replace(alignment=bits & -bits)


def aligned_to_pieces(problem: P, pieces: Sequence[Piece]) -> P:
    for tensor, first in pieces:
        edges = first, tensor.shape[1], gap_of(tensor.shape, tensor.stride()) or 0
        offsets = [edge * tensor.itemsize for edge in edges]
        problem = _aligned_to(problem, [tensor.data_ptr(), *offsets])
    return problem


def joined_problem(
    plain: NormForward, epilogue: Epilogue, outlets: Outlets, room_channels: int
) -> NormForward:
    """From the problem of the same tensors with no steps and one result."""
    if outlets.is_parted:
        problem = plain.replace(epilogue=epilogue, parts=len(outlets.readers))
        return _aligned_to(problem, [sum(span) * plain.dtype.itemsize for span in outlets.readers])
    in_room = outlets.place is not None
    copies = in_room and bool(outlets.readers)
    pieces = int(copies or epilogue.pool is not None)
    pitched = plain.pitched or in_room
    problem = plain.replace(epilogue=epilogue, pieces=pieces, cat=in_room, pitched=pitched)
    edges = [outlets.place or 0, room_channels, *(outlets.copied if copies else ())]
    return _aligned_to(problem, [edge * problem.dtype.itemsize for edge in edges])


_backward_problems: Memo[NormBackward] = Memo()


class JoinedOp(NormOp):
    """Operands: `NormOp`'s, the two of `step_vectors`, and the room. No norm is synchronised.

    Backward reads no result that lies in the room, so the concatenation is free to be changed.
    """

    def __init__(
        self,
        problem: NormForward,
        settings: Settings,
        norms: tuple[Norm, ...],
        outlets: Outlets = NO_OUTLETS,
        undisturbed: bool = False,
        is_plain: bool = False,
    ) -> None:
        super().__init__(problem, settings, norms, False, undisturbed, is_plain)
        self.outlets = outlets

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        problem, norms, (scale, slopes, room) = self.problem, self.norms, operands[-3:]
        out, pieces = self._destinations(room)
        is_ready = self.is_plain and running.can_move_in_a_plan(norms)
        ready = (
            nullcontext(norms) if is_ready else running.prepared(norms, problem, not problem.numel)
        )
        with ready as norms:
            if problem.stage == "apply":
                norms = tuple(map(self._measured, norms, operands))
            run, extras = prepare(problem, self.settings).run, Extras(scale, slopes, pieces)
            results = run(operands[0], operands[1], norms, extras, out=out)
        return *results, *(piece.tensor for piece in pieces)

    def _destinations(self, room: Any) -> tuple[Tensor | None, tuple[Piece, ...]]:
        problem, place = self.problem, self.outlets.place
        # Not a view, to autograd: each slice of the room has its own history and version.
        own = None if place is None else room.narrow(1, place, problem.channels).data
        if problem.skips_pool:
            return None, (Piece(new_tensor(problem, problem.shape) if own is None else own),)
        if not problem.pieces:
            return own, ()
        first, channels = self.outlets.copied
        return own, (Piece(new_tensor(problem, self._shape_with(channels)), first),)

    def _shape_with(self, channels: int) -> tuple[int, ...]:
        return self.problem.shape[0], channels, *self.problem.shape[2:]

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        output, copy, readers = results[0], results[-1], self.outlets.readers
        if self.problem.skips_pool:
            return output, copy
        if not self.problem.pieces:
            return output, *(output.detach() for _ in readers)
        start = self.outlets.copied[0]
        return output, *(copy.narrow(1, first - start, count).data for first, count in readers)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return *super().saved(operands, results), *operands[-3:-1]

    @property
    def _spans(self) -> tuple[Span, ...]:
        """Of the results after the first."""
        return ((0, self.problem.channels),) if self.problem.skips_pool else self.outlets.readers

    def _result_shapes(self) -> list[tuple[int, ...]]:
        return [self.problem.output_shape, *(self._shape_with(count) for _, count in self._spans)]

    def completed(self, grads: Tensors, saved: Tensors) -> Sequence[Tensor]:
        if all(grad is None for grad in grads):
            return []
        return [
            new_tensor(self.problem, shape).zero_() if grad is None else grad
            for grad, shape in zip(grads, self._result_shapes(), strict=True)
        ]

    def dense_backward(self) -> NormBackward:
        """Two whole gradients need no pieces, and can have any memory format."""
        problem, spans = self.problem, self._spans
        are_twins = spans == ((0, problem.channels),) and not problem.skips_pool
        return problem.backward(are_twins).replace(pieces=0 if are_twins else len(spans))

    def _plan_operands(self, problem: NormBackward, grads: Tensors, saved: Tensors) -> Any:
        whole = 1 + problem.two_gradients
        pieces = tuple(
            Piece(x, span[0]) for x, span in zip(grads[whole:], self._spans, strict=False)
        )
        extras = Extras(saved[-2], saved[-1], pieces)
        return tuple(grads[:whole]), *saved[:4], saved[4:-2], None, extras

    def backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        key, data = (self.problem.key, self._spans), (*grads, *saved[1:4])
        others = saved[0], *saved[4:]
        problem = _backward_problems.get(key, data, others)
        if problem is None or saved[0].data_ptr() % VECTOR_BYTES:
            given, (grads, saved) = (*grads, *saved), self._fitted(grads, saved)
            if any(map(operator.is_not, given, (*grads, *saved))):
                return self.backward(grads, saved)
            problem = self._placed_backward(grads, saved)
            _backward_problems.put(key, data, others, problem)
        return prepare(problem, self.settings).run(*self._plan_operands(problem, grads, saved))

    def _placed_backward(self, grads: Tensors, saved: Tensors) -> NormBackward:
        problem = self.dense_backward()
        whole, *_, extras = self._plan_operands(problem, grads, saved)
        return aligned_to_pieces(placed(problem, *whole, *saved[1:4]), extras.pieces)

    def _fitted(self, grads: Sequence[Tensor], saved: Tensors) -> tuple[list[Tensor], Tensors]:
        problem, (*others, scale, slopes) = self.problem, saved
        if scale is not None:
            check_operand("the scale for each sample", scale, problem.shape[:1], problem.device)
            scale = scale.to(problem.compute_dtype).contiguous()
        return [
            fitted("the gradient", grad, problem, shape)
            for grad, shape in zip(grads, self._result_shapes(), strict=False)
        ], (*super()._fitted((), others)[1], scale, fitted_vector("slopes", slopes, problem))

    def reference_backward(self, grads: Sequence[Tensor], saved: Tensors) -> list[Tensor]:
        problem, (_, saved) = self.dense_backward(), self._fitted((), saved)
        operands = self._plan_operands(problem, grads, saved)
        return reference.gradient(problem, *operands, norms=self.norms)

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        if self.problem.epilogue.learned_slope:
            return *super().gradients(results[:-1], grads), None, results[-1], None
        return *super().gradients(results, grads), None, None, None
