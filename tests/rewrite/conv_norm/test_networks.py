"""Whole networks of units: one that is pretrained, and one that learns."""

import copy
import statistics

import pytest
import timm
import torch
from sklearn.datasets import load_sample_images
from torch import nn

import cudnnfuse
from tests.rewrite.conv_norm.mixed import check, stage, units
from tests.rewrite.twins import assert_ran_on
from tests.rewrite.zoo import digits_accuracy


def photographs(count, side):
    pictures = [torch.tensor(each) / 64 - 2 for each in load_sample_images().images]
    crops = [pictures[at % 2][12 * at :, 24 * at :][:side, :side] for at in range(count)]
    return torch.stack(crops).movedim(-1, 1)


BATCHES = {
    "photographs": lambda images: images,
    "nearly blank": lambda images: 0.5 + images / 100,
    "one picture repeated": lambda images: images[[0] * len(images)],
}


@pytest.mark.slow
@pytest.mark.parametrize("batch", BATCHES)
def test_pretrained_resnet50(device, batch):
    """Downloads its weights."""
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).train()
    images = BATCHES[batch](photographs(*((16, 224) if device == "cuda" else (4, 64))))
    plans = check(model, images.to(device).contiguous(memory_format=torch.channels_last))
    # The Gram route takes up to 256 input channels. Stage 3's projection and stage 4 have more.
    assert units(plans) == {"conv+bn+conv+bn+add+relu": 2, "conv+bn+add+relu": 10}


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
    indirect=True,
)
def test_bottlenecks_learn_the_digits_as_well_as_stock(device):
    pairs, training = [], (device, torch.bfloat16, 10)
    for seed in range(5):
        torch.manual_seed(seed)
        stock = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(*stage(16, 16), *stage(64, 32, 2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
        ).to(device, memory_format=torch.channels_last)
        with cudnnfuse.record() as plans:
            fused = digits_accuracy(cudnnfuse.fuse(copy.deepcopy(stock)), *training)
        assert_ran_on(device, plans)
        assert sum(plan.op == "gram" for plan in plans) == 220 * 6 * 2  # steps, norms, directions
        pairs.append((fused, digits_accuracy(stock, *training)))
    own, stocks = map(statistics.fmean, zip(*pairs, strict=True))
    assert own >= max(stocks - 0.005, 0.98), pairs
