"""The bias of a large result rides on replay's copies, and no bit changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.bias import BiasCopyEpilogue
from cudnnfuse._ops.conv import rules

from ..twins import CHANNELS, Net, sample
from .loops import STEPS, WARM, descend, gradients
from .test_repeatability import run_twins

FILTERS, SHAPE = 16, (4, CHANNELS, 9, 8)


@pytest.fixture
def copies(monkeypatch, device):
    """Each that went through an epilogue."""
    seen = []
    for name in ("copy_out", "copy_in"):

        def noting(*arguments, name=name, real=getattr(BiasCopyEpilogue, name)):  # noqa: B008
            seen.append(name)
            real(*arguments)

        monkeypatch.setattr(BiasCopyEpilogue, name, noting)
    if device == "cpu":
        monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_COPY_EPILOGUE_BYTES", 2 * 4 * FILTERS * 9 * 8)
    return seen


def two_heads(n, x):
    x = F.silu(n.a(x))
    return n.head(x), n.other(x)


def network(device, body=two_heads):
    heads = {name: nn.Conv2d(CHANNELS, FILTERS, 3, padding=1) for name in ("head", "other")}
    return Net(body, **heads).to(device, memory_format=torch.channels_last)


def forward(net, shape=SHAPE):
    device = net.head.weight.device.type
    images = sample(shape, device)
    with torch.autocast(device, torch.bfloat16):
        return net(images)


def training(differentiate, shape=SHAPE):
    def step(net, context):
        outputs = forward(net, shape)
        differentiate(net, outputs)
        grads = gradients(net)
        descend(net)
        return [each.detach() for each in outputs], grads

    return step


def noise(like, memory_format):
    return torch.randn_like(like, memory_format=memory_format)


def in_both_formats(net, outputs):
    formats = torch.contiguous_format, torch.channels_last
    torch.autograd.backward(outputs, list(map(noise, outputs, formats)))


def summed(net, outputs):
    sum(each.sum() for each in outputs).backward()


def one_head(net, outputs):
    outputs[1].float().square().mean().backward()


def twice(net, outputs):
    outputs[0].backward(noise(outputs[0], torch.contiguous_format), retain_graph=True)
    outputs[0].backward(noise(outputs[0], torch.channels_last))


def to_second_order(net, outputs):
    seed = noise(outputs[0], torch.contiguous_format).requires_grad_()
    (grad,) = torch.autograd.grad(outputs[0], net.head.bias, seed, create_graph=True)
    (second,) = torch.autograd.grad(grad.square().sum(), seed)
    net.head.bias.grad = second[0, :, 0, 0].float()


@pytest.mark.parametrize(
    ("differentiate", "copies_in"),
    [(in_both_formats, 2), (summed, 2), (one_head, 1), (twice, 2), (to_second_order, 0)],
)
def test_training(device, differentiate, copies_in, copies, launches):
    def step(net, context):
        copies.clear()
        return training(differentiate)(net, context)

    run_twins(lambda: network(device), step, STEPS, launches)
    assert copies == ["copy_out"] * 2 + ["copy_in"] * copies_in


def test_the_bias_and_its_gradient_against_fp64(device, copies):
    net = cudnnfuse.fuse(network(device), replay=True)
    nn.init.zeros_(net.head.weight)
    for _ in range(WARM):
        net.zero_grad()
        with cudnnfuse.record() as plans:
            maps = forward(net)[0]
            maps.backward(grad := noise(maps, torch.contiguous_format))
    assert copies[-1] == "copy_in"
    backends = [plan.backend for plan in plans if plan.op == "bias"]
    assert backends == ["torch" if device == "cpu" else "cuda"] * 3
    assert torch.equal(maps, net.head.bias.bfloat16()[:, None, None].expand_as(maps))
    expected = grad.double().sum((0, 2, 3))
    torch.testing.assert_close(net.head.bias.grad.double(), expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(device, mode, copies, launches):
    run_twins(lambda: network(device), mode()(lambda net, _: forward(net)), STEPS, launches)
    assert set(copies) == {"copy_out"}


@pytest.mark.parametrize("frozen", ["head.bias", "head.weight"])
def test_a_parameter_that_does_not_learn(device, frozen, copies, launches):
    def make():
        net = network(device)
        net.get_parameter(frozen).requires_grad_(False)
        return net

    run_twins(make, training(in_both_formats), STEPS, launches)
    assert "copy_in" in copies


def test_a_bias_that_the_region_goes_on_to_change(device, copies, launches):
    def body(n, x):
        bias = n.head.bias.bfloat16() * 2
        maps = torch.conv2d(F.silu(n.a(x)), n.head.weight, bias, padding=1)
        return maps, bias.add_(1)

    run_twins(lambda: network(device, body), training(summed), STEPS, launches)
    assert "copy_in" in copies


def test_a_result_that_the_region_reads_too_is_finished_there(device, copies, launches):
    def body(n, x):
        maps = n.head(F.silu(n.a(x)))
        return maps, maps.detach().sin()

    step = training(lambda net, outputs: summed(net, outputs[:1]))
    run_twins(lambda: network(device, body), step, STEPS, launches)
    assert not copies


def test_a_small_result_is_finished_in_the_graph(device, copies, launches):
    run_twins(lambda: network(device), training(summed, (4, CHANNELS, 9, 7)), STEPS, launches)
    assert not copies
