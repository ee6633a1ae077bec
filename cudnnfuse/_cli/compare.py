"""`cudnnfuse compare`."""

from argparse import Namespace

import torch
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from .._formats.spelling import InputError
from .._warmup import models
from .output import Report
from .warmup import reporting_bad_input, workload_of

_STAGES = {
    "stock": "Running the stock model",
    "fused": "Fusing and running",
    "torch.compile": "Running torch.compile",
    "values": "Reading the values",
    "reference": "Running the reference",
}


def run(options: Namespace) -> Report:
    from .._compare import run_comparison  # Dynamo is slow to import, and other commands need none

    if not options.model:
        raise InputError("name a model, as in: cudnnfuse compare --model torchvision:resnet50")
    # A model is measured as most scripts leave it, unless the flag says otherwise.
    workload, (batch, *others) = workload_of(options, channels_last=False)
    if others:
        raise InputError("compare takes one --batch-size")
    model = models.load_model(options.model)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    models.make_ready(model, workload, device)
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not console.is_terminal)
    with (
        bar,
        reporting_bad_input(options, workload),
        models.as_in(workload, device, batch) as input,
    ):
        task = bar.add_task("", total=len(_STAGES))

        def announce(stage: str) -> None:
            bar.update(task, description=_STAGES[stage], completed=list(_STAGES).index(stage))

        found = run_comparison(model, (input,), {}, None, options.with_compile, announce)
    errors = ["the fused model failed the comparison"] if found.is_right is False else []
    return Report(found.as_data(), [Text(repr(found))], errors)
