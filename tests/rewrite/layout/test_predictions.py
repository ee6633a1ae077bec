"""A trace predicts strides from fake tensors. Where it is wrong, the program still sees stock's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite.layout.predictions import ALWAYS_CONTIGUOUS, CHECKED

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
    "roll, in a checkpoint": lambda y: checkpoint(torch.roll, y, 1, 2, use_reentrant=False),
}
QUESTIONS = {
    "stride": lambda y: y.stride(1),
    "is_contiguous": lambda y: y.is_contiguous(),
    "with a format": lambda y: y.is_contiguous(memory_format=torch.channels_last),
    "unbound": lambda y: torch.Tensor.stride(y)[1],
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
def test_a_question_about_sure_strides_loses_no_fusion(device, channels_last):
    def body(n, x):
        y = n.a(n.first(x))
        return F.relu(y if y.is_contiguous() or y.stride(1) == 1 else -y)

    plans = check(net_of(body), device, sample(device=device, channels_last=channels_last))
    assert patterns(plans) == {"bn+relu": 1}


def test_any_operator_on_contiguous_data_leaves_the_layout_free(device):
    assert ran_channels_last(check(net_of(lambda n, x: n.a(n.conv(x.roll(1, 2)))), device))


def test_a_channels_last_weight_makes_the_strides_sure_again(device):
    def body(n, x):
        y = n.a(n.conv(x.roll(1, 2)))
        return F.relu(y if y.stride(1) == 1 else -y)

    net = net_of(body).to(memory_format=torch.channels_last)
    assert patterns(check(net, device, sample(device=device))) == {"bn+relu": 1}


def test_a_group_norm_fuses_on_channels_last_data_on_the_cpu():
    # Without the convolution, torch 2.11's own backward crashes, as it needs no input gradient.
    net = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3), nn.GroupNorm(2, CHANNELS), nn.SiLU())
    assert patterns(check(net, "cpu", sample())) == {"gn+silu": 1}


# `y` has the shape (2, 8, 4, 4). An operator that is not here is called with `y` alone.
CALLS = {
    "conv2d": "F.conv2d(y, y.new_ones(8, 8, 3, 3))",
    "conv3d": "F.conv3d(y.unsqueeze(2).repeat(1, 1, 2, 1, 1), y.new_ones(8, 8, 1, 3, 3))",
    "conv_transpose1d": "F.conv_transpose1d(y[:, :, 0], y.new_ones(8, 8, 3))",
    "conv_transpose2d": "F.conv_transpose2d(y, y.new_ones(8, 8, 3, 3))",
    "conv_transpose3d": "F.conv_transpose3d(y.view(2, 8, 2, 2, 4), y.new_ones(8, 8, 1, 3, 3))",
    "conv1d": "F.conv1d(y[:, :, 0], y.new_ones(8, 8, 3))",
    "contiguous": "y.contiguous()",
    "linear": "F.linear(y, y.new_ones(4, 4))",
    "matmul": "torch.matmul(y, y)",
    "bmm": "torch.bmm(y[0], y[1])",
    "baddbmm": "torch.baddbmm(y[0], y[0], y[1])",
    "einsum": "torch.einsum('ncij,ndij->ndc', y, y)",
    "scaled_dot_product_attention": "F.scaled_dot_product_attention(y, y, y)",
    "prelu": "F.prelu(y, y.new_ones(8))",
    "rms_norm": "F.rms_norm(y, (4,))",
    **{name: f"y.{name}(dim=2, keepdim=True)" for name in ("norm", "amin")},
    "min": "y.min(2, keepdim=True)[0]",
    **{name: f"y.{name}(2)" for name in ("cumsum", "flip")},
    "stack": "torch.stack([y, y], 1)",
    "repeat": "y.repeat(1, 2, 1, 1)",
    **{name: f"F.{name}(y, 2)" for name in ("pixel_shuffle", "pixel_unshuffle", "unfold")},
    "grid_sample": "F.grid_sample(y, y.new_ones(2, 3, 3, 2), align_corners=True)",
    **{name: f"torch.{name}(y)" for name in ("empty_like", "zeros_like", "ones_like")},
    **{name: f"y.{name}(y.shape)" for name in ("new_empty", "new_zeros", "new_ones")},
}
LAYOUTS = {
    "channels-last": lambda x: x.movedim(-1, 1),
    "a slice": lambda x: x.repeat(1, 1, 1, 2).movedim(-1, 1)[:, :8],
    "transposed": lambda x: x.view(2, 4, 8, 4).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_checked_operators_are_predicted_rightly(device, layout):
    def result(name):
        y = LAYOUTS[layout](torch.ones(2, 4, 4, 8, device=device))
        return eval(CALLS.get(name, f"F.{name}(y)"), {"torch": torch, "F": F, "y": y})

    def strides():
        return {name: result(name).stride() for name in (*CHECKED, *ALWAYS_CONTIGUOUS)}

    real = strides()
    with FakeTensorMode(), enable_python_dispatcher():
        assert strides() == real
    assert [name for name in ALWAYS_CONTIGUOUS if not result(name).is_contiguous()] == []
