"""Getting the plan of each problem into the caches."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from .._api.scratch import scratch_random_state
from .._kernels.transpose import transposer
from .._ops.norm.collectives import codec_for
from .._ops.norm.problem import NormBackward
from .._planning import PlanInfo, Problem, current_settings, prepare, tuning
from .._planning.backends import sample_operands
from .._runtime.progress import waiting
from .._torch_private import BatchNorm, InstanceNorm
from .recording import listing_convolutions, record_fused_step, record_step


class Warmed(NamedTuple):
    info: PlanInfo
    from_disk: bool
    seconds: float
    tuning: tuning.Outcome | None


def warm(problem: Problem[Any], *, tune: bool = False) -> Warmed:
    settings = current_settings()
    outcome = _tuned(problem) if tune and problem.is_tunable and not problem.torch_only() else None
    plan = prepare(problem, settings)
    if settings.backend != "torch":
        transposer(problem.device)  # No manifest lists this kernel, since it serves every shape.
    if isinstance(problem, NormBackward) and problem.stage == "apply":
        codec_for(problem, settings)  # Only a synchronised norm has this stage.
    if plan.info.backend == "cudnn":
        # cuDNN may still refuse at execution. The job would then need the kernel, so run it once.
        with suppress(torch.OutOfMemoryError), torch.no_grad():
            plan.run(*sample_operands(problem))
    return Warmed(plan.info, plan.from_disk, plan.seconds, outcome)


def _tuned(problem: Problem[Any]) -> tuning.Outcome | None:
    try:
        with waiting(f"tuning {problem}"):
            outcome = tuning.tune(problem, current_settings())
    except torch.OutOfMemoryError:
        message = f"{problem} is not tuned: the GPU has too little memory to check it"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    if outcome.rejected:
        message = f"{problem}: {len(outcome.rejected)} rejected, such as {outcome.rejected[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return outcome


def warmup(model: nn.Module, *example_inputs: Any, tune: bool = False) -> list[PlanInfo]:
    """Build and store every plan that `model(*example_inputs)` and its backward pass need.

    Call it as the job will call the model: in the same mode, under the same autocast and backend.
    It runs one step, and leaves buffers, gradients and random state as they were. A stock model
    gets the plans that it will need after `fuse`, and stays stock.

    Args:
        tune: time the candidates for each problem, and store the fastest for "auto".

    Returns:
        One PlanInfo for each distinct problem, which `save_manifest` accepts.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with scratch_random_state():
        with listing_convolutions(tune) as convolutions:
            problems = record_step(model, example_inputs)
            norms = BatchNorm, InstanceNorm, nn.GroupNorm
            if not problems and any(isinstance(module, norms) for module in model.modules()):
                problems = record_fused_step(model, example_inputs)
        return [warm(each, tune=tune).info for each in dict.fromkeys(problems + convolutions)]
