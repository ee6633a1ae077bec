"""A convolution's bias before a norm."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from tests.rewrite.conv_norm.mixed import check, images, randomised, units
from tests.rewrite.twins import Net, Twins, sample


def biased_convolutions(model, input):
    """How many of the convolutions that ran had a bias."""
    model(input)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as run:
        model(input)
    return sum(bool(e.input_shapes[2]) for e in run.events() if e.name == "aten::convolution")


def plain(net, x):
    return net.a(net.conv(x)).relu()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_the_norm_takes_the_bias(training, settings):
    twins = Twins(Net(plain, settings=settings).train(training))
    for _ in range(2):
        twins.check(sample())
    assert biased_convolutions(twins.model, sample()) == 0


@pytest.mark.parametrize(
    "conv", [nn.Conv1d(8, 8, 3), nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv3d(8, 8, 1)], ids=str
)
def test_any_convolution(conv):
    rank = conv.weight.dim()
    twins = Twins(Net(lambda net, x: net.a(net.own(x)), rank, own=conv))
    input = sample((4, 8, 5, 4, 3)[:rank], channels_last=False)
    twins.check(input)
    assert biased_convolutions(twins.model, input) == 0


@pytest.mark.parametrize(
    ("body", "settings"),
    [(lambda net, x: net.a(y := net.conv(x)) + y, {}), (plain, {"momentum": None})],
    ids=["read twice", "cumulative"],
)
def test_a_bias_that_must_stay(body, settings):
    twins = Twins(Net(body, settings=settings))
    for _ in range(2):
        twins.check(sample())
    assert biased_convolutions(twins.model, sample()) == 1


def test_a_checkpoint_counts_the_bias_once():
    def body(net, x):
        return checkpoint(lambda x: plain(net, x), x, use_reentrant=False)

    model, stock = Net(body), Net(plain)
    stock.load_state_dict(model.state_dict())
    Twins(model, reference=stock).check(sample())


def test_a_nan_in_the_bias_reaches_the_output_and_the_buffers():
    model = Net(plain)
    model.conv.bias.data[2] = torch.nan
    output = cudnnfuse.fuse(model)(sample())
    for values in (output.sum((0, 2, 3)), model.a.running_mean, model.a.running_var):
        assert values.isnan().tolist() == [channel == 2 for channel in range(8)]


def test_a_biased_convolution_can_take_the_gram_route(device):
    model = randomised(nn.Sequential(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU()))
    options = {"replay": True} if device == "cuda" else {}
    assert units(check(model, images(device), steps=5, **options)) == {"conv+bn+relu": 1}
