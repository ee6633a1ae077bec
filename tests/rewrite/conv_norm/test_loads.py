"""A narrowing 1x1 convolution applies the norm or the excitation before it as it loads."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.efficientnet import MBConv, MBConvConfig
from torchvision.models.mobilenetv2 import InvertedResidual

import cudnnfuse
from cudnnfuse._ops import parse_activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.norm_conv import NormConvForward
from cudnnfuse._planning import current_settings, prepare
from tests.support.emulator import EmulatedGpu
from tests.support.oracle import laid_out

from .mixed import check, check_second_derivative, images, patterns, randomised


@pytest.fixture(autouse=True)
def any_size_pays(monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(rules, "MIN_LOAD_BYTES", 0)
    monkeypatch.setattr(EmulatedGpu, "limits", EmulatedGpu.limits._replace(shared_bytes=99 << 10))


@pytest.mark.parametrize(
    ("shape", "filters", "excitation", "dtype"),
    [
        ((3, 24, 9, 7), 8, False, torch.float16),
        ((5, 136, 6, 5), 72, True, torch.bfloat16),
        *(
            pytest.param(*each, marks=pytest.mark.gpu)
            for each in [
                ((16, 144, 57, 55), 24, True, torch.float16),
                ((32, 32, 112, 112), 16, False, torch.bfloat16),
                ((64, 672, 14, 14), 112, True, torch.bfloat16),
            ]
        ),
    ],
    ids=str,
)
def test_the_kernels(kernels, shape, filters, excitation, dtype):
    if kernels.device == "cpu" and shape[0] > 8:
        pytest.skip("the emulator is too slow for this size")
    (batch, channels, *sides), kind = shape, {"device": kernels.device, "dtype": dtype}
    input = laid_out(torch.randn(shape, **kind), True)
    table = torch.rand(4, channels, device=kernels.device) + 0.5
    # In this channel, the norm of a row of zeros past the end would overflow fp16.
    input[:, 1], table[0, 1], table[1, 1] = -1024, -1024, 300
    scale = torch.rand(batch, channels, **kind) if excitation else None
    weight = torch.randn(filters, channels, 1, 1, **kind) / channels
    grad = laid_out(torch.randn(batch, filters, *sides, **kind) / 4096, True)
    load = {"activation": parse_activation("silu"), "excitation": excitation}
    problem = NormConvForward(shape, dtype, input.device, filters=filters, **load)
    with cudnnfuse.record() as plans:
        (output,) = prepare(problem, current_settings()).run(input, table, scale, weight)
        weight_grad = prepare(problem.backward, current_settings()).run(input, table, scale, grad)
    kernels.assert_ran(plans)
    mean, invstd, gamma, beta = table.double()[:, :, None, None]
    activated = F.silu((input.double() - mean) * invstd * gamma + beta)
    activated = activated * (scale.double()[:, :, None, None] if excitation else 1)
    # The activation is rounded once, as stock's is, and so is the result.
    for actual, formula, other in [
        (output, "nchw,kcyx->nkhw", weight.double()),
        (weight_grad[:, :, 0, 0], "nchw,nkhw->kc", grad.double()),
    ]:
        exact = torch.einsum(formula, activated, other)
        allowed = torch.finfo(dtype).eps * torch.einsum(formula, activated.abs(), other.abs())
        assert ((actual.double() - exact).abs() <= allowed + 1e-7).all()


class Narrowing(nn.Module):
    def __init__(self, body=None, **settings):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 32, 3, bias=not settings), nn.BatchNorm2d(32, **settings)
        self.narrow_conv = nn.Conv2d(32, 8, 1, bias=False)
        self.body = body or (lambda n, y: n.narrow_conv(F.silu(n.bn(y))))

    def forward(self, x):
        return self.body(self, self.conv(x))


@pytest.mark.parametrize("settings", [{}, {"affine": False}, {"momentum": None}], ids=str)
def test_a_norm(device, settings):
    plans = check(randomised(Narrowing(**settings)), images(device), steps=2)
    assert patterns(plans)["bn+silu+conv"] == patterns(plans, "backward")["bn+silu+conv"] == 1
    assert "bn+silu" not in patterns(plans)


def test_a_norm_with_no_activation(device):
    plans = check(randomised(Narrowing(lambda n, y: n.narrow_conv(n.bn(y)))), images(device))
    assert patterns(plans)["bn+conv"] == 1


def test_a_mobile_block_stores_no_activation(device):
    found = patterns(check(randomised(InvertedResidual(8, 8, 1, 4)), images(device)))
    assert found["relu6+depthwise+stats"] == found["bn+relu6+conv"] == 1
    assert "stats" not in found


def test_an_excitation(device):
    model = randomised(MBConv(MBConvConfig(4, 3, 1, 8, 8, 1), 0.0, nn.BatchNorm2d))
    plans = check(model, images(device))
    assert patterns(plans)["bn+silu+gate+conv"] == 1
    assert "bn+silu+gate" not in patterns(plans)
    assert patterns(plans, "backward")["bn+silu+gate"] == 1


def read_twice(n, y):
    y = F.silu(n.bn(y))
    return n.narrow_conv(y), y.sin()


def test_an_activation_with_another_reader_is_stored(device):
    assert "bn+silu" in patterns(check(randomised(Narrowing(read_twice)), images(device)))


@pytest.mark.parametrize("excites", [False, True])
def test_a_second_derivative(device, excites):
    def excited(n, y):
        y = F.silu(n.bn(y))
        return n.narrow_conv(y * y.mean((2, 3), keepdim=True).sigmoid())

    plans = check_second_derivative(
        randomised(Narrowing(excited if excites else None)),
        images(device),
        wanted=lambda model, input: list(model.parameters())[-1],
        compares=lambda name: "conv.bias" not in name,
    )
    assert any(plan.op == "norm_conv" for plan in plans)
