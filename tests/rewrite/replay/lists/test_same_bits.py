"""A launch list gives the bits of the ops that it stands for, wherever its tensors lie."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.ops import FrozenBatchNorm2d

import cudnnfuse
from benchmarks.networks.detector import PoolPyramid, SplitBlock
from cudnnfuse._ops.conv import rules

from ...blocks import networks as blocks
from ...conv_norm.mixed import randomised, stage
from ...twins import CHANNELS, sample
from ..loops import gradients, loss_of, network, smooth
from ..test_repeatability import DRAWS

STEPS = 5
SLOW = [] if torch.cuda.is_available() else [pytest.mark.slow]  # The emulator compiles with g++.


def run_twins(make, runs, monkeypatch, x, autocast=None, backend=None):
    """Every tensor is kept and more are made, so that each step has other addresses."""
    original, results = make(), []
    for is_allowed in ("0", "1"):
        monkeypatch.setenv("CUDNNFUSE_REPLAY", is_allowed)
        net, steps = cudnnfuse.fuse(copy.deepcopy(original), replay=False), []
        torch.manual_seed(3)
        for index in range(STEPS):
            net.zero_grad()
            with cudnnfuse.record() as plans:
                with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
                    output = net(x * (1 + index))
                loss_of(output.float()).backward()
            fillers = [x.new_ones(4 << bits) for bits in range(16)]
            steps.append((output.detach(), gradients(net), torch.rand(2, device=x.device), fillers))
        assert len(runs) == int(is_allowed) * 2 * (STEPS - 3)
        assert not backend or backend in {plan.backend for plan in plans}
        results.append((steps, net.state_dict(), plans))
    torch.testing.assert_close(results[1][:2], results[0][:2], rtol=0, atol=0)
    assert results[1][2] == results[0][2]
    return {plan.op for plan in plans}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


either_way = pytest.mark.parametrize("wrap", [nn.Sequential, Checkpointed])


@either_way
@pytest.mark.parametrize("draw", ["dropout in place", "a mixture", "noise", "probabilities"])
def test_random_numbers_follow_the_seed(device, draw, wrap, runs, monkeypatch):
    make = partial(network, device, lambda n, x: smooth(n, DRAWS[draw](n.c(x) * 2)))
    run_twins(lambda: wrap(make()), runs, monkeypatch, sample(device=device))


def bottlenecks(norm=nn.BatchNorm2d):
    return randomised(nn.Sequential(*stage(CHANNELS, 8, 2, norm)))


def mobile():
    return MBConv(MBConvConfig(2, 3, 1, CHANNELS, CHANNELS, 1), 0.0, nn.BatchNorm2d)


def detector():
    return nn.Sequential(SplitBlock(CHANNELS, 16, residual=True), PoolPyramid(16))


@either_way
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (bottlenecks, "gram"),
        pytest.param(partial(blocks.network, blocks.every_pattern), "dense_layer", marks=SLOW),
        pytest.param(partial(bottlenecks, FrozenBatchNorm2d), "conv_norm_act", marks=SLOW),
        pytest.param(mobile, "depthwise", marks=SLOW),
        pytest.param(detector, "cat", marks=SLOW),
    ],
)
def test_the_kernels(kernel_device, make, op, wrap, runs, monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    for name in ("OUTPUT_BYTES", "BYTES_PER_CHANNEL", "PASS_BYTES", "LAYOUT_BYTES"):
        monkeypatch.setattr(rules, f"MIN_{name}", 0)
    x = sample((2, CHANNELS, 6, 6), kernel_device)
    autocast = None if op == "dense_layer" else torch.bfloat16  # Its features need one dtype.
    ops = run_twins(lambda: wrap(make()).to(x.device), runs, monkeypatch, x, autocast, "cuda")
    assert op in ops


@pytest.mark.gpu
def test_cudnn_s_plans(runs, monkeypatch):
    x = sample((4, CHANNELS, 8, 8), "cuda")
    with cudnnfuse.use_backend("cudnn"):
        run_twins(lambda: bottlenecks().cuda(), runs, monkeypatch, x, torch.bfloat16, "cudnn")
