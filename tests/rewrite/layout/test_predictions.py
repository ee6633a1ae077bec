"""A trace predicts strides from fake tensors. Where it is wrong, the program still sees stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse

from ..twins import CHANNELS, Twins, assert_close, assert_ran_on, patterns, sample
from .channels_first import check, net_of, ran_channels_last

# Each of these is predicted wrongly on some device, in some version of torch.
MISPREDICTED = {
    "group_norm": lambda y: F.group_norm(y, 2),
    "channel_shuffle": lambda y: F.channel_shuffle(y, 2),
    "roll": lambda y: y.roll(1, 2),
    "logsigmoid": F.logsigmoid,
    "batch_norm, transposed": lambda y: (
        F.batch_norm(y.contiguous().mT, None, None, training=True).mT
    ),
    "power": lambda y: 2**y,
    "roll, in a checkpoint": lambda y: checkpoint(torch.roll, y, 1, 2, use_reentrant=False),
}
QUESTIONS = {
    "stride": lambda y: y.stride(1),
    "is_contiguous": lambda y: y.is_contiguous(),
    "with a format": lambda y: y.is_contiguous(memory_format=torch.channels_last),
    "unbound": lambda y: torch.Tensor.stride(y)[1],
    "identity": lambda y: y.contiguous() is y,
    "dim_order": lambda y: y.dim_order()[1],
    "storage_offset": lambda y: y[:, 1].storage_offset(),
    "of a later result": lambda y: y.tanh().stride(1),
}


@pytest.mark.parametrize("operator", MISPREDICTED)
def test_the_program_reads_stock_s_strides(device, operator):
    def body(n, x, question):
        y = MISPREDICTED[operator](n.a(x).tanh())
        return n.b(y) * (1 + question(y))

    for question in QUESTIONS.values():
        net = net_of(lambda n, x, question=question: body(n, x, question)).to(device)
        assert_ran_on(device, Twins(net).check(sample(device=device)))


def test_so_does_a_checkpointed_block(device):
    def body(n, x):
        y = n.a(x).tanh().roll(1, 2)
        return checkpoint(lambda y: n.conv(y) * y.stride(1), y, use_reentrant=False)

    assert_ran_on(device, Twins(net_of(body).to(device)).check(sample(device=device)))


ENDINGS = {
    "convolution": lambda n, y: n.b(n.conv(y)).relu(),
    "contiguous": lambda n, y: n.b(y.contiguous()).relu(),
    "group_norm": lambda n, y: F.group_norm(y, 2, n.b.weight).relu(),
    "residual": lambda n, y: (y + n.b(y.contiguous(memory_format=torch.channels_last))).relu(),
    "interpolate": lambda n, y: F.interpolate(n.b(y), scale_factor=2.0),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("operator", MISPREDICTED)
def test_later_results_have_stock_s_strides(device, operator, ending):
    net = net_of(lambda n, x: ENDINGS[ending](n, MISPREDICTED[operator](n.a(x).tanh())))
    assert_ran_on(device, check(net, device, sample(device=device)))


@pytest.mark.parametrize("operator", MISPREDICTED)
def test_a_later_dropout_drops_the_same_elements(device, operator):
    net = net_of(lambda n, x: F.dropout(n.conv(MISPREDICTED[operator](n.a(x).tanh())))).to(device)
    x, masks = sample(device=device), []
    for model in (net, cudnnfuse.fuse(copy.deepcopy(net))):
        torch.manual_seed(0)
        masks.append(model(x) == 0)
    assert_close(*masks)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_question_about_strides_loses_no_fusion(device, channels_last):
    def body(n, x):
        y = n.a(n.first(x))
        return F.relu(y if y.is_contiguous() or y.stride(1) == 1 else -y)

    plans = check(net_of(body), device, sample(device=device, channels_last=channels_last))
    assert patterns(plans) == {"bn+relu": 1}


def test_tokens_of_one_sample_become_an_image_with_stock_s_strides(device):
    """The stride of the batch axis, though it has size 1, chooses the convolution's layout."""

    def body(n, x):
        tokens = F.layer_norm(x.flatten(2).mT, (CHANNELS,))
        y = n.first(tokens.mT.reshape(x.shape))
        return n.a(n.conv(y + n.conv(x))), y * (1 + y.is_contiguous())

    x = sample((1, CHANNELS, 4, 6), device, channels_last=False)
    assert_ran_on(device, check(net_of(body), device, x))


def test_the_strides_stay_true_as_sizes_change(device):
    def body(n, x):
        y = F.channel_shuffle(n.a(x).tanh(), 2)
        return n.b(n.conv(y)) * (1 + (2**y).is_contiguous() + 2 * y.is_contiguous())

    twins = Twins(net_of(body).to(device))
    for shape in (4, CHANNELS, 6, 5), (4, CHANNELS, 7, 3), (3, CHANNELS, 2, 9):
        assert_ran_on(device, twins.check(sample(shape, device)))
    assert [region.traces for region in cudnnfuse.status(twins.model).regions] == [2]


def test_the_layout_is_still_chosen_after_a_product_of_transposed_operands(device):
    def body(n, x):
        y = F.pad(n.first(x).transpose(1, 2), (0, 0, 0, 0))
        return n.a(n.conv(x + (y @ y.mT @ y).transpose(1, 2) / 100))

    assert ran_channels_last(check(net_of(body), device))


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("is_convolved", [True, False])
def test_a_pooled_branch_is_concatenated_in_channels_last(device, is_convolved, mode):
    """As in DeepLabV3. Stock's result is channels-first, so a returned one is left to torch."""

    def body(n, x):
        pooled = n.a(F.adaptive_avg_pool2d(x, 1)).relu()
        pooled = F.interpolate(pooled, x.shape[2:], mode=mode)
        joined = torch.cat([n.b(n.conv(x)).relu(), pooled], 1)
        return n.merge(joined) if is_convolved else joined

    net = net_of(body, merge=nn.Conv2d(2 * CHANNELS, CHANNELS, 1))
    plans = check(net.to(memory_format=torch.channels_last), device, sample(device=device))
    assert ("bn+relu+cat" in patterns(plans)) == is_convolved


def test_a_group_norm_fuses_on_channels_last_data_on_the_cpu():
    # Without the convolution, torch 2.11's own backward crashes, as it needs no input gradient.
    net = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3), nn.GroupNorm(2, CHANNELS), nn.SiLU())
    assert patterns(check(net, "cpu", sample())) == {"gn+silu": 1}


CALLS = [
    *("2**y", "y.copysign(y.contiguous())", "F.logsigmoid(y)", "F.rrelu(y)", "y.roll(1, 2)"),
    *("F.dropout(y)", "F.dropout(y, 0.5, False)", "F.channel_shuffle(y, 2)", "y.flip(3)"),
    *("F.pad(y, (1, 1, 1, 1), 'reflect')", "F.interpolate(y, 3, mode='bicubic')", "y.cumsum(1)"),
    *("F.max_unpool2d(*F.max_pool2d(y, 2, return_indices=True), 2)", "y.sort(1)[1]"),
    *("F.group_norm(y, 2)", "F.instance_norm(y)", "F.batch_norm(y, None, None, training=True)"),
    *("F.conv2d(y, y.new_ones(4, 8, 3, 3))", "F.conv2d(y[..., :1, :1], y.new_ones(4, 8, 1, 1))"),
    *("torch.fft.fftshift(y)", "torch.fft.rfft2(y)", "y.long() // y.long().clamp(min=1)"),
    *("F.scaled_dot_product_attention(y, y, y)", "y.flatten(2).reshape(y.shape)", "y.chunk(2)[0]"),
]
LAYOUTS = {
    "channels-last": lambda x: x.movedim(-1, 1),
    "one sample": lambda x: x[:1].flatten(1, 2).mT.reshape(1, CHANNELS, 4, 4),
    "a slice": lambda x: x.repeat(1, 1, 1, 2).movedim(-1, 1)[:, :CHANNELS],
    "transposed": lambda x: x.view(2, 4, CHANNELS, 4).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operators_have_stock_s_strides_and_the_trace_draws_no_numbers(device, layout):
    # On a GPU, torch's shuffle views the pixels as one axis, and so raises for a transposed input.
    is_refused = (device, layout) == ("cuda", "transposed")
    calls = [call for call in CALLS if not (is_refused and "channel_shuffle" in call)]
    strides = ", ".join(f"({call}).stride()" for call in calls)
    body = eval(f"lambda n, x, y: (n.a(x), [{strides}], x.clone().uniform_())", globals())
    net, x = net_of(body).to(device), sample(device=device)
    y, found = LAYOUTS[layout](torch.randn(2, 4, 4, CHANNELS, device=device)), []
    for model in (net, cudnnfuse.fuse(copy.deepcopy(net))):
        torch.manual_seed(0)
        with cudnnfuse.record() as plans:
            _, strides, draw = model(x, y)
        found.append((dict(zip(calls, strides, strict=True)), draw.tolist()))
    assert_ran_on(device, plans)
    assert found[0] == found[1]
