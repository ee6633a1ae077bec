"""Replay draws the random numbers and gives the bits of a run without it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from ..twins import CHANNELS
from .loops import (
    STEPS,
    batch,
    gradients,
    loss_of,
    network,
    smooth,
)


def run_twins(make, step, steps, launches):
    """A replayed model and one that is only fused: what each loop returns, and the final state."""
    results, original = [], make()
    for replay in (False, True):
        net = cudnnfuse.fuse(copy.deepcopy(original), replay=replay)
        torch.manual_seed(3)
        context = {}
        results.append(([step(net, context) for _ in range(steps)], net.state_dict()))
        assert bool(launches) == replay
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    return results[1][0]


def with_dropout(n, x):
    return smooth(n, F.dropout(n.first(x), 0.3, n.training))


def test_random_numbers_are_new_at_each_step_and_follow_the_seed(device, launches):
    def step(net, context):
        x = context.setdefault("x", batch(net))
        loss_of(output := net(x)).backward()
        return output.detach(), torch.rand(2, device=device), gradients(net)

    make = partial(network, device, with_dropout, first=nn.Conv2d(CHANNELS, CHANNELS, 1))
    *_, (before, _, _), (last, _, _) = run_twins(make, step, STEPS, launches)
    assert not torch.equal(before, last)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_two_hundred_steps_give_the_same_bits(dtype, launches, monkeypatch):
    from torchvision.models.resnet import Bottleneck, ResNet

    def make():
        net = ResNet(Bottleneck, [1, 2, 1, 1], num_classes=10)
        net.fc = nn.Sequential(nn.Dropout(0.2), net.fc)
        return net.to("cuda", memory_format=torch.channels_last)

    def step(net, context):
        if not context:
            context["optimizer"] = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
            context["scaler"] = torch.amp.GradScaler(enabled=dtype == torch.float16)
        optimizer, scaler = context.values()
        images = torch.randn(8, 64, 64, 3, device="cuda").movedim(-1, 1)
        with torch.autocast("cuda", dtype):
            loss = F.cross_entropy(net(images), torch.randint(10, (8,), device="cuda"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        losses = run_twins(make, step, 200, launches)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(launches) == 2 * 200 - 8
    assert torch.stack(losses).isfinite().all()
