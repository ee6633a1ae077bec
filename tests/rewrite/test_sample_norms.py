"""Group and instance norms take their neighbours, and stay in 16 bits where nobody could tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules

from .conv_norm import mixed
from .layout.channels_first import SHAPES, check
from .sample_norm_networks import Autoencoder, DiffusionUNet, GroupNorm32, VolumeUNet
from .twins import CHANNELS, Net, Twins, assert_close, assert_ran_on, patterns, sample

NORMS = {
    "gn": lambda rank: nn.GroupNorm(2, CHANNELS),
    "in": lambda rank: getattr(nn, f"InstanceNorm{rank - 2}d")(
        CHANNELS, affine=True, track_running_stats=True
    ),
}


@pytest.fixture(autouse=True)
def always_channels_last(monkeypatch):
    monkeypatch.setattr(rules, "chooses_layouts", lambda device: True)
    monkeypatch.setattr(rules, "channels_last_pays", lambda output, window: True)
    monkeypatch.setattr(rules, "layout_pays", lambda saved, converted: True)


def net_of(body, kind="gn", rank=4):
    convolution = getattr(nn, f"Conv{rank - 2}d")
    layers = {name: convolution(CHANNELS, CHANNELS, 3, padding=1) for name in ("first", "conv")}
    layers |= {name: NORMS[kind](rank) for name in "abc"}
    return mixed.randomised(Net(body, rank, **layers, time=nn.Linear(CHANNELS, CHANNELS)))


def embedding(n, x):
    return n.time(x.flatten(2).mean(2))[(..., *[None] * (x.dim() - 2))]


def forward_problems(plans):
    norms = [plan._problem for plan in plans if plan.direction == "forward"]
    return [(each.pattern, len(each.shifts)) for each in norms if getattr(each, "num_groups", 0)]


def residual_block(n, x):
    h = F.silu(n.a(n.first(x) + embedding(n, x)))
    total = (n.first(h) + n.conv(h)) / 1.0
    return n.conv(F.silu(n.b(total))) + total


def modulated(n, x):
    return n.conv(F.silu(n.a(n.first(x)) * (1 + embedding(n, x)) + embedding(n, x.sin())))


def skip_connection(n, x):
    skip = F.leaky_relu(n.a(n.first(x)))
    return torch.cat([n.conv(skip), skip], 1).sin()


def post_activation(n, x):
    y = n.first(x)
    return (n.a(n.conv(y)) + y).relu()


def shared_sum(n, x):
    total = n.first(x) + n.conv(x)
    return n.a(total + embedding(n, x)).tanh() * total


BLOCKS = {
    residual_block: [("{}+silu", 2), ("add+{}+silu", 2)],
    modulated: [("{}+silu", 1)],
    skip_connection: [("{}+leaky_relu+cat", 1)],
    post_activation: [("{}+add+relu", 1)],
    shared_sum: [("{}+tanh", 1)],
}


@pytest.mark.parametrize(("kind", "rank"), [("gn", 3), ("gn", 4), ("in", 4), ("in", 5)])
@pytest.mark.parametrize("body", BLOCKS)
def test_blocks(device, body, kind, rank):
    plans = check(net_of(body, kind, rank), device, rank=rank)
    assert_ran_on(device, plans)
    expected = [(pattern.format(kind), shifts) for pattern, shifts in BLOCKS[body]]
    assert forward_problems(plans) == expected


def test_an_instance_norm_in_eval_reads_its_statistics(device):
    plans = check(net_of(post_activation, "in").eval(), device)
    assert patterns(plans) == {"bn+add+relu": 1}


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("shape", [(4, 8, 6, 4), (4, 8, 1, 2)])
def test_a_small_channels_last_input_gives_stock_s_strides(device, kind, shape, monkeypatch):
    if (device, kind) == ("cpu", "gn") and torch.__version__ < "2.12":
        pytest.skip("this torch's own group norm crashes if only its parameters need gradients")
    monkeypatch.setattr(rules, "layout_pays", lambda saved, converted: False)
    check(net_of(lambda n, x: n.a(x).relu(), kind), device, sample(shape, device))


def test_an_operand_of_the_add_may_be_overwritten(device):
    def body(n, x):
        h = n.first(x)
        y = n.a(h + embedding(n, x))
        return y + h.mul_(2)

    assert forward_problems(check(net_of(body), device))[0][1] == 0


def test_an_instance_norm_s_weight_may_be_stepped_before_backward(device):
    twins = Twins(net_of(lambda n, x: n.a(x).sin(), "in").to(device))
    x = sample(SHAPES[4], device, channels_last=False)
    grads = []
    for net in twins:
        leaf = x.to(net.a.weight.dtype, copy=True).requires_grad_()
        loss = net(leaf).sum()
        with torch.no_grad():
            net.a.weight.mul_(2)
        grads.append(torch.autograd.grad(loss, leaf)[0].double())
    torch.testing.assert_close(*grads, rtol=0, atol=1e-4)


def test_the_api_s_calls_are_extended(device):
    def body(n, x):
        y = cudnnfuse.group_norm_act(n.first(x), 2, n.a.weight, n.a.bias, activation=None)
        return n.conv(F.silu(y))

    def stock(n, x):
        return n.conv(F.silu(n.a(n.first(x))))

    net = net_of(body).to(device)
    reference = copy.deepcopy(net)
    reference.body = stock
    plans = Twins(net, reference=reference).check(sample(SHAPES[4], device, channels_last=False))
    assert forward_problems(plans) == [("gn+silu", 1)]


def test_explain_lists_them(device):
    net = net_of(residual_block).to(device)
    report = cudnnfuse.explain(net, sample(SHAPES[4], device, channels_last=False))
    assert [row[:2] for row in report.rows] == [("a", "gn+silu"), ("b", "add+gn+silu"), ("c", "")]


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """Autocast runs a group norm in fp32 on a GPU alone. Here the module spells that out."""
    if device == "cpu":
        monkeypatch.setattr(nn.GroupNorm, "forward", widening_forward)


def widening_forward(self, x):
    wide = x.float() if x.dtype == torch.bfloat16 else x
    return F.group_norm(wide, self.num_groups, self.weight, self.bias, self.eps)


class Denoiser(DiffusionUNet):
    def forward(self, x):
        return super().forward(x, 7).sample


class Reconstruction(Autoencoder):
    def __init__(self):
        super().__init__()
        del self.head[0]  # It reads an upsampling, which a GPU's autocast makes fp32.

    def forward(self, x):
        return super().forward(x).sample


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Denoiser, (4, 3, 8, 8)),
        (lambda: Denoiser("modulate"), (4, 3, 8, 8)),
        (lambda: Denoiser("add", GroupNorm32), (4, 3, 8, 8)),
        (Reconstruction, (4, 3, 8, 8)),
        (VolumeUNet, (2, 2, 8, 8, 8)),
    ],
)
def test_under_autocast_every_norm_stays_in_16_bits(device, as_on_a_gpu, make, shape):
    plans = mixed.check(make(), torch.randn(shape, device=device), channels_last=False)
    norms = [plan._problem for plan in plans if getattr(plan._problem, "num_groups", 0)]
    assert norms and {each.dtype for each in norms} == {torch.bfloat16}


@pytest.mark.parametrize("ending", [lambda n, y: y, lambda n, y: n.conv(y) + y])
def test_a_result_that_others_read_keeps_autocast_s_fp32(device, as_on_a_gpu, ending):
    net = net_of(lambda n, x: ending(n, F.silu(n.a(n.first(x)))))
    plans = mixed.check(net, torch.randn(SHAPES[4], device=device), channels_last=False)
    assert {plan._problem.dtype for plan in plans if "gn" in plan.pattern} == {torch.float32}


def test_the_input_of_a_16_bit_norm_may_be_overwritten(device, as_on_a_gpu):
    def body(n, x):
        h = n.first(x)
        return h.add_(n.conv(n.a(h if h.dtype == torch.bfloat16 else h.clone())))

    plans = mixed.check(net_of(body), torch.randn(SHAPES[4], device=device), channels_last=False)
    assert {plan._problem.dtype for plan in plans if "gn" in plan.pattern} == {torch.bfloat16}


def test_a_second_derivative_ignores_a_later_write_to_the_shift(device):
    def body(n, x):
        shift = embedding(n, x)
        return F.silu(n.a(n.first(x) + shift)) + shift.mul_(2)

    def penalty(net, x):
        (grad,) = torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), net.time.weight)[0]

    twins, x = Twins(net_of(body).to(device)), sample(SHAPES[4], device, channels_last=False)
    with cudnnfuse.record() as plans:
        actual = penalty(twins.model, x.clone())
    assert [shifts for _, shifts in forward_problems(plans)] == [2]
    assert_close(actual, penalty(twins.stock, x.double()))
