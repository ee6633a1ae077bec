"""The jobs benchmark runs, notices a wrong step, and loses no figures to another's failure."""

import json
import math
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cudnnfuse
from benchmarks import jobs, step, training, workers
from benchmarks.job_list import JOBS, TEN_JOBS
from benchmarks.job_worker import Method, Result, Task, measure
from benchmarks.networks import Detector, UNet, unit
from benchmarks.workers import Request


def small_network(dropout=0.0):
    body = [unit(3, 8), nn.Dropout2d(dropout), unit(8, 8)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000))


def measured(peers, dropout=0.0, file=None):
    """A worker's results, with this process as the worker."""
    results, threads = {}, torch.get_num_threads()
    link = SimpleNamespace(
        report=lambda result: results.update({result.peer: result}),
        with_memory=lambda gb, work, searches=False: work(),
        wait_for_quiet=lambda: None,
    )
    job = training.Job(partial(small_network, dropout), 16, (8,))
    measure(link, Task("small", job, peers, Method(rounds=3, steps=1), file))
    torch.set_num_threads(threads)
    return results


def test_the_networks_have_the_published_sizes():
    with torch.device("meta"):
        detector, unet = Detector(), UNet(classes=2)
        maps = detector(torch.empty(2, 3, 640, 640))
        assert unet(torch.empty(2, 3, 512, 512)).shape == (2, 2, 512, 512)
    assert [m.shape[1:] for m in maps] == [(c, s, s) for s in (80, 40, 20) for c in (64, 80)]
    assert sum(p.numel() for p in detector.parameters()) == 11_166_544
    assert sum(p.numel() for p in unet.parameters()) == 31_037_698


def test_changing_sizes_is_outside_the_ten():
    assert len(TEN_JOBS) == 10
    assert jobs.parse_options([], on_gpu=True).jobs == list(TEN_JOBS)
    assert len(set(JOBS["changing-sizes"].sizes)) >= 40


def test_peers_are_checked_and_timed_though_one_fails(monkeypatch):
    monkeypatch.setitem(training.WRAPPERS, "compile", lambda model: 1 / 0)
    results = measured(("compile", "eager", "fused"), dropout=0.2)
    assert results.pop("compile").failure.startswith("ZeroDivisionError")
    for result in results.values():
        assert (result.failure, result.wrong, len(result.rounds_ms)) == ("", "", 3)
        assert result.steady_errors == pytest.approx(result.errors, rel=0.1)
    assert sum(results["fused"].backends.values()) == 5  # the last norm's statistics are a plan too


def test_a_model_that_is_not_fused_is_wrong(monkeypatch):
    monkeypatch.setitem(training.WRAPPERS, "fused", lambda model: model)
    assert measured(("fused",))["fused"].wrong == "first step: 0 of 2 batch norms ran fused"


def test_a_step_that_goes_stale_after_warm_up_is_wrong(monkeypatch):
    def with_doubled_gradients_later(model):
        calls = []

        def call(images):
            calls.append(None)
            output = model(images)
            return output if len(calls) < 10 else 2 * output - output.detach()

        cudnnfuse.fuse(model)
        return call

    monkeypatch.setitem(training.WRAPPERS, "fused", with_doubled_gradients_later)
    result = measured(("fused",), dropout=0.2)["fused"]
    assert result.wrong.startswith("steady step: gradient")
    assert result.clock_ms > 0


@pytest.mark.parametrize(("momentum", "wrong"), [(0.1, ""), (0.11, "first step: unmasked buffers")])
def test_other_masks_pass_but_hide_no_error(monkeypatch, tmp_path, momentum, wrong):
    def with_other_masks(model):
        model[0][1].momentum = momentum
        model[1].register_forward_pre_hook(lambda _, inputs: torch.manual_seed(9) and inputs)
        return model

    monkeypatch.setitem(training.WRAPPERS, "compile", with_other_masks)
    file = tmp_path / "yardstick.pt"
    eager = measured(("eager",), 0.5, file)["eager"]
    result = measured(("compile",), 0.5, file)["compile"]
    assert result.errors["outputs"] > 2 * eager.errors["outputs"] + 1e-3
    assert result.wrong.partition(" differ")[0] == wrong


def worker_with(request, is_waiting):
    worker = workers.Worker.__new__(workers.Worker)
    worker.request, worker.is_waiting = request, is_waiting
    return worker


@pytest.mark.parametrize(
    ("running", "waiting", "chosen"),
    [
        ([Request(0, 30)], [Request(0, 40)], 0),
        ([Request(20, 30)], [Request(0, 40), Request(0, 1)], None),  # no jumping the queue
        ([Request(0, 1, True)], [Request(0, 1, True), Request(0, 1)], 1),
        ([], [Request(60), Request(0, 40)], None),  # the prepared one is timed first
        ([], [Request(0, math.inf), Request(0, 1)], 0),
    ],
)
def test_who_gets_memory(running, waiting, chosen):
    waiting = [worker_with(request, True) for request in waiting]
    everyone = [worker_with(request, False) for request in running] + waiting
    assert workers.next_to_prepare(everyone, 80) is (None if chosen is None else waiting[chosen])


def test_peers_of_a_lost_process_are_tried_apart():
    board = jobs.Board([("unet", "eager"), ("unet", "fused")], "", None)
    board.update(Result("unet", "fused", failure="an illegal memory access"))
    board.note_loss(Task("unet", None, ("eager", "fused"), Method()), "it ended")
    assert [task.peers for task in board.to_retry] == [("eager",)]


def test_the_deadline_drops_peers_and_says_so(tmp_path, capsys):
    path = tmp_path / "jobs.json"
    with pytest.raises(SystemExit, match="dropped unet fused: still preparing"):
        jobs.main(["--jobs", "unet", "--peers", "fused", "--deadline", "0.3", "--json", str(path)])
    assert json.loads(path.read_text())["results"][0]["failure"] == workers.DROPPED
    assert capsys.readouterr().out.split()[-1] == "dropped"


def act(link, role):
    shortages = [torch.OutOfMemoryError()] if role == "is short of memory" else []

    def prepare():
        if shortages:
            raise shortages.pop()
        if role == "crashes":
            os._exit(3)
        link.report(("prepared", role))

    link.with_memory(10, prepare)
    link.wait_for_quiet()
    link.report(("begun", role))
    time.sleep(600 if role == "hangs" else 0.2)
    link.report(("ended", role))


@pytest.mark.slow
def test_workers_are_timed_alone_and_outlive_each_other(monkeypatch):
    monkeypatch.setattr(workers, "TURN_LIMIT_S", 5)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    events, losses = [], {}
    pool = workers.Pool(act, 80, math.inf, events.append, losses.__setitem__)
    pool.run(["works", "crashes", "hangs", "is short of memory"])
    assert losses == {
        "crashes": "its process ended with code 3",
        "hangs": "its process hung for 5 s",
    }
    for role in ("works", "is short of memory"):
        assert events[events.index(("begun", role)) + 1] == ("ended", role)


@pytest.mark.slow
def test_the_command(tmp_path):
    path = tmp_path / "jobs.json"
    options = ["--jobs", "detector-8", "--peers", "eager", "fused", "--profile=3", f"--json={path}"]
    command, root = [sys.executable, "-m", "benchmarks.jobs", *options], Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    eager, fused = json.loads(path.read_text())["results"]
    assert sum(fused["backends"].values()) > 100
    assert len(fused["kernels"]) == 3
    assert f"{eager['clock_ms'] / fused['clock_ms']:.3f}" in run.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_step_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    path = tmp_path / "step.json"
    options = ["--models=resnet18", "--batches=8", "--size=32", "--rounds=1", f"--json={path}"]
    step.main([*options, "--peers", "eager", "fused"])
    eager, fused = json.loads(path.read_text())["results"]
    assert min(eager["clock_ms"], fused["clock_ms"]) > 0
    assert sum(fused["backends"].values()) == 34
