"""Replay draws the random numbers and gives the bits of a run without it."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import stochastic_depth

import cudnnfuse
from cudnnfuse._rewrite.replay import graphs

from ..twins import CHANNELS
from .loops import (
    STEPS,
    always,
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


DRAWS = {
    "dropout": lambda y: F.dropout(y, 0.3),
    "dropout in place": lambda y: F.dropout(y, 0.3, inplace=True),
    "dropout of a slice": lambda y: F.dropout(y[:, :, ::2], 0.3),
    "dropout of channels": lambda y: F.dropout2d(y, 0.3),
    "alpha dropout": lambda y: F.alpha_dropout(y, 0.3, True),
    "stochastic depth": lambda y: stochastic_depth(y, 0.4, "row"),
    "noise": lambda y: y + torch.randn_like(y) * torch.rand(1, device=y.device, dtype=y.dtype),
    "probabilities": lambda y: y * torch.bernoulli(y.detach().sigmoid()),
    "a mixture": lambda y: stochastic_depth(F.dropout(stochastic_depth(y, 0.4, "row")), 0.2, "row"),
    "integers": lambda y: y * torch.randint(1, 9, (y.shape[-1],), device=y.device),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_in_inference_mode(device, draw, launches):
    @torch.inference_mode()
    def step(net, context):
        return net(batch(net)), torch.rand(2, device=device)

    make = partial(network, device, lambda n, x: smooth(n, DRAWS[draw](n.c(x) * 2)))
    run_twins(make, step, STEPS, launches)


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_are_new_at_each_step_and_follow_the_seed(device, draw, launches):
    def step(net, context):
        x = context.setdefault("x", batch(net))
        loss_of(output := net(x)).backward()
        return output.detach(), torch.rand(2, device=device), gradients(net)

    make = partial(network, device, lambda n, x: smooth(n, DRAWS[draw](n.c(x) * 2)))
    *_, (before, _, _), (last, _, _) = run_twins(make, step, STEPS, launches)
    assert not torch.equal(before, last)
    assert len(launches) == 2 * (STEPS - 4)


def test_drop_path_keeps_the_graph_whole(device, monkeypatch):
    def body(n, x):
        return smooth(n, stochastic_depth(n.c(x), 0.4, "row") * torch.rand(1, device=x.device))

    monkeypatch.delattr(graphs.Capture, "insert")
    net = always(network(device, body))
    for _ in range(STEPS):
        with cudnnfuse.record() as plans:
            net(batch(net))
    assert all(plan.replayed for plan in plans)


def test_a_capture_leaves_the_masks_of_a_running_replay_alone(device, launches):
    def make():
        first = partial(nn.Conv2d, CHANNELS, CHANNELS, 1)
        return nn.ModuleList(network(device, with_dropout, first=first()) for _ in range(2))

    results = []
    for replay in (False, True):
        torch.manual_seed(0)
        early, late = (cudnnfuse.fuse(net, replay=replay) for net in make())
        x, outputs = batch(early), []
        for index in range(2 * STEPS):
            if device == "cuda":
                torch.cuda._sleep(20_000_000)
            with torch.no_grad():
                outputs += [net(x) for net in (early, late)[: 1 + (index >= STEPS)]]
        results.append(outputs)
    assert len(set(launches)) == 2
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_inductor_leaves_the_draws_to_each_replay(device, launches):
    net = network(device, with_dropout, first=nn.Conv2d(CHANNELS, CHANNELS, 1))
    x, outputs = batch(cudnnfuse.fuse(net, inductor=True, replay=True)), []
    for index in range(STEPS):
        torch.manual_seed(index % 2)
        loss_of(output := net(x)).backward()
        outputs.append(output.detach())
    assert len(launches) == 2 * (STEPS - 4)
    assert not torch.equal(*outputs[-2:])
    torch.testing.assert_close(outputs[-2:], outputs[:2], rtol=0, atol=0)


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
