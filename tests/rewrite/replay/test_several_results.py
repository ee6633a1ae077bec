"""A replayed region's results are differentiated as stock's are: together, apart or not at all."""

import pytest
import torch
import torch.nn.functional as F

from .loops import (
    WARM,
    batch,
    compare_loop,
    descend,
    gradients,
    loss_of,
    network,
    plain_step,
    smooth,
)


def test_a_stored_activation_sees_its_whole_gradient(device, launches):
    def step(net, index):
        if not index:
            net.conv.register_forward_hook(lambda module, _, output: stored.append(output))
        output = net(batch(net))
        activation = stored.pop()
        activation.retain_grad()
        (through,) = torch.autograd.grad(output.sum(), activation, retain_graph=True)
        loss_of((output, activation)).backward()
        return activation, activation.grad, through

    stored = []
    assert compare_loop(network(device), step, launches)[-1] == 5


def two_heads(n, x):
    return F.silu(n.a(x)).mean(), F.silu(n.b(n.conv(x))).mean()


def test_an_unused_result_leaves_its_parameters_without_gradients(device, launches):
    def step(net, index):
        net(batch(net))[index % 2].backward()
        grads = gradients(net)
        descend(net)
        return grads

    assert compare_loop(network(device, two_heads), step, launches)[-1] == 2


def test_branches_can_be_differentiated_in_turn_around_a_forward(device, launches):
    def step(net, index):
        first, second = net(batch(net))
        first.backward()
        net(batch(net))
        second.backward()
        return gradients(net)

    assert compare_loop(network(device, two_heads), step, launches)[-1] == 4


def test_hooks_of_an_unused_head_do_not_fire(device, launches):
    def step(net, index):
        if index == WARM:
            net.b.weight.register_hook(lambda grad: grad.clamp(-1, 1))
            net.b.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.zero_())
        net(batch(net))[0].backward()
        return gradients(net)

    counts = compare_loop(network(device, two_heads), step, launches, WARM + 1)
    assert counts[-2] and not counts[-1]


def with_own_graphs_behind(net, index):
    leaves = [batch(net).requires_grad_() for _ in range(2)]
    for output in net(*(leaf.sin() for leaf in leaves)):
        output.backward()
    return [leaf.grad for leaf in leaves]


def stepping_between(net, index):
    for output in net(batch(net), batch(net)):
        output.backward()
        descend(net)


def asking_for_one_weight_first(net, index):
    first, second = net(batch(net), batch(net))
    (grad,) = torch.autograd.grad(second, net.b.weight)
    net(batch(net), batch(net))
    first.backward()
    return grad


def in_turn(net, index):
    for output in net(batch(net), batch(net)):
        output.backward()


def apart(n, x, z):
    return F.silu(n.a(x)).mean(), F.silu(n.b(z)).mean()


def sharing_weights(n, x, z):
    return smooth(n, x).mean(), smooth(n, z).mean()


@pytest.mark.parametrize(
    ("body", "step", "is_replayed"),
    [
        (apart, with_own_graphs_behind, False),
        (apart, stepping_between, True),
        (apart, asking_for_one_weight_first, True),
        (sharing_weights, in_turn, True),
    ],
)
def test_results_that_stock_can_differentiate_one_by_one(device, body, step, is_replayed, launches):
    assert bool(compare_loop(network(device, body), step, launches)[-1]) == is_replayed


def test_what_stock_refuses_is_refused(device, launches):
    net = network(device)
    assert compare_loop(net, plain_step, launches)[-1] == 2
    loss = loss_of(net(batch(net)))
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = loss_of(net(batch(net)))
    descend(net)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def overwrites_what_it_saved(n, x):
    second = n.c(x).cumsum(2).exp()
    return smooth(n, x).mean(), second.mul_(2).mean()


def assert_the_second_result_is_refused(net):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        net(batch(net))[1].backward()


def test_a_result_that_stock_cannot_differentiate(device, launches):
    net = network(device, overwrites_what_it_saved)
    assert compare_loop(net, lambda net, index: net(batch(net))[0].backward(), launches)[-1] == 2
    assert_the_second_result_is_refused(net)
