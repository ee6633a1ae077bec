"""`explain` tells how much memory traffic is fused, and what is left to torch."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse

from .twins import CHANNELS, Net, block, sample

IMAGES = sample().nbytes
NORM = 2 * IMAGES + 4 * 4 * CHANNELS  # with its weight, its bias and its two statistics
COUNTER = 2 * 8


def leftovers_of(body, *inputs):
    report = cudnnfuse.explain(Net(body), *inputs or [sample()])
    return {each.operator: each for each in report.leftovers}


def test_a_residual_block_is_fused_whole(device):
    report = cudnnfuse.explain(Net(block).to(device), sample(device=device))
    assert report.traffic_bytes == 2 * (NORM + COUNTER) + (2 + 3 + 2) * IMAGES
    assert (report.fused_share, report.leftovers) == (1, ())
    assert "100.0% of the memory traffic" in str(report)
    assert "left to torch" not in str(report)


def snake(n, x):
    y = n.conv(n.a(x).relu())
    for _ in range(3):
        y = y.flatten(2).view_as(x).sin()
    return y * x[:1, :, :1, :1].expand_as(x)


def test_the_largest_come_first_with_their_lines(device):
    report = cudnnfuse.explain(Net(snake).to(device), sample(device=device))
    sin, mul = report.leftovers
    line = inspect.getsourcelines(snake)[1] + 3
    code = "y = y.flatten(2).view_as(x).sin()"
    assert sin[:5] == ("sin", f"{__file__}:{line}", code, 6 * IMAGES, 3)
    assert (mul.operator, mul.bytes) == ("mul", 2 * IMAGES + 4 * CHANNELS)
    fused = NORM + COUNTER + 2 * IMAGES
    assert report.fused_share == pytest.approx(fused / (fused + sin.bytes + mul.bytes))
    assert f"test_leftovers.py:{line}: {code}" in str(report)
    assert sin.help == "fuse(model, inductor=True) can merge it with the operations next to it"


def test_a_model_that_has_inductor_is_not_told_to_use_it():
    report = cudnnfuse.explain(cudnnfuse.fuse(Net(snake), inductor=True), sample())
    assert report.leftovers[0].help.startswith("Inductor can merge")


def test_writes_count_and_idle_operations_do_not():
    def body(n, x):
        y = F.dropout(n.conv(n.a(x)), training=False).float().sin_()
        return y[:, :2], x.new_zeros(1)

    assert {name: x.bytes for name, x in leftovers_of(body).items()} == {"sin_": 2 * IMAGES}


def test_a_checkpointed_block_is_counted_once():
    def body(n, x):
        return checkpoint(lambda x: n.conv(n.a(x)).sin(), x, use_reentrant=False)

    assert {name: x.bytes for name, x in leftovers_of(body).items()} == {"sin": 2 * IMAGES}


def test_a_region_counts_each_time_that_it_runs():
    def body(n, x):
        for _ in range(3):
            x = n.inner(x)
            x.sum().item()
        return x

    inner = Net(lambda n, x: n.conv(n.a(x)).sin())
    report = cudnnfuse.explain(Net(body, inner=inner), sample())
    assert [(x.operator, x.times) for x in report.leftovers] == [("sin", 3)]
    assert "does not count the code outside the regions" in str(report)


def read_twice(n, x):
    y = n.a(x)
    return y.relu(), n.conv(y)


@pytest.mark.parametrize(
    ("body", "operator", "advice"),
    [
        (read_twice, "relu", "because its result has 2 readers"),
        (lambda n, x: n.a(x) + x[:1], "add", "same shape and dtype"),
        (lambda n, x: F.dropout(n.a(x).sin()), "dropout", "stock's random numbers"),
        (lambda n, x: F.pad(n.conv(n.a(x)), (1, 1)), "pad", "a GPU and larger feature maps"),
        (lambda n, x: F.pad(n.a(x), (1, 1), value=-torch.inf), "pad", "its value is not finite"),
        (lambda n, x: F.dropout2d(n.a(x)).relu(), "relu", "after the norm, before `dropout2d`"),
        (lambda n, x: F.max_pool2d(n.conv(n.a(x)), 2, dilation=2), "max_pool2d", "is dilated"),
        (lambda n, x: n.b(n.a(x).transpose(1, 1)[:, :, ::2].mT), "batch_norm", "transposed"),
    ],
)
def test_what_would_help(body, operator, advice):
    assert advice in leftovers_of(body)[operator].help


def test_a_model_with_no_region_claims_no_share():
    report = cudnnfuse.explain(nn.Linear(3, 3), torch.ones(3))
    assert (report.traffic_bytes, report.fused_share) == (0, 0)
    assert "traffic" not in str(report)
