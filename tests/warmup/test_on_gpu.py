"""The real backends, the real timer and real new processes."""

import json
import math

import pytest
import torch

import cudnnfuse
from benchmarks.startup import run_module
from cudnnfuse._ops.conv import rules
from cudnnfuse._planning import Settings, clear_plans, prepare
from cudnnfuse._planning.tuning import tune
from cudnnfuse._runtime import store as _store
from cudnnfuse._warmup import manifest
from cudnnfuse._warmup.warm import warm
from tests.support.fakes import CPU, problem
from tests.support.problems import EVERY_KIND, POOL
from tests.warmup.networks import Tiny

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("backend", ["auto", "cudnn"])
def test_a_new_process_trains_on_a_warmed_manifest_without_building(cli, tmp_path, backend):
    shipped = manifest.read_manifest(manifest.find_manifest("resnet18"), CPU)
    manifest.write_manifest([p for p in shipped if p.shape[0] == 32], tmp_path / "job.toml", "")
    run_module(["cudnnfuse", "warmup", str(tmp_path / "job.toml"), "--json"], backend=backend)
    assert cli("cache", "verify").code == 0
    job = ["benchmarks.startup", "--job", "--model", "torchvision:resnet18", "--batch-size", "32"]
    result = run_module(job, backend=backend, on_miss="error")
    assert result["builds"] == 0
    assert result["disk_hits"] == result["size"] > 0
    assert all(map(math.isfinite, result["losses"]))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_a_dry_run_predicted_what_the_gpu_runs(cli, tmp_path, name, monkeypatch):
    saved, real = tmp_path / "real.toml", set()
    for capability in ((9, 0), (8, 0), (7, 5)):  # with all fused convolutions, some, and none
        monkeypatch.setattr(rules, "capability", lambda device, own=capability: own)
        assert cli("warmup", "--model", f"torchvision:{name}", "--save", saved).code == 0
        real.update(manifest.read_manifest(saved, CPU))
    predicted = manifest.read_manifest(manifest.find_manifest(name), CPU)
    assert real == {p for p in predicted if p.shape[0] == 32}


def test_every_kind_of_problem_can_be_warmed():
    with cudnnfuse.use_backend("cudnn"):
        ran = {warm(kind.replace(device=GPU)).info.backend for kind in EVERY_KIND}
    assert {"cudnn", "cuda"} <= ran


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("fusion", [{"residual": "plain"}, {"pool": POOL}], ids=["add", "pool"])
def test_tuning_finds_every_candidate_right_and_auto_follows_it(direction, fusion, monkeypatch):
    posed = problem(direction, (24, 64, 28, 28), device=GPU, **fusion)
    outcome = tune(posed, Settings())
    assert outcome.rejected == []
    assert outcome.timed >= 2
    assert 0 < outcome.winner.microseconds <= outcome.untuned_microseconds
    warm(posed)
    clear_plans()
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    info = prepare(posed, Settings()).info
    assert (info.backend, info.reason[:13]) == (outcome.winner.backend, "tuned (cache)")


def test_a_damaged_cudnn_plan_is_rebuilt(cache):
    def is_loaded():
        clear_plans()
        plan = prepare(problem(shape=(6, 72, 5, 5), device=GPU), Settings("cudnn"))
        assert plan.info.backend == "cudnn"
        return plan.from_disk

    assert [is_loaded(), is_loaded()] == [False, True]
    (path,) = cache.glob("cudnn_plan-*")
    path.write_bytes(path.read_bytes()[:-100])
    assert [is_loaded(), is_loaded()] == [False, True]
    assert {found.state for found in _store.inspect(cache)} == {"ok"}


def test_warmup_keeps_the_gpus_random_state():
    model = cudnnfuse.fuse(Tiny().to(GPU, memory_format=torch.channels_last))
    input = torch.randn(6, 8, 8, 3, device=GPU).movedim(-1, 1)
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16):
        plans = cudnnfuse.warmup(model, input)
    assert {plan.backend for plan in plans} <= {"cuda", "cudnn"}
    assert {plan.direction for plan in plans} == {"forward", "backward"}
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert model[1].num_batches_tracked == 0


def test_info_finds_every_backend_working(cli):
    data = json.loads(cli("info", "--json").out)
    assert data["gpus"][0] == torch.cuda.get_device_name(0)
    assert [backend["reason"] for backend in data["backends"].values()] == [None] * 3
