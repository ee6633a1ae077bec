"""Every op that holds a convolution, under a checkpoint and with batched gradients."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.networks import SplitBlock
from cudnnfuse._ops.conv import rules
from tests.rewrite.conv_norm.mixed import check, images, randomised, stage

SETTINGS = {"track_running_stats": False}  # or stock's recomputation would move them again


def stem(stride):
    layers = nn.Conv2d(3, 8, 3, stride, 1, bias=False), nn.BatchNorm2d(8, **SETTINGS), nn.SiLU()
    return nn.Sequential(*layers)


def widening():
    return nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16, **SETTINGS), nn.SiLU())


def split():
    block = SplitBlock(8, 16)
    for each in block.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.__init__(each.num_features, **SETTINGS)
    return block


def frozen():
    return nn.Sequential(*stage(8, 8, 2, FrozenBatchNorm2d, blocks=1))


def input_for(model, device, side=12):
    return images(device, (8, next(model.parameters()).shape[1], side, side), False)


@pytest.mark.parametrize("large_first", [True, False])
@pytest.mark.parametrize(
    ("make", "rule", "least"),
    [
        (lambda: stem(1), "MIN_STEM_PIXELS", 8 * 100),
        (widening, "MIN_OUTPUT_BYTES", 8 * 100 * 32),
        (split, "MIN_PASS_BYTES", 8 * 100 * 16),
    ],
    ids=["stem", "gram", "slice"],
)
def test_checkpoints_on_both_sides_of_a_size_rule(
    device, make, rule, least, large_first, monkeypatch
):
    def call(model):
        def multi_crop(input):
            crops = input, input[..., :6, :6].contiguous(memory_format=torch.channels_last)
            ordered = crops if large_first else crops[::-1]
            return [checkpoint(model, crop, use_reentrant=False) for crop in ordered]

        return multi_crop

    monkeypatch.setattr(rules, "MIN_OUTPUT_BYTES", 1 << 30)
    monkeypatch.setattr(rules, rule, least)
    model = randomised(make())
    plans = check(model, input_for(model, device), call, steps=2)
    sides = {plan._problem.shape[2] for plan in plans if plan.op in ("stem", "gram")}
    assert sides == (set() if make is split else {12})


@pytest.mark.parametrize(
    "make",
    [lambda: stem(1), lambda: stem(2), widening, split, frozen],
    ids=["stem of stride 1", "stem", "gram", "slice", "frozen"],
)
def test_batched_gradients(device, make):
    def call(model):
        def with_a_jacobian(input):
            output, weight = model(input), next(model.parameters())
            grads = torch.stack([output.detach().sin(), output.detach().cos()])
            (rows,) = torch.autograd.grad(output, weight, grads, True, is_grads_batched=True)
            return output, rows.flatten()

        return with_a_jacobian

    model = randomised(make())
    assert check(model, input_for(model, device), call)
