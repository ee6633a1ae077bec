"""Random operands for any problem. They leave torch's global random state alone."""

from typing import Any

import torch
from torch import Tensor

from ..._backends.torch import formulas
from ..._problem import Norm, Problem, ReserveLayout, Source
from ..._problem.layout import VECTOR_BYTES
from ..._torch_private import tree_map_only

Operands = tuple[Any, ...]


def laid_out(values: Tensor, problem: Problem) -> Tensor:
    """A copy in the problem's dtype and format, aligned no better than the problem promises."""
    ordered = values.movedim(1, -1) if problem.channels_last else values
    offset = problem.alignment % VECTOR_BYTES // problem.dtype.itemsize
    buffer = values.new_empty(values.numel() + offset, dtype=problem.dtype)
    placed = buffer[offset:].view(ordered.shape).copy_(ordered)
    return placed.movedim(-1, 1) if problem.channels_last else placed


def copied(operands: Operands, problem: Problem) -> Operands:
    """The same values in other memory, aligned alike."""

    def copy(tensor: Tensor) -> Tensor:
        return laid_out(tensor, problem) if tensor.data_ptr() % VECTOR_BYTES else tensor.clone()

    result: Operands = tree_map_only(Tensor, copy, operands)
    return result


class Sampler:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._generator = torch.Generator(problem.device).manual_seed(0)

    def _normal(self, shape: tuple[int, ...], mean: float = 0.0, deviation: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=self._problem.compute_dtype, device=self._problem.device)
        return values.normal_(mean, deviation, generator=self._generator)

    def data(self, shape: tuple[int, ...]) -> Tensor:
        return laid_out(self._normal(shape, 0.5, 2.0), self._problem)

    def vector(self) -> Tensor:
        return self._normal((self._problem.channels,))

    def positive_vector(self) -> Tensor:
        return self.vector().abs() + 0.5

    def norm(self, source: Source, tensor: Tensor | None = None) -> Norm:
        weight = self.positive_vector() * self.vector().sign()
        norm = Norm(source, weight, self.vector(), self.vector())
        if source == "given":
            return norm
        norm = norm._replace(var=self.positive_vector(), eps=1e-5)
        if source == "running":
            return norm
        if tensor is not None and self._problem.stage == "apply":
            mean, var = formulas.mean_and_var(tensor)
            count = torch.full_like(mean, self._problem.per_channel)
            norm = norm._replace(moments=torch.stack([count, mean, var])[None])
        counter = torch.full((), 3, dtype=torch.int64, device=self._problem.device)
        return norm._replace(counter=counter, momentum=0.1)

    def forward(self) -> tuple[Tensor, Tensor | None, tuple[Norm, ...]]:
        problem = self._problem
        input = self.data(problem.shape)
        residual = self.data(problem.shape) if problem.residual else None
        return input, residual, tuple(map(self.norm, problem.sources, (input, residual)))

    def backward(self, forward: Operands, output: Tensor, reserve: Tensor) -> Operands:
        """What autograd would hand to the backward of that forward call."""
        problem = self._problem
        input, residual, norms = forward
        means = None
        if problem.stage == "apply":
            means = self._normal((2 * len(norms), problem.channels), deviation=0.1)
        return (
            tuple(self.data(problem.output_shape) for _ in range(1 + problem.two_gradients)),
            input,
            residual if problem.keeps_residual else None,
            laid_out(output, problem) if problem.gate == "output" else None,
            reserve,
            tuple(map(_as_saved, norms)),
            means,
        )


def _as_saved(norm: Norm) -> Norm:
    mean = norm.mean if norm.source == "given" else None
    return norm._replace(mean=mean, var=None, counter=None, momentum=0.0)


def _blank_reserve(problem: Problem) -> Tensor:
    layout = ReserveLayout(problem)
    reserve = layout.allocate().zero_()
    if window := problem.window:  # the first place that lies in no window's padding
        layout.places(reserve).fill_(window.padding[0] * window.size[1] + window.padding[1])
    return reserve


def sample_operands(problem: Problem) -> Operands:
    """Operands that a plan can run on, for when its results do not matter."""
    sampler = Sampler(problem)
    match problem.routine:
        case "normalize":
            return sampler.forward()
        case "gradient":
            forward = sampler.forward()
            return sampler.backward(forward, forward[0], _blank_reserve(problem))
        case "moments":
            return (sampler.data(problem.shape),)
        case "finalize":
            return sampler.vector(), sampler.positive_vector(), 2, sampler.norm("batch")
        case "finalize_gradient":
            return tuple(sampler.positive_vector() for _ in range(6))
        case "convolve_with_sums":
            window = problem.window
            assert window is not None
            weight = sampler.data((window.filters, problem.channels // window.groups, *window.size))
            return sampler.data(problem.shape), weight.clone(), None
