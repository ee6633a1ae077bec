"""The problems that `fuse` would run in a model that is given by name."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from fractions import Fraction
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from .._formats.spelling import InputError, unknown
from .._ops import as_dense
from .._ops.conv.rules import AMPERE, HOPPER
from .._planning import Problem
from .._runtime.cuda.driver import OLDEST_CAPABILITY
from .dry_run import QUICK_CONVOLUTIONS, as_on, with_cuda_s_autocast
from .recording import record_fused_step

# The smallest batch sizes that behave like any other: at 1, dimensions broadcast and vanish.
_OPS_WITH_A_GEMM = "gram", "conv_norm_act", "norm_conv", "conv_stats"
PROBE_BATCHES = (2, 3)

_MODULE_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Workload(NamedTuple):
    input_size: tuple[int, ...]  # without the batch
    dtype: torch.dtype  # 16-bit ones mean autocast over fp32 parameters
    channels_last: bool
    training: bool


def load_model(name: str) -> nn.Module:
    """From `torchvision:NAME`, `timm:NAME` or `package.module:callable`, with no weights."""
    try:
        create = _creator(name)
    except InputError as error:
        raise InputError(f"--model {name}: {error}") from None
    try:
        model = create()
    except Exception as error:
        raise InputError(f"--model {name}: calling it raised {summary(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"--model {name}: it returned a {type(model).__name__}, not a Module")
    return model


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _creator(name: str) -> Callable[[], object]:
    source, _, member = (part.strip() for part in name.partition(":"))
    if os.sep in source or (source.endswith(".py") and os.path.isfile(source)):
        path = Path(source)
        raise InputError(
            f"expected a module's name, not a path: write '{path.stem}:{member or 'callable'}', "
            f"and run the command in {path.absolute().parent} or add that to PYTHONPATH"
        )
    if not source or not member:
        raise InputError(
            f"expected torchvision:NAME, timm:NAME or package.module:callable, "
            f"such as 'torchvision:{source or member or 'resnet50'}'"
        )
    if source.lower() == "torchvision":
        models = _imported("torchvision.models")
        if member.lower() not in models.list_models():
            raise unknown("torchvision model", member, models.list_models())
        builder = models.get_model_builder(member)
        # Detection and segmentation models would download their backbones.
        has_backbone = builder.__module__.split(".")[2] in ("detection", "segmentation")
        return partial(builder, weights_backbone=None) if has_backbone else builder
    if source.lower() == "timm":
        timm = _imported("timm")
        if not timm.is_model(member.lower()):
            raise unknown("timm model", member, timm.list_models())
        return partial(timm.create_model, member.lower())
    if os.getcwd() not in sys.path:  # as `python -m` has it, and the installed script does not
        sys.path.insert(0, os.getcwd())
    found: object = _imported(source)
    for part in member.split("."):
        if not hasattr(found, part):
            raise unknown("name", part, (name for name in dir(found) if not name.startswith("_")))
        found = getattr(found, part)
    if isinstance(found, nn.Module):
        return lambda: found
    if not callable(found):
        raise InputError(f"it is a {type(found).__name__}, which cannot be called")
    return found


def _imported(name: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            close = get_close_matches(name, ("torchvision", "timm"), n=1)
            hint = f"; did you mean {close[0]!r}?" if close and close[0] != name else ""
        raise InputError(f"cannot import {name} ({summary(error)}){hint}") from error


def problems_on(
    device: torch.device, model: nn.Module, workload: Workload, batch_sizes: Iterable[int]
) -> list[Problem[Any]]:
    """Move the model to the device, and run a real step at each batch size."""
    make_ready(model, workload, device)
    steps = [_step(model, workload, device, batch) for batch in batch_sizes]
    return list(dict.fromkeys(problem for step in steps for problem in step))


def predicted_problems(
    model: nn.Module, workload: Workload, batch_sizes: Iterable[int]
) -> list[Problem[Any]]:
    """The same with no GPU: two small batches on the CPU show how each shape grows.

    The result serves any GPU. It has the problems of each generation's convolution fusions.
    """
    device = torch.device("cpu")
    make_ready(model, workload, device)

    def step(probe: int, batch: int, capability: tuple[int, int]) -> list[Problem[Any]]:
        """With the fusions that such a GPU makes at that batch size."""
        # On the oldest GPU only the choice of a layout depends on a size.
        is_alike = capability == OLDEST_CAPABILITY and workload.channels_last
        return probed(probe, probe if is_alike else batch, capability)

    @cache
    def probed(probe: int, batch: int, capability: tuple[int, int]) -> list[Problem[Any]]:
        with as_on(capability, Fraction(batch, probe)), with_cuda_s_autocast():
            return _step(model, workload, device, probe)

    (small, large), problems = PROBE_BATCHES, list[Problem[Any]]()
    gpus_differ = workload.dtype.itemsize == 2 or not workload.channels_last
    for batch in batch_sizes:
        for gpu in (OLDEST_CAPABILITY, HOPPER, AMPERE) if gpus_differ else [OLDEST_CAPABILITY]:
            # Ampere differs from Hopper only in which of our GEMMs it runs.
            if gpu == AMPERE and not any(each.op in _OPS_WITH_A_GEMM for each in problems):
                continue
            if batch <= large:
                problems += step(batch, batch, gpu)
            else:
                probes = step(small, batch, gpu), step(large, batch, gpu)
                problems += _extrapolated(*probes, batch - small)
    return list(dict.fromkeys(problems))


def _extrapolated(
    first: list[Problem[Any]], second: list[Problem[Any]], steps: int
) -> list[Problem[Any]]:
    def outline(problem: Problem[Any]) -> Problem[Any]:
        return problem.replace(shape=(0,) * len(problem.shape))

    if list(map(outline, first)) != list(map(outline, second)):
        raise InputError(
            "the model runs other layers at other batch sizes, so a dry run cannot predict them; "
            "use --save on a GPU"
        )
    return [
        small.replace(
            shape=tuple(a + (b - a) * steps for a, b in zip(small.shape, large.shape, strict=True))
        )
        for small, large in zip(first, second, strict=True)
    ]


def make_ready(model: nn.Module, workload: Workload, device: torch.device) -> None:
    model.to(device).train(workload.training)
    if workload.dtype == torch.float64:
        model.double()
    rank = len(workload.input_size) + 1
    if workload.channels_last and rank in _MODULE_FORMATS:
        for parameter in model.parameters():
            if parameter.dim() == rank:
                parameter.data = parameter.data.to(memory_format=_MODULE_FORMATS[rank])


@contextmanager
def as_in(workload: Workload, device: torch.device, batch: int) -> Iterator[torch.Tensor]:
    """The workload's autocast and grad mode. It yields a random input."""
    is_mixed = workload.dtype.itemsize == 2
    dtype = torch.float32 if is_mixed else workload.dtype
    input = torch.randn(batch, *workload.input_size, dtype=dtype, device=device)
    autocast = torch.autocast(device.type, workload.dtype if is_mixed else None, enabled=is_mixed)
    with autocast, torch.set_grad_enabled(workload.training):
        yield as_dense(input, workload.channels_last)


def _step(
    model: nn.Module, workload: Workload, device: torch.device, batch: int
) -> list[Problem[Any]]:
    with as_in(workload, device, batch) as input:
        return record_fused_step(model, (input,), QUICK_CONVOLUTIONS if input.is_cpu else None)
