"""The jobs benchmark runs, notices a wrong step, and loses no figures to another's failure."""

import json
import math
import os
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import cudnnfuse
from benchmarks import jobs, long_tail, training, workers
from benchmarks.job_list import AS_WRITTEN_JOBS, GROUP_NORM_JOBS, JOBS, TEN_JOBS, shrunk
from benchmarks.job_worker import Method, Result, Task, drop_shared_peaks, measure
from benchmarks.networks import Detector, UNet, unit
from benchmarks.timing import default_device
from benchmarks.workers import Request
from benchmarks.yardstick import check_plans


def small_network(dropout=0.0):
    body = [unit(3, 8), nn.Dropout2d(dropout), unit(8, 8)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000))


def measured(peers, dropout=0.0, file=None, job=None, **settings):
    """A worker's results, with this process as the worker."""
    results, threads = {}, torch.get_num_threads()
    link = SimpleNamespace(
        report=lambda result: results.update({result.peer: result}),
        with_memory=lambda gb, work, searches=False: work(),
        wait_for_quiet=lambda: None,
    )
    job = job or training.Job(partial(small_network, dropout), 16, (8,), **settings)
    measure(link, Task("small", job, peers, Method(rounds=3, steps=1), file))
    torch.set_num_threads(threads)
    return results


def test_a_job_with_checkpoints_is_checked_against_one_without():
    results = measured(("eager", "fused"), job=shrunk(JOBS["checkpointed"]))
    assert [each.wrong or each.failure for each in results.values()] == ["", ""]
    assert ["buffers" in results[peer].errors for peer in ("eager", "fused")] == [False, True]


def test_the_networks_have_the_published_sizes():
    with torch.device("meta"):
        detector, unet = Detector(), UNet(classes=2)
        maps = detector(torch.empty(2, 3, 640, 640))
        assert unet(torch.empty(2, 3, 512, 512)).shape == (2, 2, 512, 512)
    assert [m.shape[1:] for m in maps] == [(c, s, s) for s in (80, 40, 20) for c in (64, 80)]
    assert sum(p.numel() for p in detector.parameters()) == 11_166_544
    assert sum(p.numel() for p in unet.parameters()) == 31_037_698


def test_a_peak_that_counts_another_peer_s_pool_is_not_reported():
    shares = {"eager": None, "fused": 0.9, "fused-channels-first": 1.0, "fused-no-replay": 0.0}
    results = [Result("job", x, replayed=shares[x], peak_gb=2, held_gb=2) for x in shares]
    drop_shared_peaks(results)
    unreported = [(math.isnan(each.peak_gb), math.isnan(each.held_gb)) for each in results]
    assert unreported == [(False, False), (False, False), (True, True), (False, False)]


def test_changing_sizes_is_outside_the_ten():
    assert len(TEN_JOBS) == 10
    assert jobs.parse_options([], on_gpu=True).jobs == list(TEN_JOBS)
    job = JOBS["changing-sizes"]
    assert len(set(job.sizes)) == len(job.sizes) == job.timed_steps.stop


def test_jobs_with_changing_sizes_time_the_steps_that_they_name(monkeypatch):
    steps = []
    monkeypatch.setitem(training.WRAPPERS, "eager", lambda m: lambda x: steps.append(x) or m(x))
    monkeypatch.setattr(training.Trainer, "now", lambda self: self.position**2 / 1e3)
    job = training.Job(small_network, 4, (8, 6, 4), timed_steps=range(7, 9))
    assert measured(("eager",), job=job)["eager"].rounds_ms == pytest.approx([(9**2 - 7**2) / 2])
    assert [x.shape[-1] for x in steps[-7:]] == [8, 6, 4] * 2 + [8]
    quick, _ = jobs.plan_tasks(jobs.parse_options(["--jobs", "faster-rcnn"], True), True, "")
    assert [task.peers for task in quick] == [("eager",), ("fused",)]


def test_the_long_tail_reports_what_is_wrong():
    sizes = long_tail.draw_sizes(1000, range(448, 737, 32))
    counts = Counter(sizes)
    assert len(counts) > 55
    assert min(counts.values()) < 4 < 100 < max(counts.values())
    run = partial(long_tail.Run, replayed=0.9, reserved_gb=(4, 4), host_gb=(2, 2), digest="a")
    runs = {name: run(name, seconds=9 if name == "eager" else 5) for name in long_tail.RUNS}
    assert not list(long_tail.faults_in(runs, on_gpu=True))
    runs["fused"] = run("fused", seconds=10, reserved_gb=(4, 5))
    runs["fused-replay"] = run("fused-replay", digest="b", replayed=0)
    assert len(list(long_tail.faults_in(runs, on_gpu=True))) == 4


def test_the_long_tail_names_the_first_step_that_differs():
    def run(*sums):
        return long_tail.Run("", checksums=tuple(zip([(8, 8), (4, 8)] * 2, sums, strict=True)))

    found = long_tail.first_difference(run(1, 2, 3, 4), run(1, 2, 5, 6))
    assert found == "first in the outputs of step 2: call 2 at (8, 8), after call 1 at (4, 8)"
    assert (
        long_tail.first_difference(run(1, 2, 3, 4), run(1, 2, 3, 4)) == "but in no step's outputs"
    )


@pytest.mark.parametrize(
    ("name", "parameters", "input_shape"),
    [
        ("r2plus1d", 31_505_325, (16, 3, 16, 112, 112)),
        ("ecapa", 22_150_912, (128, 200, 80)),
        ("nnunet", 31_199_796, (2, 4, 128, 128, 128)),
        ("diffusion-unet", 113_673_219, (64, 3, 64, 64)),
        ("autoencoder", 83_653_863, (4, 3, 256, 256)),
    ],
)
def test_full_sized_batches_fit_their_networks(name, parameters, input_shape):
    job = JOBS[name]
    with torch.device("meta"), torch.no_grad():
        model, batch = job.model(), job.task.draw(job.batch, *job.sizes)
        assert job.task.loss(job.task.outputs(model(*batch.inputs)), batch).shape == ()
    assert batch.inputs[0].shape == input_shape
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_groups_and_layouts_are_chosen_by_name():
    arguments = ["--jobs", "as-written", "group-norm", "ecapa", "--peers", "compile", "fused"]
    options = jobs.parse_options(arguments, on_gpu=True)
    assert options.jobs == [*AS_WRITTEN_JOBS, *GROUP_NORM_JOBS]
    quick, compiled = jobs.plan_tasks(options, True, "")
    assert not any(task.job.channels_last for task in quick)
    assert len(compiled) == 10
    assert [task.name for task in compiled if task.peers == ("fused",)] == ["ecapa"]
    quick, _ = jobs.plan_tasks(jobs.parse_options(["--layout=channels-first"], True), True, "")
    assert [task.job.channels_last for task in quick] == [False] * 10


@pytest.mark.parametrize(
    ("name", "layout"), [("autoencoder", torch.channels_last), ("nnunet", torch.channels_last_3d)]
)
def test_layouts_differ_in_strides_alone(name, layout):
    def tensors(peer):
        trainer = training.Trainer(shrunk(JOBS[name]), peer, torch.device("cpu"))
        return [*trainer.batches[0].inputs, *trainer.model.parameters()]

    for first, last in zip(tensors("fused"), tensors("fused-channels-last"), strict=True):
        assert torch.equal(first, last)
        assert first.is_contiguous()
        assert last.dim() < 4 or last.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("precision", [torch.float16, torch.float32])
def test_other_precisions_pass_but_hide_no_error(monkeypatch, precision):
    def with_larger_gradients(model):
        model[0][0].weight.register_hook(lambda grad: 2 * grad)
        return model

    monkeypatch.setitem(training.WRAPPERS, "compile", with_larger_gradients)
    results = measured(("compile", "eager", "fused-channels-first"), precision=precision)
    assert results.pop("compile").wrong.startswith("first step: gradients differ")
    for result in results.values():
        assert (result.failure, result.wrong) == ("", "")
        assert 0 < result.errors["gradients"] < 0.1


def test_a_step_that_overflows_is_neither_checked_nor_timed():
    job = training.Job(small_network, 16, (8,), precision=torch.float16)
    trainer = training.Trainer(job, "eager", default_device(), loss_scale=2.0**26)
    trainer.first_step()
    assert trainer.scaler.get_scale() < 2.0**26
    assert all(p.grad.abs().max() < 10 for p in trainer.model.parameters())
    assert trainer.model[0][1].num_batches_tracked == 1

    is_finite = []
    trainer.optimizer.register_step_post_hook(
        lambda optimizer, *_: is_finite.append(not optimizer.found_inf)
    )
    trainer.scaler.update(new_scale=2.0**26)
    trainer.round_ms(2)
    assert (is_finite[0], is_finite[-3:]) == (False, [True] * 3)
    assert all(p.isfinite().all() for p in trainer.model.parameters())

    trainer.model[0][0].weight.register_hook(lambda grad: grad * math.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        trainer.first_step()


def test_a_job_without_batch_norms_needs_no_plans_of_them():
    trainer = training.Trainer(shrunk(JOBS["nnunet"]), "fused", torch.device("cpu"))
    result = Result("nnunet", "fused")
    plan = SimpleNamespace(backend="cuda", direction="forward", op="norm", pattern="in+leaky_relu")
    trainer.forward_plans = [plan] * 10
    check_plans(result, trainer, trainer.forward_plans)
    trainer.forward_plans.pop()
    assert result.backends == {"cuda": 10}
    with pytest.raises(AssertionError, match="9 of 10 group and instance norms"):
        check_plans(result, trainer, trainer.forward_plans)


def test_only_fused_peers_get_the_options_for_fuse(monkeypatch):
    seen = []
    for peer in ("eager", "fused"):
        monkeypatch.setitem(training.WRAPPERS, peer, lambda m, **options: seen.append(options) or m)
    measured(("eager", "fused"), fuse_options={"replay": False})
    assert [options for options in seen if options] == [{"replay": False}]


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
    path, kernels = tmp_path / "jobs.json", tmp_path / "kernels.txt"
    options = ["--jobs", "detector-8", "--peers", "eager", "fused", "--profile=3", f"--json={path}"]
    options.append(f"--kernels={kernels}")
    command, root = [sys.executable, "-m", "benchmarks.jobs", *options], Path(__file__).parents[1]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    eager, fused = json.loads(path.read_text())["results"]
    assert sum(fused["backends"].values()) > 100
    assert len(fused["kernels"]) > 3
    assert all(f" x {name}\n" in kernels.read_text() for _, _, name in fused["kernels"])
    assert f"{eager['clock_ms'] / fused['clock_ms']:.3f}" in run.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_first_step_is_timed_with_empty_caches(tmp_path, monkeypatch):
    path, caches = tmp_path / "jobs.json", []
    start = workers.Worker.__init__

    def noting(self, work, task):
        caches.append(Path(os.environ["CUDNNFUSE_CACHE_DIR"]))
        assert not caches[-1].exists()
        start(self, work, task)

    monkeypatch.setattr(workers.Worker, "__init__", noting)
    jobs.main(["--first-step", "--jobs=unet-fp16", "--peers", "eager", "fused", f"--json={path}"])
    eager, fused = json.loads(path.read_text())["results"]
    assert min(eager["first_step_s"], fused["first_step_s"]) > 0
    assert fused["backends"] and not eager["backends"]
    assert len(set(caches)) == 2
