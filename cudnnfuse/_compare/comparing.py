"""Runs a model stock, fused and in a wider precision."""

import gc
import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._api.scratch import scratch_random_state
from .._rewrite import fuse
from .._rewrite.capture.fusion import fusion_of
from .._rewrite.model import checked_model
from .._runtime.progress import waiting
from .._warmup.models import summary
from .._warmup.recording import tensors_in
from .draws import RecordedDraws
from .errors import errors_of, has_only_wrong_gradients, with_raised_limits
from .report import Comparison, Timing
from .steps import Job, Stepper, Values, without_tf32

_FIRST_LOSS_SCALE = 2.0**16  # as in a GradScaler
_RAISED_LIMITS_NOTE = (
    "The limits were raised, because the reference's own gradients move as far when its weights "
    "change by a millionth. A larger batch makes that rarer."
)


def compare(
    model: nn.Module, *inputs: Any, loss: Callable[[Any], Tensor] | None = None, **kwargs: Any
) -> Comparison:
    """Measure whether `fuse` makes `model(*inputs, **kwargs)` faster, and whether it stays right.

    Call it in the job's mode, under the job's autocast. It runs copies of the model, so the model,
    its gradients and the random state stay as they were. Print the result for a table.

    Args:
        loss: gets the model's result, and returns a scalar. Without one, each output gets a random
            gradient.
    """
    with waiting("comparing the fused model with stock"):
        return run_comparison(model, inputs, kwargs, loss)


def run_comparison(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    loss: Callable[[Any], Tensor] | None = None,
    with_compile: bool = False,
    announce: Callable[[str], None] = lambda stage: None,
) -> Comparison:
    job = _job(model, args, kwargs, loss)
    fusion = fusion_of(model) or fusion_of(job.model)
    options = fusion.options._asdict() if fusion else {}
    wrappers: dict[str, Callable[[nn.Module], Any]] = {
        "stock": lambda copy: copy,
        "fused": lambda copy: fuse(copy, **options),
    }
    notes: tuple[str, ...] = ()
    if with_compile and job.device.type == "cuda":
        wrappers["torch.compile"] = torch.compile
    elif with_compile:
        notes = ("torch.compile was not run: it is only timed, and that needs a GPU.",)
    with scratch_random_state(), torch.autocast(job.device.type, enabled=False):
        steppers, clocks = dict[str, Stepper](), dict[str, Timing]()
        for name, wrap in wrappers.items():
            announce(name)
            steppers[name], clocks[name] = _warmed(job, wrap)
        announce("values")
        draws, stock, fused = RecordedDraws(), steppers["stock"], steppers["fused"]
        stock.loss_scale = fused.loss_scale = _loss_scale(job, stock)
        with draws:
            stock_values = stock.values(_seed)
        fused_values = fused.values(_seed)
        timings = {
            name: each._replace(gpu_ms=1e3 * steppers[name].gpu_seconds())
            for name, each in clocks.items()
            if job.device.type == "cuda"
        }
        del steppers, stock, fused
        announce("reference")
        dtype = _wider_dtype(job)
        precision = f"fp{8 * dtype.itemsize}"
        try:
            reference = _reference(job, dtype, draws)
            errors = errors_of(stock_values, fused_values, reference)
            # If a ReLU's input is nearly zero, rounding decides its sign, and gradients jump. In
            # fp32 that is rare, and may happen in the fused run alone. So we measure how far the
            # reference's gradients move when its weights change by about a rounding error.
            if dtype == torch.float64 and has_only_wrong_gradients(errors):
                perturbed = _reference(job, dtype, draws, 1), _reference(job, dtype, draws, -1)
                errors["gradients"] = with_raised_limits(errors["gradients"], reference, perturbed)
                notes += () if has_only_wrong_gradients(errors) else (_RAISED_LIMITS_NOTE,)
        except RuntimeError as error:
            return Comparison(timings, notes=(*notes, _without_reference(precision, error)))
    return Comparison(timings, errors, precision, notes)


def _reference(job: Job, dtype: torch.dtype, draws: RecordedDraws, perturbation: int = 0) -> Values:
    """The first step of a new copy, whose weights are perturbed if a sign is given."""
    stepper = Stepper(job, dtype)
    if perturbation:
        stepper.perturb(perturbation)
    draws.rewind()
    with without_tf32(), draws:
        return stepper.values(_seed)


def _job(model: nn.Module, args: Any, kwargs: Any, loss: Callable[[Any], Tensor] | None) -> Job:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    checked_model(model)
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of the model's result, got {type(loss).__name__}")
    tensors = [*model.parameters(), *model.buffers(), *tensors_in((args, kwargs))]
    if any(map(is_lazy, tensors)):
        raise ValueError("model has lazy modules that are not initialised: call it once first")
    device = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
    is_mixed = torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if is_mixed else None
    return Job(model, args, kwargs, loss, device, autocast)


def _warmed(job: Job, wrap: Callable[[nn.Module], Any]) -> tuple[Stepper, Timing]:
    """On a GPU the copy is timed, and so has reached the state that a training loop runs in."""
    on_gpu = job.device.type == "cuda"
    if on_gpu:
        gc.collect()
        torch.cuda.reset_peak_memory_stats(job.device)
    others_bytes = torch.cuda.memory_allocated(job.device) if on_gpu else 0
    stepper = Stepper(job)
    stepper.call = wrap(stepper.model)
    if not on_gpu:
        return stepper, Timing(*[math.nan] * 4)
    first, steady = stepper.seconds(1), stepper.steady_seconds()
    peak_bytes = torch.cuda.max_memory_allocated(job.device) - others_bytes
    stepper.model.zero_grad()
    return stepper, Timing(1e3 * steady, math.nan, first, peak_bytes / 1e9)


def _seed() -> None:
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():  # or the seed would wait for CUDA to start, and outlive us
        torch.cuda.manual_seed_all(0)
    random.seed(0)
    np.random.seed(0)


def _is_fp16(job: Job) -> bool:
    return torch.float16 in (job.autocast, *(each.dtype for each in job.model.parameters()))


def _loss_scale(job: Job, stock: Stepper) -> float:
    """Small fp16 gradients vanish unless they are scaled. This leaves a factor of 4 to spare."""
    if not _is_fp16(job):
        return 1
    stock.loss_scale = _FIRST_LOSS_SCALE
    while stock.loss_scale > 4 and not _has_finite_gradients(stock.values(_seed)):
        stock.loss_scale /= 4
    return stock.loss_scale / 4


def _has_finite_gradients(values: Values) -> bool:
    return all(each is None or each.isfinite().all() for each in values["gradients"].values())


def _wider_dtype(job: Job) -> torch.dtype:
    is_narrow = any(
        each.is_floating_point() and each.itemsize == 2 for each in job.model.parameters()
    )
    return torch.float32 if job.autocast or is_narrow else torch.float64


def _without_reference(precision: str, error: RuntimeError) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"The {precision} reference does not fit in memory. A smaller batch may."
    return f"The model or the loss does not run in {precision}: {summary(error)}"
