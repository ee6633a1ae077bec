"""A module with no norm is a region if it reads nothing but another region's results."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse

from .twins import CHANNELS as C
from .twins import Net, Twins, block, patterns, sample


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.scores, self.boxes = (nn.Conv2d(C, x, 1) for x in (C, 3, 4))

    def forward(self, levels):
        hidden = [self.shared(each).relu() for each in levels]
        return [self.scores(each) for each in hidden], [self.boxes(each) for each in hidden]


class Proposals(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, levels, targets):
        scores, boxes = self.head(levels)
        return scores, [each * targets.mean() for each in boxes]


class Detector(nn.Module):
    """Its loop reads values, so its own forward runs as written."""

    def __init__(self, finish):
        super().__init__()
        self.backbone = Net(lambda n, x: [block(n, x), n.c(x[..., ::2, ::2])])
        self.proposals, self.finish = Proposals(), finish

    def forward(self, x):
        for each in x:
            if not each.isfinite().all():
                raise ValueError("an image is not finite")
        return self.finish(self.proposals, self.backbone(x), x.sin())


def regions_in(captures):
    return [name for name, ending in captures if not ending]


def test_a_head_is_a_region(device, captures):
    twins = Twins(Detector(lambda proposals, levels, x: proposals(levels, x)).to(device))
    for side in (6, 6, 8, 10):
        twins.check(sample((4, C, side, side), device))
    assert regions_in(captures) == ["Net.forward", "Head.forward"] * 2
    report = cudnnfuse.explain(twins.model, sample(device=device))
    assert report.regions[-1][:3] == ("proposals.head.forward", 0, "")


@pytest.mark.parametrize(
    "finish",
    [
        lambda proposals, levels, x: proposals([each * x.mean() for each in levels], x),
        lambda proposals, levels, x: checkpoint(proposals.head, levels, use_reentrant=False),
    ],
    ids=["of other tensors", "in a checkpoint"],
)
def test_any_other_module_runs_as_written(finish, traces):
    twins = Twins(Detector(finish))
    for _ in range(2):
        twins.check(sample())
    assert len(traces) == 2  # the detector's, which fails, and the backbone's


def test_a_head_that_is_given_a_norm():
    twins = Twins(Detector(lambda proposals, levels, x: proposals.head([levels[0] * 2])))
    twins.check(sample())
    for model, dtype in zip(twins, (torch.float32, torch.float64), strict=True):
        head = model.proposals.head
        head.shared = nn.Sequential(head.shared, nn.BatchNorm2d(C, dtype=dtype))
    assert patterns(twins.check(sample()))["bn+relu"] == 2
