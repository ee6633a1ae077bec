"""A region's first call finds its kernels by skipping its launches, which changes nothing."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.norm import cuda as norm_cuda
from cudnnfuse._rewrite import precompile
from cudnnfuse._runtime.cuda import compiler, driver
from cudnnfuse._runtime.recording import may_compile_in_background
from tests.support.emulator import EmulatedGpu

from .conv_norm.mixed import randomised, stage, step
from .twins import CHANNELS, sample


def network():
    head = nn.MaxPool2d(2), nn.Dropout(0.3), nn.Flatten(), nn.Linear(32, 4)
    return randomised(nn.Sequential(*stage(CHANNELS, 8, 2), *head))


@pytest.fixture
def requests(kernels, monkeypatch):
    """Each kernel that a plan asks for, and whether precompilation was the first to ask."""
    kind, seen = type(driver.gpu(torch.device(kernels.device))), {}

    def kernel(self, variant, purpose, real=kind.kernel):
        seen.setdefault(variant, may_compile_in_background())
        return real(self, variant, purpose)

    monkeypatch.setattr(kind, "kernel", kernel)
    monkeypatch.setattr(EmulatedGpu, "limits", EmulatedGpu.limits._replace(shared_bytes=160 << 10))
    monkeypatch.setattr(precompile, "is_nvidia", lambda device: True)
    monkeypatch.setattr(precompile, "MIN_OPERATIONS", 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    for name in ("OUTPUT_BYTES", "BYTES_PER_CHANNEL", "PASS_BYTES", "LAYOUT_BYTES"):
        monkeypatch.setattr(rules, f"MIN_{name}", 0)
    return seen


@pytest.mark.parametrize("is_cold", [True, False])
def test_it_finds_the_kernels_and_changes_nothing(kernels, requests, is_cold, monkeypatch):
    monkeypatch.setattr(precompile, "MAX_LAUNCHES_IF_WARM", 1000 if is_cold else 2)
    monkeypatch.setattr(compiler, "pending_compilations", lambda: 0)
    stock, x = network().to(kernels.device), sample((2, CHANNELS, 6, 6), kernels.device)
    results = []
    for min_operations in (0, 1000):
        monkeypatch.setattr(precompile, "MIN_OPERATIONS", min_operations)
        net = cudnnfuse.fuse(copy.deepcopy(stock))
        with cudnnfuse.record() as plans:
            found = step(net, x)
        versions = [each._version for each in (x, *net.state_dict().values())]
        results.append((found, versions, torch.rand(2, device=x.device), plans))
    torch.testing.assert_close(results[0][:3], results[1][:3], rtol=0, atol=0)
    assert results[0][3] == results[1][3]
    assert {plan.backend for plan in plans} == {"cuda"}
    assert set(requests.values()) == ({True} if is_cold else {True, False})


def test_a_plan_s_constants_are_computed(kernels, requests, monkeypatch):
    def forward(problem, options, real=norm_cuda.forward):
        constants.append((may_compile_in_background(), torch.full((64,), 0.25).sum().item()))
        return real(problem, options)

    constants, x = [], sample(device=kernels.device)
    monkeypatch.setattr(norm_cuda, "forward", forward)
    cudnnfuse.fuse(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU()).to(x.device))(x)
    assert constants == [(True, 16)]


def test_a_region_with_hidden_effects_gets_none(kernels, requests):
    @torch.compiler.allow_in_graph
    def counted(x):
        calls.append(type(x))
        return x + 1

    class Net(nn.BatchNorm2d):
        def forward(self, x):
            return counted(super().forward(x).relu())

    calls, x = [], sample(device=kernels.device)
    cudnnfuse.fuse(nn.Sequential(Net(CHANNELS)).to(x.device))(x)
    assert calls.count(torch.Tensor) == 1
    assert set(requests.values()) == {False}


def test_a_compilation_in_the_background_is_waited_for_and_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))
    variant, before = compiler.Variant("finalize.cuh", "finalize"), compiler.pending_compilations()
    assert compiler.compile_later(variant, "sm_90", "")
    assert compiler.pending_compilations() == before + 1
    cubin = compiler.cubin_for(variant, "sm_90", "")
    assert not (cubin.from_disk or compiler.compile_later(variant, "sm_90", ""))
    assert compiler.cubin_for(variant, "sm_90", "").image == cubin.image
    assert compiler.pending_compilations() == before


PROGRAM = """
import threading, torch, torchvision, cudnnfuse
from cudnnfuse._runtime.cuda import compiler

threads, real = [], compiler.compile_variant
compiler.compile_variant = lambda *x: threads.append(threading.current_thread().name) or real(*x)
torch.manual_seed(0)
torch.backends.cudnn.deterministic = True
model = cudnnfuse.fuse(torchvision.models.resnet50().cuda())
with torch.autocast("cuda", torch.bfloat16):
    loss = model(torch.randn(32, 3, 128, 128, device="cuda")).float().square().mean()
loss.backward()
in_background = sum(name.startswith("cudnnfuse") for name in threads)
print(len(threads), in_background, loss.item(), model.conv1.weight.grad.sum().item())
"""


@pytest.mark.gpu
def test_a_cold_process_compiles_in_parallel_and_leaves_the_cache_complete(tmp_path):
    def run(**variables):
        environment = {**os.environ, "CUDNNFUSE_CACHE_DIR": str(tmp_path), **variables}
        command, root = (sys.executable, "-c", PROGRAM), Path(__file__).parents[2]
        return subprocess.check_output(command, cwd=root, env=environment, text=True).split()

    (compiled, in_background, *cold), warm = run(), run(CUDNNFUSE_ON_MISS="error")
    assert int(in_background) >= int(compiled) - 3 >= 5
    assert warm == ["0", "0", *cold]
