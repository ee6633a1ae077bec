"""Which convolutions are stems."""

import pytest
import torch
from torch import nn

from tests.rewrite.conv_norm.mixed import check, images, randomised


def network(channels=3, filters=8, stride=2, size=7, training=True):
    layers = (
        nn.Conv2d(channels, filters, size, stride, size // 2),
        nn.BatchNorm2d(filters),
        nn.SiLU(),
    )
    return randomised(nn.Sequential(*layers)).train(training)


def stem_plans(plans):
    return [plan.direction for plan in plans if plan.op == "stem"]


@pytest.mark.parametrize("training", [True, False])
def test_a_stem(device, training):
    options = {"steps": 6, "replay": True} if device == "cuda" else {}
    plans = check(network(training=training), images(device, (4, 3, 11, 14), False), **options)
    assert stem_plans(plans) == ["forward", "backward"]


def test_a_small_stem_of_stride_one(device):
    plans = check(network(stride=1, size=3), images(device, (4, 3, 11, 14), False))
    assert stem_plans(plans) == ["forward", "backward"]


def test_channels_first_images_for_a_channels_last_model(device):
    assert stem_plans(check(network(), torch.randn(4, 3, 10, 10, device=device)))


@pytest.mark.parametrize(
    ("settings", "requires_grad"),
    [({"channels": 5}, False), ({"filters": 12}, False), ({"stride": 1}, False), ({}, True)],
    ids=str,
)
def test_what_is_left_as_it_is(device, settings, requires_grad):
    input = images(device, (4, settings.get("channels", 3), 10, 10), requires_grad)
    assert not stem_plans(check(network(**settings), input))
