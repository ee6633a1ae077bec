"""Whatever a region holds, it is replayed rightly or runs as it is."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from ..twins import CHANNELS, assert_close, assert_same_state
from .loops import (
    STEPS,
    always,
    batch,
    compare_loop,
    gradients,
    loss_of,
    network,
    plain_step,
    smooth,
)


def writes_to_its_argument(n, x):
    return smooth(n, x.mul_(2))


def synchronises(n, x):
    return smooth(n, x) + torch.linalg.cholesky(n.head.weight @ n.head.weight.T + 1e-2).sum()


def views_a_result(n, x):
    output = smooth(n, x).detach()
    return output, output[0], smooth(n, x)


@pytest.mark.parametrize(
    "body",
    [
        writes_to_its_argument,
        synchronises,
        views_a_result,
        lambda n, x: smooth(n, x)[:, ::2],
        lambda n, x: (smooth(n, x), x[0]),
        lambda n, x: smooth(n, x) * torch.tensor([1.0, 2.0, 3.0], device=x.device),
    ],
)
def test_what_cannot_be_replayed_runs_as_it_is(device, body, launches):
    assert compare_loop(network(device, body), plain_step, launches) == [0] * STEPS
    torch.manual_seed(0)
    assert F.dropout(torch.ones(64, device=device)).sum() > 0
    assert compare_loop(network(device), plain_step, launches)[-1] == 2


def test_a_network_whose_norms_are_all_frozen(device, launches):
    net = network(device, a=FrozenBatchNorm2d(CHANNELS), b=FrozenBatchNorm2d(CHANNELS))
    stock = copy.deepcopy(net).double()
    always(net)
    for index in range(STEPS):
        launches.clear()
        outputs = [(torch.manual_seed(index), plain_step(each))[1][0] for each in (net, stock)]
        assert_close(*outputs)
    assert len(launches) == 2
    assert_same_state(net, stock)


def test_modes_inside_a_region(device, launches):
    def body(n, x):
        with torch.no_grad():
            target = n.c(x).mean()
        with torch.autocast(x.device.type, enabled=False):
            return smooth(n, x) - target

    assert compare_loop(network(device, body), plain_step, launches)[-1] >= 2


def test_a_buffer_that_forward_updates_and_backward_reads(device, launches):
    def step(net, index):
        loss_of(net(batch(net)) * net(batch(net))).backward()
        return gradients(net)

    conv = nn.utils.parametrizations.spectral_norm(nn.Conv2d(CHANNELS, CHANNELS, 1))
    net = network(device, lambda n, x: smooth(n, n.first(x)), first=conv)
    assert compare_loop(net, step, launches)[-1] == 4


@pytest.mark.gpu
def test_inductor(launches):
    wrap = partial(always, inductor=True)
    assert compare_loop(network("cuda"), plain_step, launches, wrap=wrap)[-1] == 2
