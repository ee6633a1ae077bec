"""Casts and the parameters' gradients run beside the main chain, and no bit changes."""

import pytest
import torch
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.networks import Detector
from cudnnfuse._ops.conv import passes as convolution
from cudnnfuse._ops.conv import rules
from cudnnfuse._runtime import side_stream

from ..twins import CHANNELS, Net, sample
from .loops import STEPS, gradients
from .test_repeatability import run_twins


@pytest.fixture
def late(monkeypatch):
    """Backward's work on the side stream. On a GPU it is delayed, which exposes any race."""
    seen, real = [], side_stream.SideStream.late

    def slowly(self, work, operands, ready):
        def delayed():
            if operands[0].is_cuda:
                torch.cuda._sleep(200_000)
            return work()

        seen.append(work.__name__)
        return real(self, delayed, operands, ready)

    monkeypatch.setattr(side_stream.SideStream, "late", slowly)
    return seen


def stack(count=5):
    layers = [nn.BatchNorm2d(CHANNELS)]
    for _ in range(count):
        layers += nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False), nn.SiLU()
    return nn.Sequential(*layers)


def check(make, device, shape, launches, retain_graph=False):
    def step(net, context):
        images = sample(shape, device)
        net.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            outputs = torch.utils._pytree.tree_leaves(net(images))
        sum(each.float().square().mean() for each in outputs).backward(retain_graph=retain_graph)
        return [each.detach() for each in outputs], gradients(net)

    run_twins(lambda: make().to(device, memory_format=torch.channels_last), step, STEPS, launches)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_weights_get_their_gradients_on_the_side_stream(device, retain_graph, late, launches):
    check(stack, device, (4, CHANNELS, 9, 8), launches, retain_graph)
    assert late == ["of_parameters"] * 5


def test_a_lone_weight_and_frozen_ones_are_cast_there_too(device, late, groups, launches):
    def make():
        net = stack(3).requires_grad_(False)
        net[3].requires_grad_()
        return net

    check(make, device, (4, CHANNELS, 9, 8), launches)
    assert (groups, late) == ([3], ["of_parameters"])


def test_a_weight_that_is_used_twice_waits_for_its_gradients(device, late, launches):
    def make():
        net = stack(2)
        net[3].weight = net[1].weight
        return net

    check(make, device, (4, CHANNELS, 9, 8), launches)
    assert not late


def test_a_weight_that_is_also_the_input_waits_for_its_gradient(device, late, launches):
    def body(net, x):
        return net.a(x).sin(), torch.conv2d(net.conv.weight, net.conv.weight)

    check(lambda: Net(body), device, (4, CHANNELS, 9, 8), launches)
    assert not late


def test_large_operands_stay_on_the_main_chain(device, late, launches, monkeypatch):
    monkeypatch.setattr(convolution, "MAX_LATE_BYTES", 2 * 2 * (4 * CHANNELS * 9 * 8) - 1)
    check(stack, device, (4, CHANNELS, 9, 8), launches)
    assert not late


def pyramid():
    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=FrozenBatchNorm2d)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [Detector, pyramid])
def test_a_whole_network(make, late, launches, monkeypatch):
    monkeypatch.setattr(rules, "MIN_PASS_BYTES", 1 << 15)
    monkeypatch.setattr(rules, "MIN_COPY_EPILOGUE_BYTES", 1 << 17)
    check(make, "cuda", (4, 3, 128, 128), launches)
    assert late.count("of_parameters") > 12
