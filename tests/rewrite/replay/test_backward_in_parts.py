"""A backward for some of the gradients needs no more than stock's, and computes only those."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._rewrite.replay import instance

from ..twins import CHANNELS, sample
from .loops import STEPS, always, batch, compare_loop, gradients, loss_of, network
from .test_repeatability import run_twins
from .test_several_results import sharing_weights, two_heads
from .test_side_stream import stack


def in_two_parts(output, first, second):
    loss_of(output.float()).backward(inputs=first, retain_graph=True)
    with torch.no_grad():
        for parameter in first:
            parameter.sub_(parameter.grad, alpha=0.01)
    output.float().cos().sum().backward(inputs=second)


def trunk_then_head(net, index):
    net.zero_grad()
    trunk = [*net.a.parameters(), *net.conv.parameters()]
    in_two_parts(net(batch(net)), trunk, [*net.b.parameters(), *net.head.parameters()])
    return gradients(net)


def test_the_trunk_steps_before_the_head_s_backward(device, launches):
    assert compare_loop(network(device), trunk_then_head, launches)[-1] == 3


def test_a_norm_steps_before_its_residual_branch_s_backward(device, launches):
    def step(net, index):
        net.zero_grad()
        in_two_parts(net(batch(net)), list(net.a.parameters()), list(net.conv.parameters()))
        return gradients(net)

    net = network(device, lambda n, x: (n.a(x) + n.conv(x).sin()).relu())
    assert compare_loop(net, step, launches)[-1] == 2  # The second backward runs eagerly.


def test_the_trunk_steps_first_under_autocast(device, launches):
    def step(net, context):
        net.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            output = net(sample(device=device))
        in_two_parts(output, list(net[:5].parameters()), list(net[5:].parameters()))
        return gradients(net)

    run_twins(lambda: stack(6).to(device), step, STEPS, launches)
    assert len(set(launches)) == 3


def test_a_weight_that_the_backward_does_need_must_not_have_changed(device, launches):
    net = always(network(device))
    for index in range(STEPS):
        loss = loss_of(net(batch(net)))
        if index == STEPS - 1:
            net.head.weight.detach().add_(1)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward(inputs=[net.conv.weight])
        else:
            loss.backward(inputs=[net.conv.weight])
        del loss
    assert len(set(launches)) == 2


def test_branches_are_differentiated_in_turn_without_retaining_the_graph(device, launches):
    def step(net, context):
        net.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = net(batch(net)).sum()
        for branch in (net.left, net.right):
            loss.backward(inputs=list(branch.parameters()))
        return gradients(net)

    body, branches = lambda n, x: n.left(x) + n.right(x), {"left": stack(), "right": stack()}
    run_twins(partial(network, device, body, **branches), step, STEPS, launches)


def test_another_head_s_loss_is_left_alone(device, launches):
    def step(net, index):
        net.zero_grad()
        first, second = net(batch(net))
        critic = torch.ones_like(first, requires_grad=True)
        total = first * critic + second.sin()
        total.backward(inputs=[critic, *net.a.parameters()], retain_graph=True)
        critic.detach().add_(1)
        total.backward(inputs=list(net.b.parameters()))
        return gradients(net)

    assert compare_loop(network(device, two_heads), step, launches)[-1] == 3


def test_results_with_a_node_each_can_still_share_a_loss(device, launches):
    def step(net, index):
        first, second = net(batch(net), batch(net))
        (grad,) = torch.autograd.grad(first, net.conv.weight, retain_graph=True)
        net.zero_grad()
        (first * second).backward()
        return grad, gradients(net)

    assert compare_loop(network(device, sharing_weights), step, launches)[-1] == 4


def test_a_graph_computes_only_what_was_asked_for(device, launches, monkeypatch):
    def counting(*arguments):
        grads = differentiate(*arguments)
        computed.append(sum(grad is not None for grad in grads))
        return grads

    def step(net, index):
        return torch.autograd.grad(loss_of(net(batch(net))), list(net.head.parameters()))

    computed, differentiate = [], instance.differentiate
    monkeypatch.setattr(instance, "differentiate", counting)
    assert compare_loop(network(device), step, launches)[-1] == 2
    assert computed and set(computed) == {2}


class ConvolutionGradients(TorchDispatchMode):
    """Counts the gradients of convolutions' inputs and weights."""

    inputs = weights = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.convolution_backward.default:
            self.inputs += args[-1][0]
            self.weights += args[-1][1]
        return op(*args, **kwargs or {})


def bottlenecks(norm):
    shortcut = nn.Sequential(nn.Conv2d(64, 256, 1, bias=False), norm(256))
    first = Bottleneck(64, 64, downsample=shortcut, norm_layer=norm)
    return nn.Sequential(first, Bottleneck(256, 64, norm_layer=norm), nn.Conv2d(256, 64, 1))


def gated():
    layers = nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.SiLU(), SqueezeExcitation(64, CHANNELS)
    return nn.Sequential(*layers, nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64))


NETWORKS = {
    "bottlenecks": partial(bottlenecks, nn.BatchNorm2d),
    "frozen bottlenecks": partial(bottlenecks, FrozenBatchNorm2d),
    "squeeze-and-excitation": gated,
}


@pytest.fixture
def every_fusion(monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    for name in ("MIN_OUTPUT_BYTES", "MIN_BYTES_PER_CHANNEL", "MIN_PASS_BYTES"):
        monkeypatch.setattr(rules, name, 0)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("mixed", [False, True], ids=["bf16", "autocast"])
def test_a_fused_model_can_be_split_wherever_stock_can(device, name, mixed, every_fusion):
    def succeeds(net, at):
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            output = net(x)
        weights = list(net.parameters())
        try:
            in_two_parts(output, weights[:at], weights[at:])
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return False
        return True

    dtype = torch.float32 if mixed else torch.bfloat16
    stock = NETWORKS[name]().to(device, dtype, memory_format=torch.channels_last)
    net, x = (
        cudnnfuse.fuse(copy.deepcopy(stock), replay=False),
        sample((2, 64, 8, 8), device, dtype),
    )
    names = [name for name, _ in stock.named_parameters()]
    possible = [at for at in range(1, len(names)) if succeeds(stock, at)]
    assert len(possible) >= 2
    assert [names[at] for at in possible if not succeeds(net, at)] == []


def test_an_input_s_gradient_alone_costs_no_weight_gradient(device, every_fusion):
    net = NETWORKS["frozen bottlenecks"]().to(device, memory_format=torch.channels_last)
    x = sample((2, 64, 8, 8), device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = cudnnfuse.fuse(net, replay=False)(x).sum()
    with ConvolutionGradients() as counted:
        torch.autograd.grad(loss, x)
    assert (counted.inputs > 0, counted.weights) == (True, 0)
