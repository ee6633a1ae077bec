"""A private copy of the model and its inputs, on which steps can be run, timed and read out."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from .._torch_private import tree_map_only
from .._warmup.recording import tensors_in

WARM_UP_STEPS = 8  # A steady loop is replayed within these.
ROUNDS, STEPS_IN_A_ROUND = 5, 4
# This relative change of the weights moves a result a few times as far as fp32's rounding does.
PERTURBATION = 1e-6

Values = dict[str, dict[str, Tensor | None]]
"""What a step has computed, on the CPU: by kind, and then by name."""


class Job(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[[Any], Tensor] | None
    device: torch.device
    autocast: torch.dtype | None


class Stepper:
    def __init__(self, job: Job, dtype: torch.dtype | None = None) -> None:
        """With a dtype, the model and its inputs are cast to that, and autocast is off."""

        def copied(tensor: Tensor) -> Tensor:
            own = dtype if tensor.is_floating_point() else None
            return tensor.detach().to(dtype=own, copy=True).requires_grad_(tensor.requires_grad)

        self.model = copy.deepcopy(job.model)
        # A model's own `to` may warn of a cast, or refuse it.
        nn.Module.to(self.model, dtype=dtype)
        self.call: Callable[..., Any] = self.model
        self.loss_scale = 1.0
        self._job, self._autocast = job, None if dtype else job.autocast
        self._inputs = tree_map_only(Tensor, copied, (job.args, job.kwargs))
        self._seeds: dict[int, Tensor] = {}

    @torch.no_grad()
    def perturb(self, sign: int) -> None:
        """Changes every weight very slightly. The other sign makes the opposite change."""
        for weight in self.model.parameters():
            if weight.is_floating_point():
                # The noise depends on the value, so equal weights stay equal. Otherwise it would
                # break ties in a `max`, which rounding does not.
                weight.data = weight * (1 + sign * PERTURBATION * torch.sin(1e9 * weight))

    def step(self) -> list[Tensor]:
        """Forward, loss and backward. The inputs are copied, since the model may write to them."""
        self.model.zero_grad()
        args, kwargs = tree_map_only(Tensor, Tensor.clone, self._inputs)
        with torch.autocast(self._job.device.type, self._autocast, self._autocast is not None):
            result = self.call(*args, **kwargs)
            loss = self._job.loss(result) if self._job.loss else None
        torch.clear_autocast_cache()  # The caller's autocast block would keep the weights' casts.
        outputs = list(tensors_in(result))
        if loss is not None and loss.requires_grad:
            (loss * self.loss_scale).backward()
        elif loss is None and (live := [at for at, x in enumerate(outputs) if x.requires_grad]):
            seeds = [self._seed(at, outputs[at]) * self.loss_scale for at in live]
            torch.autograd.backward([outputs[at] for at in live], seeds)
        return outputs

    def _seed(self, at: int, output: Tensor) -> Tensor:
        """A random gradient of norm 1, in values that every dtype holds."""
        if at not in self._seeds or self._seeds[at].shape != output.shape:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(at))
            power = 2.0 ** -((output.numel().bit_length() + 1) // 2)
            self._seeds[at] = torch.empty_like(output).copy_((noise * 16).round() / 16 * power)
        return self._seeds[at]

    def values(self, seed: Callable[[], None]) -> Values:
        """Of one step from the original's buffers."""
        with torch.no_grad():
            for own, original in zip(self.model.buffers(), self._job.model.buffers(), strict=True):
                own.copy_(original)
        for each in tensors_in(self._inputs):
            each.grad = None
        seed()
        outputs = self.step()
        leaves = {f"input {at}": each for at, each in enumerate(tensors_in(self._inputs))}
        leaves |= self.model.named_parameters()
        return {
            "outputs": {f"output {at}": _on_cpu(each) for at, each in enumerate(outputs)},
            "gradients": {
                f"the gradient of {name}": None
                if x.grad is None
                else _on_cpu(x.grad, self.loss_scale)
                for name, x in leaves.items()
                if x.requires_grad
            },
            "buffers": {name: _on_cpu(each) for name, each in self.model.named_buffers()},
        }

    def seconds(self, steps: int) -> float:
        """For each step."""
        torch.cuda.synchronize(self._job.device)
        began = time.perf_counter()
        for _ in range(steps):
            self.step()
        torch.cuda.synchronize(self._job.device)
        return (time.perf_counter() - began) / steps

    def steady_seconds(self) -> float:
        self.seconds(WARM_UP_STEPS)
        return statistics.median(self.seconds(STEPS_IN_A_ROUND) for _ in range(ROUNDS))

    def gpu_seconds(self) -> float:
        """The sum of a step's kernels. Launches stay slower once the profiler has attached."""
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as run:
            self.seconds(STEPS_IN_A_ROUND)
        kernels = (
            each.self_device_time_total
            for each in run.key_averages()
            if each.device_type.name == "CUDA" and not each.is_user_annotation
        )
        return float(sum(kernels)) / 1e6 / STEPS_IN_A_ROUND


def _on_cpu(tensor: Tensor, scale: float = 1) -> Tensor:
    copy = tensor.detach().to_dense().to("cpu", copy=True)
    return copy if scale == 1 else copy.to(torch.promote_types(copy.dtype, torch.float32)) / scale


@contextmanager
def without_tf32() -> Iterator[None]:
    settings: Any = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    earlier = [each.fp32_precision for each in settings]
    try:
        for each in settings:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(settings, earlier, strict=True):
            each.fp32_precision = precision
