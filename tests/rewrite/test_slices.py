"""A norm reads a slice in place only if it cannot change: stock's, on cuDNN, saves a copy."""

import copy

import pytest
import torch

import cudnnfuse

from .twins import CHANNELS, Net, Twins, assert_ran_on, sample


def sliced(x):
    return torch.cat([x, x.sin()], 1)[:, 4 : 4 + CHANNELS]


def as_stock_reads(piece):
    """Without cuDNN, stock saves the slice itself and refuses these programs."""
    return piece if piece.is_cuda else piece.clone()


def is_pitched(plans):
    return [plan._problem.pitched for plan in plans if plan.direction == "forward"]


def test_a_slice_that_the_region_changes(device):
    def changing(read):
        def body(n, x):
            piece = sliced(x)
            y = n.a(read(piece)).relu()
            piece[:, :2] = 0.5
            return y * piece

        return body

    model = Net(changing(lambda piece: piece)).to(device)
    reference = copy.deepcopy(model)
    reference.body = changing(as_stock_reads)
    plans = Twins(model, reference=reference).check(sample(device=device))
    assert_ran_on(device, plans)
    assert is_pitched(plans) == [False]


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_slice_that_the_caller_changes(device, is_alone):
    def changing(call, read=lambda piece: piece):
        def step(x):
            piece = sliced(x)
            return call(read(piece)) * piece.mul_(2)

        return step

    net = Net(lambda n, x: n.a(x).relu()).to(device)
    twins = Twins(net.a if is_alone else net, lambda model: changing(cudnnfuse.fuse(model)))
    twins.stock.forward = changing(twins.stock.forward, as_stock_reads)
    plans = twins.check(sample(device=device))
    assert_ran_on(device, plans)
    assert is_pitched(plans) == [False]


def test_a_slice_that_stays_as_it_is_is_read_in_place(device):
    plans = Twins(Net(lambda n, x: n.a(sliced(x)).relu()).to(device)).check(sample(device=device))
    assert_ran_on(device, plans)
    assert is_pitched(plans) == [True]
