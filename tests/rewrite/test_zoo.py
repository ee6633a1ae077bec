"""Real networks match their stock selves, and every one of their batch norms is fused."""

import copy
from collections import Counter

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import StochasticDepth

import cudnnfuse

from .twins import assert_ran_on, patterns, sample
from .zoo import QUICK, SLOW, digits_accuracy, norms_of

networks = pytest.mark.parametrize(
    "network",
    [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)],
    ids=lambda network: network.name,
)


def train_step(model, optimizer, images):
    """The output, the gradients and the buffers of one step, each as one fp64 vector."""
    torch.manual_seed(1)
    optimizer.zero_grad()
    output = model(images.to(next(model.parameters()).dtype))
    output = output["out"] if isinstance(output, dict) else output
    labels = torch.randint(10, output[:, 0].shape).to(output.device)
    F.cross_entropy(output, labels).backward()
    optimizer.step()
    groups = [output], [p.grad for p in model.parameters()], model.buffers()
    return [torch.cat([each.detach().double().flatten() for each in group]) for group in groups]


def with_optimizers(*models):
    return [(model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)) for model in models]


def assert_all_fused(network, model, plans):
    expected = network.calls(next(model.parameters()).dtype)
    # On a GPU, a large depthwise convolution takes in the norm before it.
    forward = (plan.pattern for plan in plans if plan.direction == "forward")
    assert Counter(each.partition("+depthwise")[0] for each in forward if "bn" in each) == expected
    for direction in ("forward", "backward"):
        # A gate's norm is also that of a mean.
        calls = patterns((plan for plan in plans if plan.op != "excite"), direction)
        assert sum(name.count("bn") * n for name, n in calls.items()) == len(norms_of(model))


@networks
def test_three_steps_in_fp64(network):
    stock = network.build().double()
    fused, reference = with_optimizers(cudnnfuse.fuse(copy.deepcopy(stock)), stock)
    for _ in range(3):
        images = sample((4, 3, network.side, network.side))
        with cudnnfuse.record() as plans:
            results = train_step(*fused, images)
        assert_all_fused(network, stock, plans)
        for actual, expected in zip(results, train_step(*reference, images), strict=True):
            assert (actual - expected).abs().max() <= 1e-6 * expected.abs().max()


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
@networks
def test_three_steps_in_fp32(network, device, monkeypatch):
    """Rounding flips a few ReLUs, and a deep net amplifies each flip. So every step starts from
    the reference's state, and gradients are judged as a whole, beside stock torch's own error."""
    # oneDNN can crash in the backward of a strided 1x1 convolution on three channels.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    stock = network.build().to(device)
    for module in stock.modules():
        if isinstance(module, (nn.Dropout, StochasticDepth)) and module.p:
            module.p = 1e-12  # the same graph, without masks that depend on the dtype
        elif isinstance(module, DropPath):
            module.drop_prob = 1e-12
    fused, stock, exact = with_optimizers(
        cudnnfuse.fuse(copy.deepcopy(stock)), stock, copy.deepcopy(stock).double()
    )
    for module in (*stock[0].modules(), *exact[0].modules()):
        # On a GPU, torch 2.11 gets the gradient of a padded channels-last pool wrong.
        if isinstance(module, nn.AvgPool2d):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    for _ in range(3):
        images = sample((8, 3, 64, 64), device)
        for model, _ in (fused, stock):
            model.load_state_dict(exact[0].state_dict())
        with cudnnfuse.record() as plans:
            output, gradients, buffers = train_step(*fused, images)
        assert_ran_on(device, plans)
        assert_all_fused(network, stock[0], plans)
        exact_output, exact_gradients, exact_buffers = train_step(*exact, images)
        stock_output, stock_gradients, _ = train_step(*stock, images)
        allowed = 2 * (stock_output - exact_output).abs().max() + 1e-3 * exact_output.abs().max()
        assert (output - exact_output).abs().max() <= allowed
        torch.testing.assert_close(buffers, exact_buffers, rtol=1e-3, atol=1e-4)
        allowed = 2 * (stock_gradients - exact_gradients).norm() + 0.05 * exact_gradients.norm()
        assert (gradients - exact_gradients).norm() <= allowed


@pytest.mark.slow
def test_pretrained_logits():
    """Downloads its weights."""
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    model = cudnnfuse.fuse(copy.deepcopy(stock).to(memory_format=torch.channels_last))
    images = sample((2, 3, 96, 96))
    with torch.no_grad(), cudnnfuse.record() as plans:
        logits, expected = model(images), stock.double()(images.double())
    calls = {"bn+relu+maxpool": 1, "bn+relu": 8, "bn+bn+add+relu": 3, "bn+add+relu": 5}
    assert patterns(plans) == calls
    torch.testing.assert_close(logits.double(), expected, rtol=0, atol=1e-4)


def test_training_on_the_digits(device):
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, bias=False), nn.BatchNorm2d(32))
    stock = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(BasicBlock(16, 32, downsample=shortcut), BasicBlock(32, 32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    ).to(device, memory_format=torch.channels_last)
    autocast = torch.bfloat16 if device == "cuda" else None
    with cudnnfuse.record() as plans:
        accuracy = digits_accuracy(cudnnfuse.fuse(copy.deepcopy(stock)), device, autocast)
    assert_ran_on(device, plans)
    assert set(patterns(plans)) == set(QUICK[0].calls())
    assert accuracy >= max(digits_accuracy(stock, device, autocast) - 0.02, 0.96)
