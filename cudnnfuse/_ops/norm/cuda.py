"""The norm's plans on the project's kernels: allocations and one launch."""

# Each new size defines the functions of its plans anew, and would evaluate their annotations.
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ..._kernels.layout import gap_of, strides_of
from ..._kernels.norm import sum_rows
from ..._kernels.norm.geometry import Geometry, Schedule
from ..._kernels.norm.schedules import alternatives, default_schedule
from ..._kernels.norm.structs import MAX_RANGES, MAX_SHIFTS, operand_packer
from ..._kernels.structs import NO_NORM, divider
from ..._runtime.cuda import driver
from ..._runtime.cuda.structs import addresses
from ..._runtime.plan import BuildOptions, Knobs, Plan, Run
from ..common.cuda import pack_norm
from ..common.operands import Norm
from .copies import copying_slices_on_a_miss
from .problem import (
    NO_EXTRAS,
    Extras,
    Gradient,
    Normalize,
    NormBackward,
    NormForward,
    NormProblem,
    Saved,
)
from .variant import tiling_of, variant_for, work_of


class Launchable:
    """The forward or the backward kernel, under one schedule."""

    def __init__(self, problem: NormProblem[Any], options: BuildOptions) -> None:
        self.gpu = gpu = driver.gpu(problem.device)
        self._work, self._limits = work, limits = work_of(problem), _limits(problem, options)
        knobs = options.knobs
        self.schedule = schedule = Schedule.of(knobs) if knobs else default_schedule(work, limits)
        geometry = Geometry(work, schedule, limits)
        self._kernel = kernel = gpu.kernel(variant_for(problem), problem)
        has_extras = problem.has_extras or problem.num_groups > 0
        self._packer = packer = operand_packer(problem.direction, has_extras)
        self._workspace_bytes = geometry.grid.workspace_bytes

        def in_two_launches() -> driver.Launch:
            split = Geometry(work, schedule._replace(barrier="launch"), limits)
            return gpu.launcher(kernel, split.grid, split.launches(), packer)

        constants = geometry.launches()
        self.launch = gpu.launcher(kernel, geometry.grid, constants, packer, in_two_launches)

    @cached_property
    def recomputation(self) -> driver.Launch:
        barrier: Any = "none" if self.schedule.barrier == "none" else "launch"
        schedule = self.schedule._replace(barrier=barrier, shared_kb=0)
        apart = Geometry(self._work, schedule, self._limits)
        return self.gpu.launcher(self._kernel, apart.grid, [apart.recomputation()], self._packer)

    def plan(self, run: Run, more_bytes: int = 0) -> Plan[Run]:
        workspace_bytes = self._workspace_bytes + more_bytes
        return Plan(self.gpu.selected(run), workspace_bytes, self._kernel.from_disk)


def _limits(problem: NormProblem[Any], options: BuildOptions) -> driver.Limits:
    limits = driver.gpu(problem.device).limits
    return limits._replace(
        sms=max(limits.sms - options.spare_sms, 1),
        cooperative=limits.cooperative and options.cooperative,
    )


def candidates(problem: NormProblem[Any], options: BuildOptions) -> list[Knobs]:
    return [each.knobs() for each in alternatives(work_of(problem), _limits(problem, options))]


def image_of(problem: NormProblem[Any]) -> tuple[int, ...]:
    if problem.epilogue.pool is None:
        return (0,) * 5
    return problem.reserve.taps_offset, *problem.shape[2:], *problem.output_shape[2:]


def gaps_of(*tensors: Tensor | None) -> list[int]:
    """For each tensor, the bytes between one pixel's last channel and the next pixel."""
    return [0 if x is None else (gap_of(x.shape, x.stride()) or 0) * x.itemsize for x in tensors]


def _extras_packer(
    problem: NormProblem[Any],
) -> Callable[[Extras, Sequence[Tensor]], Sequence[int]]:
    """Its second argument is the shifts, or in backward the partial sums of their gradient."""
    if not (problem.has_extras or problem.num_groups):
        return lambda extras, shifts: ()
    sample_rows = tiling_of(problem).rows // (1 if problem.num_groups else problem.shape[0])
    divisors = sample_rows, problem.shape[-1]
    kinds = [(per_sample * problem.channels, is_16_bit) for per_sample, is_16_bit in problem.shifts]
    rest = [0] * 4 * (MAX_RANGES - problem.extra_outputs - problem.splits)
    rest += (number for divisor in divisors for number in (divisor, *divider(divisor)))
    rest.append(problem.sample_affine * problem.channels)

    def pack(extras: Extras, shifts: Sequence[Tensor]) -> list[int]:
        values = addresses(extras.sample_scale, extras.slopes, extras.sum)
        for tensor, first in extras.ranges:
            channels, (gap,) = tensor.shape[1], gaps_of(tensor)
            values += tensor.data_ptr(), channels * tensor.itemsize + gap, first, channels
        values += rest
        for shift, kind in zip(shifts, kinds, strict=False):
            values += shift.data_ptr(), *kind
        return values + [0, 0, 0] * (MAX_SHIFTS - len(shifts))

    return pack


@copying_slices_on_a_miss
def forward(problem: NormForward, options: BuildOptions) -> Plan[Normalize]:
    kernel, shape, dtype = Launchable(problem, options), problem.output_shape, problem.dtype
    empty, launch, pitched = kernel.gpu.empty, kernel.launch, problem.pitched
    strides, image = strides_of(problem, shape), image_of(problem)
    reserve_shape, pack_extras = (problem.reserve_bytes,), _extras_packer(problem)

    def run(
        input: Tensor,
        residual: Tensor | None,
        norms: tuple[Norm, ...],
        extras: Extras = NO_EXTRAS,
        *,
        out: Tensor | None = None,
        statistics: Tensor | None = None,  # the reserve of the same call, which is being repeated
    ) -> tuple[Tensor, Tensor]:
        if problem.splits:  # there is no whole result
            out = extras.ranges[0].tensor
        output = empty(shape, strides, dtype) if out is None else out
        reserve = empty(reserve_shape, (1,), torch.uint8) if statistics is None else statistics
        (launch if statistics is None else kernel.recomputation)(
            input.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            output.data_ptr(),
            reserve.data_ptr(),
            *pack_norm(norms[0]),
            *(pack_norm(norms[1]) if len(norms) == 2 else NO_NORM),
            *image,
            *(gaps_of(input, residual, out) if pitched else (0, 0, 0)),
            *pack_extras(extras, norms[0].shifts),
        )
        return output, reserve

    return kernel.plan(run)


@copying_slices_on_a_miss
def backward(problem: NormBackward, options: BuildOptions) -> Plan[Gradient]:
    kernel, shape, dtype = Launchable(problem, options), problem.shape, problem.dtype
    empty, launch, pitched = kernel.gpu.empty, kernel.launch, problem.pitched
    tensors, vectors = problem.tensor_gradients, len(problem.vector_gradients) - len(problem.shifts)
    allocations = [(shape, strides_of(problem, shape), dtype)] * tensors
    finish = None
    if problem.num_groups:
        finish = _SampleSums(problem, kernel)
        allocations += finish.partial_sums
    else:
        allocations += [((problem.channels,), (1,), torch.float32)] * vectors
    no_tensors, rest = (0,) * (2 - tensors), (0,) * (4 - vectors) + image_of(problem)
    first_shift = tensors + vectors
    # The kernel reads each pooled gradient several times, so two gradients are added beforehand.
    adds_gradients = problem.epilogue.pool is not None and problem.two_gradients
    pack_extras = _extras_packer(problem)

    def run(
        grads: tuple[Tensor, ...],
        saved: Saved,
        means: Tensor | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> list[Tensor]:
        if adds_gradients:
            grads = (grads[0] + grads[1],)
        results = list(starmap(empty, allocations))
        input, residual, output = saved.input, saved.residual, saved.output
        launch(  # spelt out, because a loop would cost microseconds in every layer
            grads[0].data_ptr(),
            grads[-1].data_ptr(),
            input.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            0 if output is None else output.data_ptr(),
            saved.reserve.data_ptr(),
            *map(Tensor.data_ptr, results[:tensors]),
            *no_tensors,
            0 if means is None else means.data_ptr(),
            0 if saved.weight is None else saved.weight.data_ptr(),
            0 if saved.residual_weight is None else saved.residual_weight.data_ptr(),
            *map(Tensor.data_ptr, results[tensors:first_shift]),
            *rest,
            *(gaps_of(grads[0], grads[-1], input, residual, output) if pitched else (0,) * 5),
            *pack_extras(extras, results[first_shift:]),
        )
        if finish:
            results[tensors:] = finish(results[tensors:])
        return results

    more_bytes = adds_gradients * math.prod(problem.output_shape) * dtype.itemsize
    if finish is None:
        return kernel.plan(run, more_bytes)
    plan = kernel.plan(run, more_bytes + finish.workspace_bytes)
    return plan._replace(from_disk=plan.from_disk and finish.from_disk)


class _SampleSums:
    """Makes the vectors' gradients of a group or instance norm from the kernel's partial sums."""

    def __init__(self, problem: NormBackward, kernel: Launchable) -> None:
        (batch, channels), kinds = problem.shape[:2], problem.vector_gradients
        rows = [batch] * (len(kinds) - len(problem.shifts))
        if problem.shifts:  # they share one gradient, of which each block may have a part
            rows.append(batch * (kernel.schedule.group_size if problem.pre_add else 1))
        self.partial_sums = [((count, channels), (channels, 1), torch.float32) for count in rows]
        self.workspace_bytes = 4 * channels * sum(rows)
        self._sources = [min(at, len(rows) - 1) for at in range(len(kinds))]
        self._results = [(shape, (channels, 1)[-len(shape) :], dtype) for shape, dtype in kinds]
        jobs = [
            sum_rows.Job(rows[source], math.prod(shape[:-1]), dtype)
            for source, (shape, dtype) in zip(self._sources, kinds, strict=True)
        ]
        self._empty = kernel.gpu.empty
        self._launch, self.from_disk = sum_rows.launcher(kernel.gpu, jobs, channels, problem)

    def __call__(self, partial_sums: Sequence[Tensor]) -> list[Tensor]:
        results = list(starmap(self._empty, self._results))
        self._launch([partial_sums[source] for source in self._sources], results)
        return results
