"""Compares a channels-first model with stock: values against fp64, and every visible stride."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import cudnnfuse

from ..twins import CHANNELS, Net, Twins, sample

SHAPES = {3: (4, CHANNELS, 10), 4: (4, CHANNELS, 6, 4), 5: (3, CHANNELS, 4, 6, 4)}


def net_of(body, rank=4, **children):
    """`first` and `conv` keep the sides of their input."""
    layers = {name: getattr(nn, f"Conv{rank - 2}d") for name in ("first", "conv")}
    layers = {name: kind(CHANNELS, CHANNELS, 3, padding=1) for name, kind in layers.items()}
    return Net(body, rank, **layers | children)


def visible_strides(model, inputs):
    """Of the outputs, and of the gradients as autograd hands them to a hook."""
    leaves = [each.detach().clone().requires_grad_() for each in inputs]
    outputs = tree_leaves(model(*[leaf.clone() for leaf in leaves]))
    losses = [each.sin().sum() for each in outputs if each.requires_grad]
    grads = losses and torch.autograd.grad(losses, list(model.parameters()), allow_unused=True)
    return [[None if x is None else x.stride() for x in each] for each in (outputs, grads)]


def check(model, device, *inputs, rank=4):
    """Returns the plans of one step."""
    inputs = inputs or [sample(SHAPES[rank], device, channels_last=False)]
    stock = copy.deepcopy(model.to(device))
    twins = Twins(model)
    plans = twins.check(*inputs)
    for own, other in zip(model.parameters(), stock.parameters(), strict=True):
        assert own.stride() == other.stride()
        assert own.grad is None or own.grad.stride() == own.stride()
    with cudnnfuse.record():
        actual, expected = visible_strides(model, inputs), visible_strides(stock, inputs)
    assert actual[0] == expected[0]
    # A stock weight's gradient is channels-last if its convolution's input happens to be.
    for own, other, parameter in zip(actual[1], expected[1], model.parameters(), strict=False):
        assert own in (other, other and parameter.stride())
    return plans


def ran_channels_last(plans):
    norms = [plan._problem for plan in plans if "bn" in plan.pattern]
    return bool(norms) and all(problem.channels_last for problem in norms)
