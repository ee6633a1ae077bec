"""Whatever a loop does, a replayed model gives stock's results."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse

from ..twins import patterns
from .loops import (
    STEPS,
    WARM,
    batch,
    compare_loop,
    descend,
    gradients,
    loss_of,
    network,
    plain_step,
)


def accumulating(net, index):
    loss_of(net(batch(net))).backward()
    grads = gradients(net)
    if index % 3 == 2:
        descend(net)
    return grads


def zeroing_in_place(net, index):
    net.zero_grad(set_to_none=False)
    loss_of(net(batch(net))).backward()
    return gradients(net)


def input_gradient(net, index):
    x = batch(net).requires_grad_()
    own = x * 1
    output = net(own)
    output.mul_(2)
    loss_of(output).backward()
    descend(net)
    return output, x.grad


def two_forwards(net, index):
    first, second = net(batch(net)), net(batch(net))
    loss_of(first * second).backward()
    descend(net)
    return first, second


def backwards_in_turn(net, index):
    outputs = [net(batch(net)) for _ in range(2)]
    for output in outputs:
        loss_of(output).backward()
    descend(net)
    return outputs


def dropping_a_forward(net, index):
    net(batch(net))
    return plain_step(net)


def twice_backward(net, index):
    loss = loss_of(net(batch(net)))
    loss.backward(retain_graph=True)
    (loss * 2).backward()
    grads = gradients(net)
    descend(net)
    return grads


def penalised(net, index):
    x = batch(net).requires_grad_()
    loss = loss_of(net(x))
    if index % 2:
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        loss = loss + grad.square().sum()
    loss.backward()
    grads = gradients(net)
    descend(net)
    return x.grad, grads


def evaluating(net, index):
    with torch.no_grad():
        output = net.eval()(batch(net, 5))
    return output, plain_step(net.train())


def inferring(net, index):
    with torch.inference_mode():
        return net.eval()(batch(net))


def batched_gradients(net, index):
    output = net(batch(net))
    grads = torch.stack([output.detach(), torch.ones_like(output)])
    return torch.autograd.grad(output, net.conv.weight, grads, is_grads_batched=True)


def counting_flops(net, index):
    loss = loss_of(net(batch(net)))
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    descend(net)
    return torch.tensor(counter.get_total_flops())


def reentrant_checkpoint(net, index):
    x = batch(net).requires_grad_()
    is_stock = x.dtype == torch.float64  # which would count the batch twice
    loss_of(net(x) if is_stock else checkpoint(net, x, use_reentrant=True)).backward()
    descend(net)
    return x.grad


def other_checkpoint(net, index):
    x = batch(net)
    is_plain = x.dtype == torch.float64 or index < WARM
    loss_of(net(x) if is_plain else checkpoint(net, x, use_reentrant=False)).backward()
    return gradients(net)


# With the graphs that the last step launches.
LOOPS = {
    plain_step: 2,
    accumulating: 2,
    zeroing_in_place: 2,
    input_gradient: 2,
    two_forwards: 4,
    backwards_in_turn: 4,
    dropping_a_forward: 3,
    twice_backward: 3,
    penalised: 2,
    evaluating: 3,
    inferring: 1,
    batched_gradients: 1,
    counting_flops: 1,
    reentrant_checkpoint: 1,
    other_checkpoint: 0,
}


@pytest.mark.parametrize("step", LOOPS)
def test_a_loop(device, step, launches):
    assert compare_loop(network(device), step, launches)[-1] == LOOPS[step]


@pytest.mark.parametrize("momentum", [0.1, None])
def test_record_lists_the_same_plans_and_statistics_move_once(device, momentum, launches):
    net = network(device, settings={"momentum": momentum})
    before = int(net.a.num_batches_tracked)
    assert compare_loop(net, plain_step, launches) == [0] * 4 + [2] * 6
    assert net.a.num_batches_tracked == before + STEPS
    with cudnnfuse.record() as plans:
        plain_step(net)
    assert patterns(plans) == patterns(plans, "backward") == {"bn+silu": 1, "bn+add+silu": 1}
    assert all(plan.replayed for plan in plans)
