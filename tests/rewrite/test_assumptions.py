"""Programs that look like a pattern, but differ from it in rank, axes or shared operands."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.oracle import random_norm

from .twins import CHANNELS, Net, Twins, assert_close, assert_same_state, patterns, sample

CONVOLUTIONS = [
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
]


def body_of(source):
    scope = {"torch": torch, "F": F, "up": lambda x: F.interpolate(x, scale_factor=2)}
    exec(f"def body(n, x): {source}", scope)
    return scope["body"]


def net_of(source, device, rank=4, **children):
    return Net(body_of(source), rank, **children).to(device)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("filters", [CHANNELS, 5])
@pytest.mark.parametrize("kind", CONVOLUTIONS, ids=lambda kind: kind.__name__)
def test_the_bias_of_an_unbatched_convolution_is_not_on_the_norms_axis(
    device, kind, filters, training
):
    convolution = kind(CHANNELS, filters, 1)
    rank = convolution.weight.dim() - 1
    model = nn.Sequential(convolution, random_norm(rank, CHANNELS, "cpu")).train(training)
    input = sample((CHANNELS, CHANNELS, 3, 2)[:rank], device, channels_last=False)
    assert patterns(Twins(model.to(device)).check(input)) == {"bn": 1}


@pytest.mark.parametrize(
    "source",
    [
        "return F.max_pool2d(n.a(x).relu(), 2)",
        "y = n.a(x).relu(); return F.max_pool2d(y, 2), y.sin()",
        "return F.avg_pool2d(n.a(x).relu(), 2)",
        "y = n.a(x).relu(); return y * F.adaptive_avg_pool2d(y, 1).sigmoid()",
        "y = n.a(x).relu(); return y * y.mean((-1, -2), keepdim=True).sigmoid()",
        "return n.a(x) + up(x[:, :, :3])",
        "return torch.cat([n.a(x).relu(), n.conv(x), up(x[:, :, :3])], -3)",
        "return torch.cat([n.a(x).relu(), n.conv(x), up(x[:, :, :3])], 1)",
        "return [part.sin() for part in n.a(x).chunk(2, -3)]",
        "return n.a(n.conv(x)) + n.b(n.conv(x.sin()))",
        "return n.a(n.conv(x) + x).relu()",
    ],
)
def test_an_unbatched_image_among_steps_that_are_fused_for_batches(device, source):
    twins = Twins(net_of(source, device, rank=3))
    assert twins.check(sample((CHANNELS, CHANNELS, 6), device, channels_last=False))


@pytest.mark.parametrize(
    "source",
    [
        "return F.avg_pool3d(n.a(x).relu(), 2)",
        "y = n.a(x).relu(); return y * F.adaptive_avg_pool3d(y, 1).sigmoid()",
        "return torch.cat([n.a(x).relu(), n.volume(x), up(x[:, :, :3, :3])], 1)",
        "return n.a(n.volume(x)).relu()",
    ],
)
def test_a_batch_of_images_that_is_read_as_one_volume(device, source):
    twins = Twins(net_of(source, device, volume=nn.Conv3d(4, 4, 1)))
    assert twins.check(sample((4, CHANNELS, 6, 6), device))


MEAN = "n.a.running_mean"
SHARED_OPERANDS = [
    # A convolution's bias that a norm updates, or a result that the call reads twice.
    f"return n.a(F.conv2d(x, n.conv.weight.detach(), {MEAN}))",
    "return n.a(F.conv2d(x, n.conv.weight.detach(), n.a.running_var[:]))",
    "y = F.conv2d(x, n.conv.weight.detach(), n.b.running_mean); "
    "z = F.instance_norm(x, n.b.running_mean, n.b.running_var); return n.a(y), z",
    "y = n.conv(x); return F.silu(n.a(y)) + y",
    "return F.batch_norm(n.conv(x), n.a.running_var, n.a.running_var, training=True)",
    # The step after a norm reads what the norm has just written.
    f"r = {MEAN}[:, None, None].expand_as(x); return n.a(x) + r",
    f"r = {MEAN}[:, None, None].expand_as(x); return F.silu(n.a(x)) + r",
    f"return F.prelu(n.a(x), {MEAN})",
    f"m = {MEAN}[:4].view(4, 1, 1, 1); return n.a(x) * m",
    f"g = {MEAN}[:, None, None].expand(4, -1, 1, 1); h = n.a(n.conv(x)); "
    "m = h.mean((2, 3)); return h * g, m",
    # A norm reads its own statistics as a parameter.
    f"return F.batch_norm(x, {MEAN}, n.a.running_var, n.a.weight, {MEAN}, True).relu()",
]


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("source", SHARED_OPERANDS)
def test_operands_that_share_memory(source):
    twins = Twins(net_of(source, "cpu"))
    for _ in range(2):
        twins.check(sample())


def test_a_bias_that_is_an_argument_becomes_a_view_of_the_running_mean(device):
    def body(n, x, bias):
        return n.a(F.conv2d(x, n.conv.weight, bias))

    twins = Twins(Net(body).to(device))
    for is_view in (False, True):
        x = sample(device=device)
        for net in twins:
            mean = net.a.running_mean
            net(x.to(mean.dtype), mean[:] if is_view else mean.clone())
        assert_same_state(*twins)


def test_an_argument_that_a_dropout_overwrites_becomes_a_view_of_another(device):
    def body(n, x, other):
        y = n.a(x)
        F.dropout(other, 1, inplace=True)
        return y.relu()

    twins = Twins(Net(body).to(device))
    for is_view in (False, True):
        x, outputs = sample(device=device), []
        for net in twins:
            own = x.to(net.a.weight.dtype, copy=True)
            with torch.no_grad():
                outputs.append(net(own, own.view_as(own) if is_view else own.clone()))
        assert_close(*outputs)


def test_tensors_that_lie_side_by_side_in_one_storage_are_fused(device):
    model = net_of("return F.prelu(n.a(n.conv(x)), n.b.weight)", device)
    stock = copy.deepcopy(model)
    vectors = [x for x in (*model.parameters(), *model.buffers()) if x.shape == (CHANNELS,)]
    for vector, row in zip(vectors, torch.stack(vectors).detach(), strict=True):
        vector.data = row
    assert patterns(Twins(model, reference=stock).check(sample(device=device))) == {"bn+prelu": 1}


def test_an_empty_batch_does_not_count_the_convolutions_bias(device):
    twins = Twins(net_of("return n.a(n.conv(x)).relu()", device))
    twins.check(sample((0, CHANNELS, 6, 5), device))


@pytest.mark.parametrize(
    "source",
    [
        "return torch.add(x1=n.a(x), x2=x).relu()",
        "return n.a(x).add(x2=x).relu()",
        "return torch.relu(x=n.a(x) + x)",
    ],
)
def test_keywords_as_numpy_spells_them(source):
    assert patterns(Twins(net_of(source, "cpu")).check(sample())) == {"bn+add+relu": 1}


def test_a_sum_of_sizes_that_change():
    twins = Twins(net_of("return n.a(x).relu() / (x.shape[2] + x.shape[3] + 0)", "cpu"))
    for sides in ((6, 5), (4, 7)):
        assert patterns(twins.check(sample((4, CHANNELS, *sides)))) == {"bn+relu": 1}


def test_a_stride_that_changes():
    twins = Twins(net_of("return n.a(F.conv2d(x, n.conv.weight, None, n.stride)).relu()", "cpu"))
    for stride in (1, 2, 3):
        for net in twins:
            net.stride = stride
        assert patterns(twins.check(sample())) == {"bn+relu": 1}


FROZEN = "(x - n.mean[:, None, None]) * ({scale})[:, None, None]"


def frozen_net(source):
    net = net_of(source, "cpu")
    net.register_buffer("mean", torch.randn(CHANNELS))
    net.register_buffer("var", torch.rand(CHANNELS) + 0.5)
    return net


def test_a_written_out_norm_keeps_a_rounding_that_the_program_asks_for():
    scale = "(n.var + 1e-5).rsqrt().bfloat16().to(x.dtype)"
    Twins(frozen_net(f"x = x.sin(); return n.a({FROZEN.format(scale=scale)})").eval()).check(
        sample()
    )


def test_the_input_of_a_written_out_norm_is_changed_through_an_idle_dropout():
    norm = FROZEN.format(scale="(n.var + 1e-5).rsqrt()")
    source = (
        f"x = x.sin(); d = F.dropout(x, 0.5, False); y = F.silu({norm}); return n.a(y), d.mul_(2)"
    )
    Twins(frozen_net(source)).check(sample())
