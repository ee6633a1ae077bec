"""What a job spends on getting its plans: in a cold process, and in one after a warm-up.

    python -m benchmarks.startup --backend auto cudnn

Each job is a new process that trains a fused model under bf16 autocast, channels-last. The warm
one runs under CUDNNFUSE_ON_MISS=error, on a cache that `cudnnfuse warmup` filled from empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

import cudnnfuse
from cudnnfuse._planning import current_settings, prepare
from cudnnfuse._warmup.models import load_model

CHECKOUT = Path(__file__).parents[1]
STEPS = 3


def train(model_name: str, batch_size: int, device: str = "cuda") -> dict:
    """The job, in this process."""
    model = load_model(model_name).to(device, memory_format=torch.channels_last)
    cudnnfuse.fuse(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    images = torch.randn(batch_size, 224, 224, 3, device=device).movedim(-1, 1)
    labels = torch.randint(10, (batch_size,), device=device)
    losses, step_seconds = [], []
    with cudnnfuse.record() as plans:
        for _ in range(STEPS):
            started = time.perf_counter()
            with torch.autocast(device, torch.bfloat16):
                loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            step_seconds.append(time.perf_counter() - started)
    counts = cudnnfuse.cache_info()._asdict()
    problems = {plan._problem for plan in plans}
    return {
        "plan_seconds": sum(prepare(problem, current_settings()).seconds for problem in problems),
        "first_step_seconds": step_seconds[0],
        "losses": losses,
        **counts,
    }


def run_module(arguments: list[str], **variables: str) -> dict:
    """Run `python -m ...` and parse the JSON that it prints."""
    environment = {
        **os.environ,
        # The driver's own cache would make a cold process warm.
        "CUDA_CACHE_DISABLE": "1",
        **{f"CUDNNFUSE_{name.upper()}": value for name, value in variables.items()},
    }
    command = [sys.executable, "-m", *arguments]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT, env=environment))


def measure(backend: str, model_name: str, batch_size: int) -> dict:
    workload = ["--model", model_name, "--batch-size", str(batch_size)]
    job = ["benchmarks.startup", "--job", *workload]
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as warmed:
        # First, so that both jobs find the libraries in the page cache.
        warmup = ["cudnnfuse", "warmup", "--json", *workload]
        run_module(warmup, backend=backend, cache_dir=warmed, on_miss="build")
        cold = run_module(job, backend=backend, cache_dir=empty, on_miss="build")
        warm = run_module(job, backend=backend, cache_dir=warmed, on_miss="error")
    return {"cold": cold, "warm": warm}


def as_table(results: dict[str, dict]) -> Table:
    table = Table(
        "backend",
        "process",
        "plans, s",
        "of cold",
        "first step, s",
        "builds",
        "disk hits",
        box=None,
    )
    for backend, jobs in results.items():
        for process, job in jobs.items():
            table.add_row(
                backend,
                process,
                f"{job['plan_seconds']:.2f}",
                f"{job['plan_seconds'] / jobs['cold']['plan_seconds']:.0%}",
                f"{job['first_step_seconds']:.1f}",
                str(job["builds"]),
                str(job["disk_hits"]),
            )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="torchvision:resnet50")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--backend", nargs="+", choices=("auto", "cudnn", "cuda"), default=["auto"])
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    if options.job:
        print(json.dumps(train(options.model, options.batch_size)))
        return
    results = {name: measure(name, options.model, options.batch_size) for name in options.backend}
    if options.json:
        print(json.dumps(results, indent=2))
    else:
        print(f"{torch.cuda.get_device_name()}, {options.model}, batch {options.batch_size}")
        Console().print(as_table(results))


if __name__ == "__main__":
    main()
