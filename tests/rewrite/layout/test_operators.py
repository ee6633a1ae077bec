"""Each operator that may get another layout is right there, and the program cannot tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode

from cudnnfuse._rewrite.layout.operators import NAMES, Kind

from ..twins import CHANNELS
from .channels_first import check, net_of, ran_channels_last

# `y` is a feature map, and `d` its number of spatial axes.
CALLS = {
    "sin": "y.sin()",
    "cos": "torch.cos(y)",
    "maximum": "torch.maximum(y, y.cos())",
    "minimum": "y.minimum(y.cos())",
    "clone": "y.clone()",
    "dropout{d}d": "F.dropout{d}d(y, 0.5).abs().clamp(max=0) + y",
    "max_pool{d}d": "F.max_pool{d}d(y, 3, 2, 1, ceil_mode=True) + 1",
    "avg_pool{d}d": "F.avg_pool{d}d(y, 3, 2, ceil_mode=True)",
    "adaptive_avg_pool{d}d": "F.adaptive_avg_pool{d}d(y, 3)",
    "adaptive_max_pool{d}d": "F.adaptive_max_pool{d}d(y, 3)",
    "batch_norm": "n.b(y)",
    "group_norm": "F.group_norm(y, 2, n.b.weight, n.b.bias)",
    "instance_norm": "F.instance_norm(y, weight=n.b.weight)",
    "interpolate": "F.interpolate(y, size=7) + F.interpolate(y, size=7, mode=LINEAR[{d}])"
    " + F.interpolate(y, size=7, mode='bicubic' if {d} == 2 else 'area')",
    "pad": "sum(F.pad(y, (1, 2) * {d}, mode) for mode in PADDINGS)",
    "cat": "torch.cat([y, y.sin()], 2)",
    "concat": "torch.concat([y, y.sin()], 1)[:, 4:12].sin()",
    "mean": "y - y.mean(2, keepdim=True) + y.mean(1, True) + y.mean()",
    "sum": "y * y.sum((0, 2), keepdim=True).sin()",
    "amax": "y - y.amax(2, keepdim=True)",
    "max": "y - y.max(2, keepdim=True)[0] + torch.max(y, 1, True).values",
    "var": "y * y.var(2, keepdim=True)",
    "std": "y * y.std(1, keepdim=True)",
    "softmax": "y.softmax(2) + F.softmax(y, 1)",
    "log_softmax": "y.log_softmax(1) + 1",
    "view": "y.view(len(y), -1).view(y.shape)",
    "view_as": "y.flatten(1).view_as(y)",
    "reshape": "y.reshape(len(y), 2, 4, -1).sin().reshape(y.shape)",
    "reshape_as": "y.flatten().reshape_as(y)",
    "flatten": "y * y.flatten(2).mean(2).view(*y.shape[:2], *[1] * {d})",
    "unflatten": "y.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)",
    "contiguous": "y.contiguous()",
    "squeeze": "y[None].squeeze(0)",
    "unsqueeze": "y.unsqueeze(1).flatten(1, 2)",
    "transpose": "y.transpose(1, -1).sin().transpose(1, -1)",
    "permute": "y.permute(*range({d} + 1, -1, -1)).permute(*range({d} + 1, -1, -1))",
    "movedim": "y.movedim(1, -1).movedim(-1, 1)",
    "expand": "y[:, :1].expand(y.shape) * y",
    "expand_as": "y * y.mean(2, keepdim=True).expand_as(y)",
    "chunk": "torch.cat(y.chunk(2, 1)[::-1], 1)",
    "split": "torch.cat(y.split([3, 5], 1)[::-1], 1)",
    "narrow": "y.narrow(2, 1, 3).sin()",
    "detach": "y * y.detach()",
    "linear": "y + F.linear(y.movedim(1, -1), n.linear.weight).movedim(-1, 1)",
    "layer_norm": "y + F.layer_norm(y.movedim(1, -1), (8,)).movedim(-1, 1)",
}
SCOPE = {
    "torch": torch,
    "F": F,
    "LINEAR": {1: "linear", 2: "bilinear", 3: "trilinear"},
    "PADDINGS": ("constant", "reflect", "replicate", "circular"),
}


def body_for(call, rank, ending):
    scope = dict(SCOPE)
    lines = "def body(n, x):", "y = n.a(n.first(x)).tanh()", f"y = {call}", f"return {ending}"
    exec("\n    ".join(lines).replace("{d}", str(rank - 2)), scope)
    return scope["body"]


def test_every_listed_operator_is_tested():
    tested = {name.format(d=d) for name in CALLS for d in (1, 2, 3)}
    assert tested == {name for names in NAMES.values() for name in names}


def grouped(count):
    """Several calls share a model, since tracing takes most of a test's time."""
    names = list(CALLS)
    return [names[first : first + count] for first in range(0, len(names), count)]


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize("names", grouped(8), ids="-".join)
def test_operators_are_right_in_channels_last(device, rank, names, conversions):
    call = f"[n.conv(each) for each in ({', '.join(f'({CALLS[name]})' for name in names)},)]"
    net = net_of(body_for(call, rank, "y"), rank, linear=nn.Linear(CHANNELS, CHANNELS))
    assert ran_channels_last(check(net, device, rank=rank))
    assert not [reason for reason in conversions if "stock's strides" in reason]


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize("names", grouped(16), ids=lambda names: names[0])
def test_their_results_leave_with_stock_s_strides(device, rank, names):
    call = f"[{', '.join(f'({CALLS[name]})' for name in names)}]"
    net = net_of(body_for(call, rank, "y"), rank, linear=nn.Linear(CHANNELS, CHANNELS))
    assert ran_channels_last(check(net, device, rank=rank))


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [4, 5])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_examples_have_stock_s_strides_for_channels_last_data(device, rank):
    """A conversion restores the strides that the trace has predicted, so those must be true."""
    net = net_of(None, rank, linear=nn.Linear(CHANNELS, CHANNELS)).to(device)
    y = torch.randn(3, *[4] * (rank - 2), CHANNELS, device=device).movedim(-1, 1)
    wrong = []
    for name, call in CALLS.items():
        # A view's strides follow from its operand's, and lift corrects an interpolation's.
        if name in (*NAMES[Kind.VIEW], "interpolate"):
            continue
        scope = SCOPE | {"n": net}
        source = call.replace("{d}", str(rank - 2))
        real = eval(source, scope | {"y": y})
        with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
            fake = eval(source, scope | {"y": mode.from_tensor(y)})
        wrong += [(name, real.stride(), fake.stride())] * (real.stride() != fake.stride())
    assert wrong == []


@pytest.mark.parametrize("rank", [3, 4, 5])
def test_a_padded_average_pool_has_a_true_gradient(device, rank):
    call = "F.avg_pool{d}d(y, 3, 1, 1), F.avg_pool{d}d(y, 4, 2, 2, count_include_pad=False)"
    net = net_of(body_for(call, rank, "[n.conv(each) for each in y]"), rank)
    assert ran_channels_last(check(net, device, rank=rank))


def test_an_unlisted_operator_gets_stock_s_layout(device, conversions):
    check(net_of(lambda n, x: n.conv(n.a(n.first(x)).cumsum(2))), device)
    assert "`cumsum` needs stock's strides" in conversions
