"""The convolutions that `fuse` leaves bare: on cuDNN, or on its stand-in on the CPU."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import cudnnfuse
from benchmarks.networks import SplitBlock
from cudnnfuse._kernels.transpose import transposer
from cudnnfuse._ops.conv import rules
from cudnnfuse._planning import tuning
from cudnnfuse._runtime.cuda import driver
from cudnnfuse._runtime.side_stream import SideStream
from cudnnfuse._warmup import warm
from tests.ops.conv.cases import PASSES, convolutions
from tests.rewrite import twins
from tests.rewrite.conv_norm import mixed
from tests.rewrite.replay import emulator
from tests.support.oracle import laid_out


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 0)
    monkeypatch.setattr(mixed, "assert_ran_on", lambda device, plans: None)  # `passes` does that
    if request.param == "cpu":
        request.getfixturevalue("engines")
        emulator.install(monkeypatch)
    return request.param


def passes(plans):
    assert {plan.backend for plan in convolutions(plans)} == {"cudnn"}
    return Counter(plan.pattern for plan in convolutions(plans))


def stack(rank=2, norm=None):
    conv = getattr(nn, f"Conv{rank}d")
    norm = norm or getattr(nn, f"BatchNorm{rank}d")
    layers = conv(8, 16, 3, bias=False), norm(16), nn.ReLU(), conv(16, 8, 3, 2, 1)
    return mixed.randomised(nn.Sequential(*layers))


def sample(rank, device, channels_last=True):
    return laid_out(torch.randn(4, 8, *[8] * rank, device=device), channels_last).requires_grad_()


def test_complex_data_stays_with_torch(device):
    def body(net, x):
        y, weight = net.a(x).relu(), net.conv.weight
        return torch.conv2d(torch.complex(y, y.sin()), torch.complex(weight, weight.cos())).imag

    x = twins.sample(device=device, dtype=torch.float64)
    with cudnnfuse.use_backend("cudnn"):
        plans = twins.Twins(twins.Net(body).to(device).double()).check(x)
    assert not convolutions(plans)


@pytest.mark.parametrize("is_laid_out", [False, True], ids=["channels-first", "laid out"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_rank(device, rank, is_laid_out, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", 0 if is_laid_out else 1 << 30)
    with cudnnfuse.use_backend("cudnn"):
        plans = mixed.check(stack(rank), sample(rank, device, False), channels_last=False)
    assert passes(plans) == dict.fromkeys(PASSES, 2)
    assert {plan._problem.channels_last for plan in convolutions(plans)} == {is_laid_out}


def test_a_frozen_norm_s_convolution(device):
    with cudnnfuse.use_backend("cudnn"):
        plans = mixed.check(stack(norm=FrozenBatchNorm2d), sample(2, device))
    assert mixed.units(plans) == {"conv+bn+relu": 1}
    assert passes(plans)["dgrad"] == passes(plans)["wgrad"] == 2


def test_a_convolution_with_padded_groups(device):
    model = nn.Sequential(nn.BatchNorm2d(48), nn.Conv2d(48, 48, 3, groups=2))
    with cudnnfuse.use_backend("cudnn"):
        plans = mixed.check(model, mixed.images(device, (4, 48, 8, 8)))
    assert passes(plans) == dict.fromkeys(PASSES, 1)
    assert {plan._problem.channels for plan in convolutions(plans)} == {64}


def test_plans_run_in_a_replay_and_on_its_side_stream(device, monkeypatch):
    def late(self, work, *others, real=SideStream.late):
        seen.append(work.__name__)
        return real(self, work, *others)

    seen, model = [], mixed.randomised(SplitBlock(8, 16, pairs=2, residual=True))
    monkeypatch.setattr(SideStream, "late", late)
    with cudnnfuse.use_backend("cudnn"):
        plans = mixed.check(model, mixed.images(device), steps=7, replay=True)
    assert all(plan.replayed for plan in plans)
    assert passes(plans) == dict.fromkeys(PASSES, 6)
    assert seen.count("of_parameters") >= 5


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_tuning_a_model_that_is_being_replayed_lists_its_convolutions(device, monkeypatch):
    monkeypatch.setattr(warm, "_tuned", lambda problem: None)
    model = stack(norm=lambda channels: nn.GroupNorm(2, channels))
    model, input = cudnnfuse.fuse(model, replay=True), sample(2, device, False)
    for _ in range(6):
        model(input).sum().backward()
    assert cudnnfuse.status(model).regions[0].replays
    assert not convolutions(cudnnfuse.warmup(model, input))
    assert len(convolutions(cudnnfuse.warmup(model, input, tune=True))) == 6


JOB = """
import json, torch, cudnnfuse
from tests.ops.conv.test_fused import passes, sample, stack
model = cudnnfuse.fuse(stack().to("cuda", memory_format=torch.channels_last))
with cudnnfuse.record() as plans:
    with torch.autocast("cuda", torch.bfloat16):
        output = model(sample(2, "cuda"))
    output.backward(torch.ones_like(output))
print(json.dumps([passes(plans), cudnnfuse.cache_info().builds]))
"""


@pytest.mark.gpu
def test_a_new_process_runs_the_tuned_plans_and_builds_nothing(monkeypatch):
    def microseconds(timer, plan):
        return 1.0 if "_cudnn_plan" in plan.run.__qualname__ else 10.0

    monkeypatch.setattr(tuning.Timer, "microseconds", microseconds)
    # A kernel that an earlier test has loaded would not reach this test's empty store.
    monkeypatch.setattr(driver.gpu(torch.device("cuda", 0)), "_kernels", {})
    transposer.cache_clear()
    model = stack().to("cuda", memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        assert not convolutions(cudnnfuse.warmup(model, sample(2, "cuda")))
        plans = cudnnfuse.warmup(model, sample(2, "cuda"), tune=True)
    assert passes(plans) == dict.fromkeys(PASSES, 2)
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    job = subprocess.run([sys.executable, "-c", JOB], text=True, capture_output=True)
    assert job.returncode == 0, job.stderr
    assert "leaked" not in job.stderr
    assert json.loads(job.stdout.splitlines()[-1]) == [dict.fromkeys(PASSES, 2), 0]
