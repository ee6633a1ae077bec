"""Inside a region the data is channels-last, and nothing that the program can do shows that."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._ops.conv import rules

from ..twins import CHANNELS, Twins, assert_close, patterns, sample
from .channels_first import SHAPES, check, net_of, ran_channels_last


def features(n, x):
    return n.a(n.first(x)).relu()


def block(n, x):
    y = features(n, x)
    return (n.b(n.conv(y)) + y).relu()


def images(device, rank=4, dtype=torch.float32):
    return sample(SHAPES[rank], device, dtype, channels_last=False)


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_a_block_converts_once_each_way(device, rank, conversions):
    plans = check(net_of(block, rank), device, rank=rank)
    assert ran_channels_last(plans)
    assert patterns(plans) == {"bn+relu": 1, "bn+add+relu": 1}
    assert conversions == [f"`conv{rank - 2}d` reads it", "it leaves the region"]


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_transposed_strided_and_grouped_convolutions(device, rank):
    def kind(name):
        return getattr(nn, f"{name}{rank - 2}d")

    layers = nn.Sequential(
        kind("ConvTranspose")(CHANNELS, 6, 3, 2, 1, output_padding=1),
        kind("Conv")(6, 6, 3, padding="same", dilation=2, groups=6),
        kind("Conv")(6, CHANNELS, 3, 2, 1, groups=2, padding_mode="reflect"),
        kind("Conv")(CHANNELS, CHANNELS, 1),
    )
    net = net_of(lambda n, x: n.b(n.layers(features(n, x))), rank, layers=layers)
    plans = check(net, device, rank=rank)
    # Some of the CPU's 3-D convolutions have no channels-last form.
    assert ran_channels_last(plans[:1] if (device, rank) == ("cpu", 5) else plans)


def write_through_a_view(n, x):
    y = n.a(n.first(x))
    y.view(len(y), -1)[:, ::3] = 0.5
    return n.conv(y)


def write_to_the_base(n, x):
    y = n.a(n.first(x))
    flat = y.view(-1)
    y.mul_(2)
    return n.conv(y), flat.sin()


def write_to_a_slice(n, x):
    y = n.a(n.first(x))
    before = n.conv(y * 1)
    y[:, :3].mul_(3)
    return n.conv(y) + before


def write_after_a_split(n, x):
    y = n.a(n.first(x))
    swapped = torch.cat(y.chunk(2, 1)[::-1], 1)
    y += x
    return n.conv(y) + n.b(n.conv(swapped))


def write_without_grad(n, x):
    y = n.a(n.first(x))
    with torch.no_grad():
        y.clamp_(max=0.5)
    return y


def write_to_a_contiguous_copy(n, x):
    y = features(n, x)
    return n.conv(y.transpose(2, 3).contiguous().add_(1).transpose(2, 3))


def write_to_the_input(n, x):
    y = features(n, x * 1)
    x += y
    return n.conv(x), x


def read_strides(n, x):
    y = features(n, x)
    scale = y.stride(1) + y.is_contiguous() + y.storage_offset()
    return n.conv(y * scale), y.as_strided((5, 3), (7, 2), 4).sin()


def return_views(n, x):
    y = n.conv(features(n, x))
    return *y.chunk(2, 1), y.permute(0, 2, 3, 1), y[1:], y.flatten(2)


def return_and_go_on(n, x):
    y = features(n, x)
    return y, n.b(n.conv(y)) + y


def flatten_the_old_way(n, x):
    y = features(n, x)
    return y.view(y.size(0), -1) @ y.view(-1, y.size(0)), F.adaptive_avg_pool2d(y, 1)


def shuffle_channels(n, x):
    y = features(n, x)
    y = y.view(len(y), 2, 4, *y.shape[2:]).transpose(1, 2).contiguous().view(y.shape)
    return n.b(n.conv(y))


def mix_layouts(n, x):
    y = features(n, x)
    last = x.contiguous(memory_format=torch.channels_last)
    return last + y, y + last, torch.cat([last, y], 1), y.to(memory_format=torch.channels_last)


def recompute(n, x):
    return checkpoint(lambda y: n.conv(n.conv(y).tanh()), features(n, x), use_reentrant=False)


@pytest.mark.parametrize(
    "body",
    [
        *(write_through_a_view, write_to_the_base, write_to_a_slice, write_without_grad),
        *(write_to_a_contiguous_copy, write_to_the_input, read_strides, return_views),
        *(return_and_go_on, flatten_the_old_way, shuffle_channels, mix_layouts, recompute),
        write_after_a_split,
    ],
)
def test_programs_give_stock_s_results(device, body):
    assert ran_channels_last(check(net_of(body), device))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.unsqueeze_(1),
        lambda y: y.squeeze_(),
        lambda y: y.transpose_(1, 2),
        lambda y: y.detach_(),
    ],
)
def test_a_tensor_that_becomes_another_view(device, change):
    def body(n, x):
        y = n.b(n.conv(features(n, x))).sum(2, keepdim=True)
        return y + 1, change(y)

    assert ran_channels_last(check(net_of(body), device))
    twins = Twins(net_of(body).to(device), lambda net: torch.compile(net, backend="cudnnfuse"))
    with pytest.warns(UserWarning, match="_` runs unfused"):
        twins.check(images(device))


def test_returned_views_share_their_memory(device):
    first, _, whole, *_ = cudnnfuse.fuse(net_of(return_views).to(device))(images(device))
    with torch.no_grad():
        first.zero_()
    assert not whole[..., :4].any() and whole[..., 4:].all()


def test_dropout_drops_the_same_elements(device):
    def body(n, x):
        y = F.dropout2d(F.dropout(features(n, x), 0.4), 0.3)
        return n.conv(y + torch.randn_like(y))

    stock, results = net_of(body).to(device), []
    x = images(device)
    with cudnnfuse.record() as plans:
        for net in (cudnnfuse.fuse(copy.deepcopy(stock)), stock):
            torch.manual_seed(3)
            results.append(net(x))
    assert ran_channels_last(plans)
    assert_close(*results)


def test_a_hook_sees_stock_s_tensor_and_its_whole_gradient(device):
    twins, seen = Twins(net_of(block, first=nn.Conv2d(CHANNELS, CHANNELS, 1)).to(device)), []
    for net in twins:
        net.conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    x = images(device)
    with cudnnfuse.record() as plans:
        outputs = twins.model(x), twins.stock(x.double())
    assert ran_channels_last(plans)
    grads = [torch.autograd.grad(y.sin().sum(), at)[0] for y, at in zip(outputs, seen, strict=True)]
    assert seen[0].stride() == seen[1].stride() == grads[0].stride()
    assert_close(*seen)
    assert_close(*grads)


def test_a_second_derivative(device):
    twins, x = Twins(net_of(block).to(device)), images(device)
    for net in twins:
        leaf = x.to(net.first.weight.dtype, copy=True).requires_grad_()
        grads = torch.autograd.grad(
            net(leaf).sin().sum(), (leaf, net.conv.weight), create_graph=True
        )
        assert all(grad.is_contiguous() for grad in grads)
        sum(grad.square().mean() for grad in grads).backward()
    assert_close(twins.model.first.weight.grad, twins.stock.first.weight.grad)


def test_sizes_that_change(device):
    twins = Twins(net_of(flatten_the_old_way).to(device))
    for shape in ((4, 8, 6, 4), (3, 8, 5, 7), (5, 8, 4, 9)):
        assert ran_channels_last(twins.check(sample(shape, device, channels_last=False)))


def test_contiguous_in_a_channels_last_model_is_dropped(device, conversions):
    def body(n, x):
        kept, y = features(n, x).split(4, 1)
        return n.conv(torch.cat([kept, n.b(n.first(x)).relu().contiguous()[:, :4]], 1)) + y.mean()

    net = net_of(body).to(memory_format=torch.channels_last)
    check(net, device, sample(SHAPES[4], device))
    assert conversions == []


def test_a_channels_last_model_is_left_as_it_is(device, conversions):
    net = net_of(lambda n, x: block(n, x).mean((2, 3))).to(memory_format=torch.channels_last)
    check(net, device, sample(SHAPES[4], device))
    assert conversions == []


@pytest.mark.parametrize(
    ("body", "least_bytes", "is_converted"),
    [(block, 0, True), (block, 1 << 20, False), (features, 0, False)],
)
def test_conversions_must_be_repaid(monkeypatch, conversions, body, least_bytes, is_converted):
    monkeypatch.setattr(rules, "chooses_layouts", lambda device: True)
    monkeypatch.setattr(rules, "channels_last_pays", lambda output, window: True)
    monkeypatch.setattr(rules, "MIN_LAYOUT_BYTES", least_bytes)
    report = cudnnfuse.explain(net_of(body), images("cpu"))
    assert bool(conversions) == is_converted
    assert any(each.rule == "channels-last" for each in report.refusals) != is_converted


def test_explain_shows_each_conversion(device):
    report = cudnnfuse.explain(net_of(block).to(device), images(device))
    assert report.conversions == (
        ("float32 4x8x6x4", "channels-last", "`conv2d` reads it", 1),
        ("weights", "channels-last", "it is a convolution's weight", 2),
        ("float32 4x8x6x4", "stock's layout", "it leaves the region", 1),
    )
    assert "it leaves the region" in str(report)


@pytest.mark.parametrize(
    ("shape", "dtype", "window", "tf32", "pays"),
    [
        ((2, 8, 4, 4), torch.float16, (), False, True),
        ((2, 8, 4, 4), torch.float32, (), True, True),
        ((2, 8, 4, 4), torch.float32, (), False, False),
        ((2, 8, 4, 4), torch.float64, (), True, False),
        ((2, 8, 4, 4), torch.bfloat16, (7, 7), False, True),
        ((2, 8, 4, 4), torch.bfloat16, (31, 31), False, False),
        ((2, 8, 4, 4, 4), torch.bfloat16, (), False, True),
        ((2, 8, 4, 4, 4), torch.bfloat16, (3, 3, 3), False, False),
    ],
)
def test_which_convolutions_run_channels_last(monkeypatch, shape, dtype, window, tf32, pays):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    assert rules.channels_last_pays(torch.empty(shape, dtype=dtype), window) == pays
