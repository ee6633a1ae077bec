"""A network that is left channels-first gets the fusions of one that was converted by hand."""

import copy
import json
from functools import partial

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._autograd import casts
from cudnnfuse._ops.conv import rules

from ..conv_norm import mixed
from ..test_zoo import networks, train_step, with_optimizers
from ..twins import Twins, assert_close, patterns, sample
from .channels_first import net_of


@networks
def test_the_zoo_in_fp64(network, monkeypatch):
    monkeypatch.setattr(rules, "chooses_layouts", lambda device: True)
    monkeypatch.setattr(rules, "channels_last_pays", lambda output, window: True)
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", 0)
    stock = network.build().double().to(memory_format=torch.contiguous_format)
    fused, reference = with_optimizers(cudnnfuse.fuse(copy.deepcopy(stock)), stock)
    images = sample((4, 3, network.side, network.side), channels_last=False)
    with cudnnfuse.record() as plans:
        results = train_step(*fused, images)
    assert all(plan._problem.channels_last for plan in plans)
    expected_calls = network.calls(torch.float64, channels_last=False)
    assert patterns(plan for plan in plans if "bn" in plan.pattern) == expected_calls
    for actual, expected in zip(results, train_step(*reference, images), strict=True):
        assert (actual - expected).abs().max() <= 1e-6 * expected.abs().max()
    for own, other in zip(fused[0].parameters(), stock.parameters(), strict=True):
        assert (own.stride(), own.grad.stride()) == (other.stride(), other.grad.stride())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_stems_and_fused_convolutions_under_autocast(device, dtype, monkeypatch, conversions):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    for name in ("OUTPUT_BYTES", "BYTES_PER_CHANNEL", "STEM_PIXELS", "PASS_BYTES"):
        monkeypatch.setattr(rules, f"MIN_{name}", 0)
    stem = nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
    model = nn.Sequential(*stem, *mixed.bottlenecks())
    images = mixed.images(device, (8, 3, 12, 12), requires_grad=False)
    by_hand = mixed.check(copy.deepcopy(model), images, dtype=dtype)
    as_written = mixed.check(model, images.contiguous(), dtype=dtype, channels_last=False)
    assert {"stem", "gram"} <= {plan.op for plan in by_hand}
    assert [plan._problem for plan in as_written] == [plan._problem for plan in by_hand]
    assert all(each.grad.stride() == each.stride() for each in model.parameters())


@pytest.mark.slow
def test_a_dry_run_lists_the_problems_of_a_channels_last_model(capsys):
    from cudnnfuse._cli import main

    found = []
    for layout in ("channels_last", "channels_first"):
        model = "--model", "torchvision:resnet18", "--input-size", "3x64x64", "--batch-size", "512"
        main(["warmup", *model, "--memory-format", layout, "--dry-run", "--json"])
        found.append(json.loads(capsys.readouterr().out)["problems"])
    assert found[0] == found[1]


def test_weights_are_converted_together_and_differentiated_apart(device, monkeypatch):
    copy_all, sizes = casts.copy_all, []
    monkeypatch.setattr(casts, "copy_all", lambda *x: (sizes.append(len(x[0])), copy_all(*x)))
    twins = Twins(
        net_of(lambda n, x: n.conv(n.a(n.first(x)).relu())).to(device),
        partial(cudnnfuse.fuse, replay=False),
    )
    x = sample(device=device, channels_last=False)
    twins.check(x)
    assert sizes == [2]
    found = []
    for model, input in zip(twins, (x, x.double()), strict=True):
        loss = model(input).sin().sum()
        with torch.no_grad():
            model.a.weight.mul_(2)  # A backward through the earlier layers would now raise.
        found += torch.autograd.grad(loss, model.conv.weight)
    assert_close(*found)
    assert found[0].stride() == found[1].stride()
