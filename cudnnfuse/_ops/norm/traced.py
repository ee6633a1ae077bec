"""The norm as a tracer needs it: pure, with the batch's statistics among its results."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._kernels.layout import MAX_REMEMBERED, new_tensor
from ..._planning import Settings
from ..._torch_private import group_named
from ..common import running
from ..common.epilogue import Window
from ..common.op import Tensors
from ..common.operands import Norm
from .call import Call, describe, traced_problem
from .outputs import NormOutputs
from .passes import NormOp
from .problem import NormForward, Saved, Shift


class PureNorm(NamedTuple):
    """Tensors: the input, the residual, each norm's weight, bias, mean and variance, the shifts,
    and then `Call.extra_operands` if the problem takes them.
    """

    dtype: str
    channels_last: bool
    has_residual: bool
    activation: Sequence[Any]
    pool: Sequence[Any] | None
    norms: Sequence[Any]  # the source, eps and group's name of each
    needs_gradient: Sequence[bool] = ()  # as in `NormOp`
    sample_scale: bool = False
    post_add: bool = False
    learned_slope: bool = False
    input_activation: Sequence[Any] = IDENTITY
    pool_input: bool = False
    num_groups: int = 0
    sample_affine: bool = False
    shifts: Sequence[Any] = ()
    reports_statistics: bool = True  # for a group or instance norm that takes further launches

    @classmethod
    def of(cls, op: NormOp, operands: Tensors) -> tuple["PureNorm", Tensors]:
        tensors, problem, epilogue = list(operands[:2]), op.problem, op.problem.epilogue
        needs_gradient = [tensor is not None and tensor.requires_grad for tensor in tensors]
        for norm in op.norms:
            buffers = (None, None) if norm.source == "batch" else (norm.mean, norm.var)
            tensors += norm.weight, norm.bias, *buffers
        tensors += op.norms[0].shifts
        return cls(
            str(problem.dtype).removeprefix("torch."),
            problem.channels_last,
            epilogue.adds,
            epilogue.activation,
            epilogue.pool,
            [(n.source, float(n.eps), n.group and n.group.group_name) for n in op.norms],
            needs_gradient if op.is_synchronised else (),
            epilogue.sample_scale,
            epilogue.post_add,
            epilogue.learned_slope,
            problem.input_activation,
            problem.keeps_pool_input,
            int(problem.num_groups),
            problem.sample_affine,
            problem.shifts,
            not problem.num_groups or any(norm.mean is not None for norm in op.norms),
        ), [*tensors, *(operands[-3:] if problem.takes_extra_operands else ())]

    def _norms(self, vectors: Tensors = (None,) * 8) -> tuple[Norm, ...]:
        norms: Any = zip(self.norms, (vectors[:4], vectors[4:8]), strict=False)
        return tuple(
            Norm(
                source, weight, bias, mean, var, None, 1.0, eps, None, group and group_named(group)
            )._replace(num_groups=self.num_groups)
            for (source, eps, group), (weight, bias, mean, var) in norms
        )

    def _fusion(self) -> tuple[Activation, Window | None, bool]:
        pool = None if self.pool is None else Window(*self.pool)
        return Activation(*self.activation), pool, self.channels_last

    def _problem(self, input: Tensor) -> NormForward:
        plain = traced_problem(input, self.has_residual, self._norms(), *self._fusion())
        return self._extended(plain)

    def _extended(self, plain: NormForward) -> NormForward:
        epilogue = plain.epilogue._replace(
            residual=None if self.post_add else plain.epilogue.residual,
            sample_scale=self.sample_scale,
            post_add=self.post_add,
            learned_slope=self.learned_slope,
        )
        activation, extra_outputs = Activation(*self.input_activation), int(self.pool_input)
        return plain.replace(
            epilogue=epilogue,
            input_activation=activation,
            extra_outputs=extra_outputs,
            sample_affine=self.sample_affine,
            shifts=tuple(Shift(*shift) for shift in self.shifts),
        )

    def forward(self, tensors: Tensors, settings: Settings) -> list[Tensor]:
        """`NormOp`'s results. Third among them is (norms, 2, C): means and unbiased variances."""
        input, norms = tensors[0].to(getattr(torch, self.dtype)), self._norms(tensors[2:])
        statistics = self._new_statistics(input).fill_(running.NO_BATCH)
        if self.reports_statistics:
            norms = tuple(
                running.with_stand_in(norm, statistics[index]) if norm.source == "batch" else norm
                for index, norm in enumerate(norms)
            )
        if self.shifts:
            shifts = tensors[2 + 4 * len(norms) :][: len(self.shifts)]
            norms = norms[0]._replace(shifts=tuple(shifts)), *norms[1:]
        activation, pool, channels_last = self._fusion()
        call = Call(input, tensors[1], norms, activation, pool)
        (problem, is_plain), call = describe(call, channels_last)
        problem, outputs = _extended(self, problem), NormOutputs(pool_input=self.pool_input)
        op = NormOp(problem, settings, norms, outputs, is_plain=is_plain)
        results = op.forward((call.input, call.residual, *tensors[-3:]))
        return [*results[:2], statistics, *results[2:]]

    def _new_statistics(self, input: Tensor) -> Tensor:
        shape = len(self.norms), 2, input.shape[1] if self.reports_statistics else 0
        return input.new_empty(shape, dtype=torch.promote_types(input.dtype, torch.float32))

    def empty_forward(self, tensors: Tensors) -> list[Tensor]:
        problem = self._problem(tensors[0])
        output = new_tensor(problem, problem.output_shape)
        statistics = self._new_statistics(output)
        counts = [statistics.new_empty(()) for _, _, group in self.norms if group]
        skips = [new_tensor(problem, problem.shape) for _ in range(problem.extra_outputs)]
        return [output, problem.reserve.allocate(), statistics, *counts, *skips]

    def backward(self, grads: Tensors, saved: Tensors, settings: Settings) -> list[Tensor]:
        input = Saved(*saved).input
        problem = _forward_problem(self, input.shape, input.device)
        op = NormOp(problem, settings, self._norms(), NormOutputs(pool_input=self.pool_input))
        op.needs_gradient = self.needs_gradient
        return op.backward(grads, saved)

    def empty_backward(self, grads: Tensors, saved: Tensors) -> list[Tensor]:
        two_gradients = len(grads) == 2 and not self.pool_input
        problem = self._problem(Saved(*saved).input).backward(two_gradients)
        tensors = [new_tensor(problem, problem.shape) for _ in range(problem.tensor_gradients)]
        vectors = problem.vector_gradients
        return tensors + [grads[0].new_empty(shape, dtype=dtype) for shape, dtype in vectors]


_extended = lru_cache(MAX_REMEMBERED)(PureNorm._extended)


@lru_cache(MAX_REMEMBERED)
def _forward_problem(pure: PureNorm, shape: torch.Size, device: torch.device) -> NormForward:
    input = torch.empty(shape, dtype=getattr(torch, pure.dtype), device="meta")
    return pure._problem(input).replace(device=device)
