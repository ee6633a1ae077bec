"""Tensors that cross a cut keep their identity, their writes and their gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..test_inductor import compiled  # noqa: F401
from ..twins import CHANNELS
from .loops import always, batch, compare_loop, gradients, loss_of, network


def block(n, x):
    return F.silu(n.a(n.conv(x)))


def cut(y):
    return torch.logcumsumexp(y, 2)


def plain_step(net, index):
    net.zero_grad()
    loss_of(output := net(batch(net))).backward()
    return output, gradients(net)


def only_updates_a_buffer(n, x):
    y = cut(block(n, x))
    with torch.no_grad():
        n.c.running_mean.mul_(0.9).add_(y.mean((0, 2, 3)))
    return y


def adds_in_place(n, x):
    y = block(n, x) + 1
    y += n.b(cut(x)).sin()
    return y.cos()


def writes_through_data(n, x):
    y = block(n, x) * 2
    z = n.b(cut(x))
    y.data.clamp_(-0.1, 0.1)
    return cut(z + y) + y


def writes_to_a_second_name(n, x):
    y = block(n, x) * 2
    same = y.to(y.dtype)
    z = n.b(cut(x))
    same.add_(1)
    return z * y


def writes_behind_a_view(n, x):
    view = n.c.bias.view(1, CHANNELS, 1, 1)
    z = n.b(cut(block(n, x)))
    n.c.bias.data.mul_(0.9)
    return n.c(cut(z * view)).sin()


@pytest.mark.parametrize(
    "body",
    [
        only_updates_a_buffer,
        adds_in_place,
        writes_through_data,
        writes_to_a_second_name,
        writes_behind_a_view,
    ],
)
def test_a_write_after_a_cut_is_not_lost(device, body, launches):
    assert compare_loop(network(device, body), plain_step, launches)[-1] >= 2


def with_sliced_statistics(n, x):
    statistics = n.wide.running_mean[:CHANNELS], n.wide.running_var[:CHANNELS]
    return F.batch_norm(cut(block(n, x)), *statistics, training=True).sin()


def with_repeated_statistics(n, x):
    mean, var = n.b.running_mean.repeat(2), n.b.running_var.repeat(2)
    y = cut(block(n, x)).reshape(2, 2 * CHANNELS, 6, 5)
    y = cut(F.batch_norm(y, mean, var, training=True))
    n.b.running_mean.copy_(mean.view(2, CHANNELS).mean(0))
    return y


@pytest.mark.parametrize("body", [with_sliced_statistics, with_repeated_statistics])
def test_statistics_that_cross_a_cut_keep_moving(device, body, launches):
    compare_loop(network(device, body, wide=nn.BatchNorm2d(2 * CHANNELS)), plain_step, launches)


def test_statistics_that_are_arguments_keep_moving(device, launches):
    def step(net, index):
        statistics = [torch.ones_like(net.a.running_var) for _ in range(2)]
        loss_of(net(batch(net), *statistics)).backward()
        return statistics

    net = network(device, lambda n, x, *own: F.batch_norm(block(n, x), *own, training=True))
    compare_loop(net, step, launches)


@pytest.mark.parametrize(
    "no_op",
    [
        lambda y: y.to(y.dtype),
        lambda y: y.type_as(y),
        lambda y: F.dropout(y, 0.1, False),
    ],
)
def test_a_result_that_is_returned_through_a_no_op_sees_its_whole_gradient(device, no_op, launches):
    def body(n, x):
        y = block(n, x)
        return n.b(y).sin(), no_op(y)

    def step(net, index):
        output, features = net(batch(net))
        return torch.autograd.grad(output.sum(), features)

    assert compare_loop(network(device, body), step, launches)[-1] >= 3


def test_a_backward_through_one_branch_spares_the_history_of_the_other(device, launches):
    def body(n, x, z):
        y, other = block(n, x), cut(z)
        return n.b(y).sin(), n.c(other).sin()

    def step(net, index):
        scale = torch.ones_like(net.a.weight[0]).requires_grad_()
        first, second = net(batch(net) * scale, batch(net))
        second.sum().backward()
        first.sum().backward()
        return scale.grad, gradients(net)

    assert compare_loop(network(device, body), step, launches)[-1] >= 2


def test_inductor_gets_the_leftovers_of_each_segment(device, launches, compiled):  # noqa: F811
    def body(n, x):
        return n.b(cut(block(n, x).sin().cos())).cos().sin()

    wrap = partial(always, inductor=True)
    assert compare_loop(network(device, body), plain_step, launches, wrap=wrap)[-1] == 4
    assert compiled == [["sin", "cos"], ["cos", "sin"]]


def test_a_result_that_is_half_of_a_tensor_does_not_stop_replay(device, launches):
    def body(n, x):
        mean, log_variance = block(n, x).chunk(2, 1)
        sample = mean * log_variance.sigmoid()
        return n.b(torch.cat([sample, sample.sin()], 1)), mean

    def step(net, index):
        outputs, grads = plain_step(net, index)
        assert outputs[1].stride(0) == CHANNELS * outputs[1][0, 0].numel()
        return outputs, grads

    assert compare_loop(network(device, body), step, launches)[-1] == 6
