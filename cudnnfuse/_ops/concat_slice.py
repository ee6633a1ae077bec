"""An expression whose result is one input's slice of a concat buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor
from typing_extensions import Self

from .._kernels.layout import MAX_REMEMBERED
from .._kernels.stream import Arguments, Pass, image
from .._planning import Settings
from .._planning.encoding import Fields
from .._planning.problem import VECTOR_BYTES
from .common.op import Tensors
from .pointwise import NAMES, Pointwise, PointwiseOp

MAX_GRADIENTS = 3  # the concatenation's, and those of two other readers


@dataclass(frozen=True, eq=False, kw_only=True)
class ConcatSlice(Pointwise):
    # The gradient arrives as a slice, of which each convolution would make a dense copy.
    forwards_gradient = False

    op: str = "cat"
    dense_copy: bool = False  # forward also writes the result to a tensor of its own

    @property
    def pattern(self) -> str:
        return "+".join(filter(None, (super().pattern, "cat")))

    def own_fields(self) -> Fields:
        return super().own_fields() | ({"dense_copy": True} if self.dense_copy else {})

    def remarks(self) -> list[str]:
        return super().remarks() + ["with a dense copy"] * self.dense_copy

    def forward_passes(self) -> list[Pass]:
        (own,) = super().forward_passes()
        copies = {image("copy", self.result): self.expression} if self.dense_copy else {}
        return [Pass({**own.outputs, **copies}, own.shape, last_use=own.last_use)]

    @lru_cache(MAX_REMEMBERED)  # noqa: B019  The problems are cached for as long anyway.
    def with_gradients(self, count: int) -> Self:
        return self.replace(dense_copy=False, incoming=(self.result,) * count if count > 1 else ())


@lru_cache(MAX_REMEMBERED)
def slice_problem(whole: Pointwise, offset: int, channels: int, dense_copy: bool) -> ConcatSlice:
    """For the slice that starts at that channel, in a new buffer of so many channels."""
    bits = VECTOR_BYTES | (offset | channels) * whole.dtype.itemsize
    values = whole.replace(op="cat", alignment=bits & -bits).values()
    return ConcatSlice(**values, dense_copy=dense_copy)


class ConcatSliceOp(PointwiseOp):
    """Operands: those of the expression, and then the buffer.

    The outputs are the slice, and then an alias for each other reader, of the slice or of the dense
    copy. Backward adds their gradients as it reads them.
    """

    problem: ConcatSlice

    def __init__(
        self, problem: ConcatSlice, settings: Settings, offset: int, are_dense: Sequence[bool]
    ) -> None:
        super().__init__(problem.with_gradients(1 + len(are_dense)), settings)
        self.forward_problem, self.offset, self.are_dense = problem, offset, are_dense

    def forward(self, operands: Tensors) -> Sequence[Tensor]:
        *inputs, buffer = operands
        self._needs = self._needs_of(inputs)
        # With `.data` it is not a view to autograd, so each slice has its own history and version.
        own = buffer.narrow(1, self.offset, self.problem.channels).data
        arguments = dict(zip(NAMES, inputs, strict=False), output=own)
        return own, self.forward_problem.run(self.settings, arguments).get("copy", own)

    def outputs(self, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return results[0], *(results[is_dense].detach() for is_dense in self.are_dense)

    def saved(self, operands: Tensors, results: Sequence[Tensor]) -> Tensors:
        return super().saved(operands, results[:1])

    def _arguments(self, grads: Sequence[Tensor], saved: Tensors) -> Arguments:
        names = map(repr, self.problem.incoming_gradients)
        return super()._arguments(grads, saved) | dict(zip(names, grads, strict=True))

    def gradients(self, results: Tensors, grads: Sequence[Tensor]) -> Tensors:
        return *results, None
