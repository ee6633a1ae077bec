"""Every routine, as allocations and one launch."""

from collections.abc import Callable
from struct import Struct

import torch
from torch import Tensor

from ..._problem import Gradients, Norm, Problem, ReserveLayout
from ..plan import BuildOptions, Knobs, Plan, Refusal
from . import driver, operands
from .compiler import compiler_stamp
from .geometry import Geometry, Grid, Limits, Schedule
from .job import Job, ceil_div
from .operands import NO_NORM, address, pack_norm
from .schedules import alternatives, default_schedule
from .variant import finalize_variant, variant_for

_FINALIZE_THREADS = 128


def stamp(device: torch.device) -> dict[str, str]:
    return {"gpu": driver.gpu(device).name, **compiler_stamp()}


def candidates(problem: Problem, options: BuildOptions) -> list[Knobs]:
    if problem.routine not in _TILED:
        return []
    schedules = alternatives(Job.of(problem), _limits(problem, options))
    return [schedule._asdict() for schedule in schedules]


def build(problem: Problem, options: BuildOptions) -> Plan:
    if problem.routine in _TILED:
        launch = TiledLaunch(problem, options)
        workspace_bytes = launch.workspace_bytes + _pooled_sum_bytes(problem)
        return Plan(_TILED[problem.routine](problem, launch), workspace_bytes, launch.from_disk)
    if problem.routine not in _PER_CHANNEL:
        raise Refusal("there is no convolution kernel")
    gpu = driver.gpu(problem.device)
    kernel = gpu.kernel(finalize_variant(problem), str(problem))
    grid = Grid(ceil_div(problem.channels, _FINALIZE_THREADS), _FINALIZE_THREADS)
    routine, layout = _PER_CHANNEL[problem.routine]
    launcher = gpu.launcher(kernel, grid, operands.CHANNELS.pack(problem.channels), layout)
    return Plan(routine(launcher), 0, kernel.from_disk)


def _limits(problem: Problem, options: BuildOptions) -> Limits:
    limits = driver.gpu(problem.device).limits
    return limits._replace(
        sms=max(limits.sms - options.spare_sms, 1),
        cooperative=limits.cooperative and options.cooperative,
    )


class TiledLaunch:
    """The forward or the backward kernel, under one schedule."""

    def __init__(self, problem: Problem, options: BuildOptions) -> None:
        self._job, self._limits = Job.of(problem), _limits(problem, options)
        self._gpu = driver.gpu(problem.device)
        self._layout = operands.BACKWARD if problem.routine == "gradient" else operands.FORWARD
        try:
            knobs = options.knobs
            schedule = Schedule(**knobs) if knobs else default_schedule(self._job, self._limits)
        except TypeError as error:
            raise Refusal(f"{options.knobs} is not a schedule") from error
        self._kernel = self._gpu.kernel(variant_for(problem, self._job.walk), str(problem))
        self.from_disk = self._kernel.from_disk
        self._adopt(schedule)

    def _adopt(self, schedule: Schedule) -> None:
        geometry = Geometry(self._job, schedule, self._limits)
        self._schedule = schedule
        self.workspace_bytes = geometry.workspace_bytes
        self._launchers = [
            self._gpu.launcher(self._kernel, geometry.grid, constants, self._layout)
            for constants in geometry.launches()
        ]

    def __call__(self, *arguments: float) -> None:
        """Launch with a fresh workspace, which goes first among the kernel's operands."""
        workspace = None
        if self.workspace_bytes:
            device = self._job.problem.device
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        try:
            for launcher in self._launchers:
                launcher(address(workspace), *arguments)
        except driver.GridTooLarge:
            self._adopt(self._schedule._replace(barrier="launch"))
            self(*arguments)


def _normalize(problem: Problem, launch: TiledLaunch) -> Callable[..., tuple[Tensor, Tensor]]:
    allocate_reserve, image = ReserveLayout(problem).allocate, operands.pack_image(problem)

    def allocate_pooled(input: Tensor) -> Tensor:
        _, channels, height, width = problem.output_shape
        strides = (height * width * channels, 1, width * channels, channels)
        return torch.empty_strided(
            problem.output_shape, strides, dtype=input.dtype, device=input.device
        )

    allocate_output = allocate_pooled if problem.window else torch.empty_like

    def run(
        input: Tensor, residual: Tensor | None, norms: tuple[Norm, ...]
    ) -> tuple[Tensor, Tensor]:
        output, reserve = allocate_output(input), allocate_reserve()
        launch(
            input.data_ptr(),
            address(residual),
            output.data_ptr(),
            reserve.data_ptr(),
            *pack_norm(norms[0]),
            *(pack_norm(norms[1]) if len(norms) == 2 else NO_NORM),
            *image,
        )
        return output, reserve

    return run


def _moments(problem: Problem, launch: TiledLaunch) -> Callable[[Tensor], Tensor]:
    rest = (0, *NO_NORM, *NO_NORM, *operands.pack_image(problem))

    def run(input: Tensor) -> Tensor:
        moments = torch.empty((3, problem.channels), dtype=torch.float32, device=problem.device)
        launch(input.data_ptr(), 0, moments.data_ptr(), *rest)
        return moments

    return run


def _pooled_sum_bytes(problem: Problem) -> int:
    """Up to four windows read each pooled gradient, so two of them are added beforehand."""
    if not (problem.window and problem.two_gradients):
        return 0
    return torch.Size(problem.output_shape).numel() * problem.dtype.itemsize


def _gradient(problem: Problem, launch: TiledLaunch) -> Callable[..., Gradients]:
    channels, device, image = problem.channels, problem.device, operands.pack_image(problem)
    writes_input, writes_residual = problem.stage != "sums", problem.writes_residual_gradient
    vectors = range(0 if problem.stage == "apply" else 2 * len(problem.sources))
    absent_vectors = (0,) * (4 - len(vectors))
    adds_first = _pooled_sum_bytes(problem) > 0

    def run(
        grads: tuple[Tensor, ...],
        input: Tensor,
        residual: Tensor | None,
        output: Tensor | None,
        reserve: Tensor,
        norms: tuple[Norm, ...],
        means: Tensor | None,
    ) -> Gradients:
        if adds_first:
            grads = (grads[0] + grads[1],)
        input_grad = torch.empty_like(input) if writes_input else None
        residual_grad = torch.empty_like(input) if writes_residual else None
        sums = [torch.empty(channels, dtype=torch.float32, device=device) for _ in vectors]
        first, last = norms[0], norms[-1]
        launch(
            grads[0].data_ptr(),
            grads[-1].data_ptr(),
            input.data_ptr(),
            address(residual),
            address(output),
            reserve.data_ptr(),
            address(input_grad),
            address(residual_grad),
            address(means),
            address(first.weight),
            address(first.bias),
            address(last.weight),
            address(last.bias),
            *[vector.data_ptr() for vector in sums],
            *absent_vectors,
            *image,
        )
        return Gradients(input_grad, residual_grad, tuple(sums))

    return run


def _finalize(launch: driver.Launcher) -> Callable[..., tuple[Tensor, ...]]:
    def run(mean: Tensor, var: Tensor, count: int, norm: Norm) -> tuple[Tensor, ...]:
        results = tuple(torch.empty_like(mean) for _ in range(3))
        launch(*map(address, (mean, var, *results)), *pack_norm(norm), count)
        return results

    return run


def _finalize_gradient(launch: driver.Launcher) -> Callable[..., tuple[Tensor, ...]]:
    def run(d_scale: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
        results = tuple(torch.empty_like(d_scale) for _ in range(3))
        launch(*map(address, (d_scale, *others, *results)))
        return results

    return run


_TILED: dict[str, Callable[[Problem, TiledLaunch], Callable[..., object]]] = {
    "normalize": _normalize,
    "moments": _moments,
    "gradient": _gradient,
}
_PER_CHANNEL: dict[str, tuple[Callable[[driver.Launcher], Callable[..., object]], Struct]] = {
    "finalize": (_finalize, operands.FINALIZE),
    "finalize_gradient": (_finalize_gradient, operands.FINALIZE_GRADIENT),
}
