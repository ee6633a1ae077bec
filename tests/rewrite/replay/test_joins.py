"""Concatenations, skips and drop-path under replay."""

import pytest
import torch

import cudnnfuse

from ..test_joins import EVERYTHING, SHAPE, everything
from ..test_steps import dropping_blocks
from ..test_sums import PREACTIVATED, preactivated
from ..twins import Net, patterns, sample
from .loops import STEPS, always, compare_loop, loss_of


def step(net, index):
    weight = net.conv.weight
    outputs = net(sample(SHAPE, weight.device).to(weight.dtype))
    loss_of(outputs).backward()
    grads = [parameter.grad for parameter in net.parameters()]
    net.zero_grad()
    return outputs, grads


@pytest.mark.parametrize(
    ("body", "expected"),
    [(everything, EVERYTHING), (preactivated, PREACTIVATED)],
    ids=["joins", "sums"],
)
def test_a_network_of_joins_is_replayed(device, launches, body, expected):
    net = Net(body).to(device)
    assert compare_loop(net, step, launches)[-1] == 2
    with cudnnfuse.record() as plans:
        step(net, 0)
    assert patterns(plans) == expected and all(plan.replayed for plan in plans)


def test_no_room_crosses_from_one_segment_to_the_next(device, launches):
    def body(n, x):
        early, result = n.a(x), n.conv(x)
        return result, torch.cat([early, n.b(result.sin())], 1)

    net = Net(body).to(device)
    assert compare_loop(net, step, launches)[-1] == 4
    with cudnnfuse.record() as plans:
        step(net, 0)
    assert patterns(plans) == {"bn": 1, "bn+cat": 1, "cat": 1}


@pytest.mark.gpu
def test_each_replay_drops_other_samples():
    net, x = always(Net(dropping_blocks).cuda()), sample((32, *SHAPE[1:]), "cuda")
    outputs = []
    for _ in range(STEPS):
        with cudnnfuse.record() as plans:
            outputs.append(net(x))
            loss_of(outputs[-1]).backward()
    assert all(plan.replayed and "mul" in plan.pattern for plan in plans)
    assert not torch.equal(outputs[-1], outputs[-2])
