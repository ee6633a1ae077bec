"""`cudnnfuse warmup`."""

import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress

from .._formats.spelling import InputError
from .._planning import Problem, current_settings, tuned
from .._runtime import store
from .._warmup import manifest, models
from .._warmup.recording import listing_convolutions
from .._warmup.warm import Warmed, warm
from .info import missing_gpu
from .output import NoGpu, Report, counted, table

DEFAULT_BATCH_SIZE = 32

_MODEL_FLAGS = ("batch_size", "input_size", "dtype", "memory_format", "eval")


def run(options: Namespace) -> Report:
    _check(options)
    failed_writes = store.failed_writes()
    problems = _problems(options)
    if options.save:
        manifest.write_manifest(problems, options.save, _origin(options))
    if options.dry_run:
        lines = [*map(str, problems), counted(len(problems), "problem")]
        return Report({"problems": [problem.fields() for problem in problems]}, lines)

    results, errors = _warm_all(problems, options.tune)
    if options.save_tuned:
        if choices := [result.tuning.winner for result in results if result.tuning]:
            manifest.write_file(options.save_tuned, tuned.as_toml(choices).encode())
        else:
            errors.append(f"nothing was tuned, so {options.save_tuned} was not written")
    if store.failed_writes() > failed_writes:
        errors.append(f"the plans could not be stored in {store.cache_folder()}")
    return _report(results, errors, options.tune)


def _check(options: Namespace) -> None:
    """Everything that can be refused before the work starts."""
    if not options.model and not options.manifests:
        raise InputError("name a manifest or a --model, as in: cudnnfuse warmup resnet50")
    for name in _MODEL_FLAGS:
        if not options.model and getattr(options, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} needs --model: a manifest states its own problems")
    if options.tune and options.dry_run:
        raise InputError("--tune runs on the GPU, so it cannot be a --dry-run")
    if options.save_tuned and not options.tune:
        raise InputError("--save-tuned needs --tune")
    if options.save and options.save == options.save_tuned:
        raise InputError("--save and --save-tuned name the same file")
    for path in filter(None, (options.save, options.save_tuned)):
        _check_destination(path)
    try:
        current_settings()
        store.size_limit()
    except ValueError as error:
        raise InputError(error) from None


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"{path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise InputError(f"{path}: there is no folder {path.parent}")


def _device() -> torch.device:
    if reason := missing_gpu():
        raise NoGpu(f"{reason}; --dry-run lists the problems without one")
    return torch.device("cuda", torch.cuda.current_device())


def _problems(options: Namespace) -> list[Problem[Any]]:
    cpu = torch.device("cpu")
    paths = [manifest.find_manifest(name) for name in options.manifests]
    problems = [problem for path in paths for problem in manifest.read_manifest(path, cpu)]
    model = models.load_model(options.model) if options.model else None
    device = cpu if options.dry_run else _device()
    if model is not None:
        status = Console(stderr=True).status("Running the model")
        with status, listing_convolutions(options.tune) as convolutions:
            problems += _problems_of_model(model, device, options)
        problems += convolutions
    return list(dict.fromkeys(problem.replace(device=device) for problem in problems))


def workload_of(
    options: Namespace, channels_last: bool = True
) -> tuple[models.Workload, list[int]]:
    workload = models.Workload(
        options.input_size or (3, 224, 224),
        options.dtype or torch.bfloat16,
        channels_last=channels_last if options.memory_format is None else options.memory_format,
        training=not options.eval,
    )
    sizes = [size for sizes in options.batch_size or [[DEFAULT_BATCH_SIZE]] for size in sizes]
    return workload, list(dict.fromkeys(sizes))


def _problems_of_model(
    model: torch.nn.Module, device: torch.device, options: Namespace
) -> list[Problem[Any]]:
    workload, batch_sizes = workload_of(options)
    with reporting_bad_input(options, workload):
        if options.dry_run:
            return models.predicted_problems(model, workload, batch_sizes)
        return models.problems_on(device, model, workload, batch_sizes)


@contextmanager
def reporting_bad_input(options: Namespace, workload: models.Workload) -> Iterator[None]:
    """An error of the model's own most likely comes from an input that does not suit it."""
    try:
        yield
    except (InputError, store.CacheMiss, torch.OutOfMemoryError):
        raise
    except Exception as error:
        size = "x".join(map(str, workload.input_size))
        message = f"a step with --input-size {size} raised {models.summary(error)}"
        raise InputError(f"--model {options.model}: {message}") from error


def _origin(options: Namespace) -> str:
    """The command that lists these problems."""
    words = ["cudnnfuse", "warmup", *options.manifests]
    if options.model:
        workload, batch_sizes = workload_of(options)
        words += ["--model", options.model, "--batch-size", *map(str, batch_sizes)]
        words += ["--input-size", "x".join(map(str, workload.input_size))]
        words += ["--dtype", str(workload.dtype).removeprefix("torch.")]
        words += [
            "--memory-format",
            "channels_last" if workload.channels_last else "channels_first",
        ]
        words += [] if workload.training else ["--eval"]
    return shlex.join(words)


def _warm_all(problems: list[Problem[Any]], tune: bool) -> tuple[list[Warmed], list[str]]:
    """One problem's failure does not cost the others their plans."""
    results, errors = [], []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        for problem in progress.track(problems, description="Tuning" if tune else "Building"):
            try:
                results.append(warm(problem, tune=tune))
            except RuntimeError as error:
                errors.append(str(error) if str(problem) in str(error) else f"{problem}: {error}")
    return results, errors


def _report(results: list[Warmed], errors: list[str], tune: bool) -> Report:
    headings = ["problem", "backend", "reason", ">workspace", ">reserve", ">build time"]
    headings += [">untuned"] if tune else []
    rows = [_as_row(result)[: len(headings)] for result in results]
    loaded = sum(result.from_disk for result in results)
    folder = store.cache_folder()
    summary = (
        f"{counted(len(results), 'plan')} in {sum(result.seconds for result in results):.1f} s: "
        f"{len(results) - loaded} built, {loaded} from {folder}"
    )
    data = {"folder": str(folder), "plans": list(map(_as_data, results)), "errors": errors}
    return Report(data, [table(headings, rows), summary], errors)


def _as_row(result: Warmed) -> list[str]:
    info, untuned = result.info, result.tuning and result.tuning.untuned_microseconds
    return [
        str(info._problem),
        info.backend,
        info.reason,
        decimal(info.workspace_bytes),
        decimal(info.reserve_bytes),
        f"{result.seconds * 1000:.0f} ms",
        f"{untuned:.1f} us" if untuned else "",
    ]


def _as_data(result: Warmed) -> dict[str, Any]:
    info = result.info
    data = {
        "problem": info._problem.fields(),
        "backend": info.backend,
        "reason": info.reason,
        "workspace_bytes": info.workspace_bytes,
        "reserve_bytes": info.reserve_bytes,
        "build_seconds": round(result.seconds, 4),
        "from_disk": result.from_disk,
    }
    if outcome := result.tuning:
        data["tuning"] = {
            "backend": outcome.winner.backend,
            "knobs": outcome.winner.knobs,
            "microseconds": outcome.winner.microseconds,
            "untuned_microseconds": outcome.untuned_microseconds,
            "timed": outcome.timed,
            "rejected": outcome.rejected,
        }
    return data
