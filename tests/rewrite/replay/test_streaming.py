"""Biases, upsampling, padding and maxima are replayed, under autocast and with grouped casts."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules

from ..test_skips import net, u_net
from ..twins import CHANNELS, Net, forward_and_backward, patterns, sample
from .test_casts import compare, under_autocast


def decoder(n, x):
    y = n.a(x.to(torch.bfloat16))
    total = (n.conv(y) + n.other(F.pad(y, (0, 2, 1, 1)))) / 1.0
    context = total.float().sum((2, 3), keepdim=True).tanh().expand_as(total)
    large = n.up(torch.cat([total, context], 1))
    return F.interpolate(large, (15, 13), mode="bilinear"), n.b(total).relu().flatten(2).max(2)[0]


def test_they_give_the_bits_of_a_step_that_is_not_replayed(device, monkeypatch):
    for name in ("pass_pays", "chooses_layouts", "channels_last_pays", "layout_pays"):
        monkeypatch.setattr(rules, name, lambda *args, **kwargs: True)
    other, up = nn.Conv2d(CHANNELS, CHANNELS, 3), nn.ConvTranspose2d(2 * CHANNELS, CHANNELS, 2, 2)
    model = Net(decoder, other=other, up=up).to(device, memory_format=torch.channels_last)
    stock, x = copy.deepcopy(model), sample(device=device)
    with cudnnfuse.record() as plans:
        fused = under_autocast(cudnnfuse.fuse(copy.deepcopy(model)), device)
        actual, _ = forward_and_backward(fused, [x])
    expected = "bn pad add+bias+cat broadcast+cat bias interpolate stats bn+relu+max"
    assert set(patterns(plans)) == set(expected.split())
    for own, wanted in zip(actual, under_autocast(stock, device)(x), strict=True):
        assert (own.dtype, own.stride()) == (wanted.dtype, wanted.stride())
    compare(model, x)


def test_skips_that_are_written_in_place(device, monkeypatch):
    monkeypatch.setattr(rules, "pass_pays", lambda like, shape: True)
    model = net(lambda n, x: u_net(n, x.to(torch.bfloat16)))
    model, x = model.to(device, memory_format=torch.channels_last), sample(device=device)
    with cudnnfuse.record() as plans:
        under_autocast(cudnnfuse.fuse(copy.deepcopy(model)), device)(x)
    assert patterns(plans)["add+bias+cat"] == 3
    compare(model, x)
