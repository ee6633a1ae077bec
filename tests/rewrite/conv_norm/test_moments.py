"""A narrowing 1x1 convolution takes the moments of its output, for the batch norm after it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.mobilenetv2 import InvertedResidual

import cudnnfuse
from cudnnfuse._api.norm_conv import convolve_with_moments
from cudnnfuse._ops import RELU
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_stats import ConvStatsForward
from cudnnfuse._ops.norm_conv import NormConvForward
from cudnnfuse._planning import current_settings, prepare
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.support.emulator import EmulatedGpu
from tests.support.oracle import laid_out

from .mixed import check, check_second_derivative, images, patterns, randomised, stage

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    monkeypatch.setattr(EmulatedGpu, "limits", EmulatedGpu.limits._replace(shared_bytes=160 << 10))


@pytest.fixture
def device(device, monkeypatch):
    """The moments pay at any size."""
    monkeypatch.setattr(rules, "MIN_MOMENTS_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_MOMENTS_FILTERS", 8)
    return device


def offset_operands(shape, filters, dtype, device):
    """The first filter's output is constant, and the odd ones' means dwarf their deviations."""
    input = laid_out(torch.randn(shape, device=device, dtype=dtype), True)
    weight = torch.randn(filters, shape[1], 1, 1, device=device, dtype=dtype) / shape[1] ** 0.5
    input[:, 0], weight[0], weight[:, 0] = 100, 0, 0
    weight[0, 0], weight[1::2, 0] = 3, 0.3 / 128 / torch.finfo(dtype).eps
    return input, weight


def convolved(kernels, input, weight, has_load=False):
    """The load is a ReLU after a norm that does nothing."""
    data, filters = (tuple(input.shape), input.dtype, input.device), len(weight)
    problem, operands = ConvStatsForward(*data, filters=filters), (input, weight)
    if has_load:
        problem = NormConvForward(*data, filters=filters, activation=RELU, takes_moments=True)
        table = torch.tensor([[0.0], [1], [1], [0]], device=input.device).repeat(1, input.shape[1])
        operands = input, table, None, weight
    with cudnnfuse.record() as plans:
        output, moments = prepare(problem, current_settings()).run(*operands)
    kernels.assert_ran(plans)
    return output, moments


def assert_moments_of(output, moments):
    ((count, mean, var),) = moments.double()
    exact_var, exact_mean = torch.var_mean(output.double(), (0, 2, 3), correction=0)
    assert (count == output[:, 0].numel()).all()
    assert ((mean - exact_mean).abs() <= 1e-6 * (exact_mean.abs() + exact_var.sqrt())).all()
    # Partial means are rounded to fp32. Uncentred sums would have the mean's square here instead.
    allowed = 1e-5 * exact_var + 2**-22 * exact_mean.abs() * exact_var.sqrt()
    assert ((var - exact_var).abs() <= allowed).all()


SMALL = [
    ((1, 24, 3, 1), 8, False, FP16),
    ((9, 24, 13, 11), 16, False, FP16),
    ((5, 136, 11, 13), 72, False, BF16),
    ((3, 72, 9, 7), 24, True, BF16),
]
LARGE = [  # too slow for the emulator
    ((64, 256, 56, 56), 64, False, BF16),
    ((33, 256, 57, 55), 128, False, BF16),
    ((33, 200, 57, 55), 88, False, FP16),
    ((61, 384, 29, 27), 64, True, FP16),
    ((64, 672, 28, 28), 112, True, BF16),
]


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize(
    ("kernels", "shape", "filters", "has_load", "dtype"),
    [
        *(("emulated", *each) for each in SMALL),
        *(pytest.param("gpu", *each, marks=pytest.mark.gpu) for each in SMALL + LARGE),
    ],
    indirect=["kernels"],
    ids=str,
)
def test_the_kernels(kernels, shape, filters, has_load, dtype):
    input, weight = offset_operands(shape, filters, dtype, kernels.device)
    output, moments = convolved(kernels, input, weight, has_load)
    operands = (input.relu() if has_load else input).double(), weight.double()
    exact = torch.einsum("nchw,kcyx->nkhw", *operands)
    terms = torch.einsum("nchw,kcyx->nkhw", *map(torch.abs, operands))
    allowed = torch.finfo(dtype).eps / 2 * exact.abs() + 1e-5 * terms
    assert ((output.double() - exact).abs() <= allowed).all()
    assert_moments_of(output, moments)
    assert torch.equal(convolved(kernels, input, weight, has_load)[1], moments)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_variance(kernels, value):
    input, weight = offset_operands((3, 24, 9, 7), 16, FP16, kernels.device)
    weight[5, 3] = value
    output, moments = convolved(kernels, input, weight)
    others = torch.arange(16, device=kernels.device) != 5
    assert moments[0, 2, 5].isnan()
    assert_moments_of(output[:, others], moments[:, :, others])


def test_a_slice_of_channels_is_read_in_place(kernels):
    wide, weight = offset_operands((3, 40, 9, 7), 8, FP16, kernels.device)
    input, weight = wide[:, :24], weight[:, :24]
    with cudnnfuse.record() as plans:
        output, moments = convolve_with_moments(None, input, weight)
    kernels.assert_ran(plans)
    assert torch.equal(
        output, convolve_with_moments(None, laid_out(input.clone(), True), weight)[0]
    )
    assert_moments_of(output, moments)


def test_operands_that_no_plan_takes_run_unfused():
    input, weight = torch.randn(2, 16, 4, 4), torch.randn(8, 16, 1, 1)
    output, moments = convolve_with_moments(None, input, weight)
    assert moments is None and torch.equal(output, F.conv2d(input, weight))


@pytest.mark.parametrize(
    ("channels", "filters", "batch", "pays"),
    [
        (256, 64, 256, True),
        (256, 128, 64, True),
        (256, 64, 64, False),
        (512, 128, 256, False),
        (64, 64, 256, False),
        (96, 24, 256, False),
    ],
)
def test_the_size_rule(channels, filters, batch, pays):
    like = torch.empty(0, dtype=BF16)
    is_large = rules.moments_pay(like, (batch, filters, 56, 56))
    assert (is_large and rules.gemm_pays_for_moments(like.device, channels, filters)) == pays


class Narrowing(nn.Module):
    def __init__(self, body=None, bias=False, **settings):
        super().__init__()
        self.before, self.bn = nn.BatchNorm2d(32), nn.BatchNorm2d(8, **settings)
        self.conv = nn.Conv2d(32, 8, 1, bias=bias)
        self.body = body or (lambda n, x: F.silu(n.bn(n.conv(x))))

    def forward(self, x):
        return self.body(self, x)


def wide_images(device):
    return images(device, (8, 32, 12, 12))


@pytest.mark.parametrize("settings", [{}, {"bias": True}, {"momentum": None}], ids=str)
def test_a_bare_convolution(device, settings):
    plans = check(randomised(Narrowing(**settings)), wide_images(device), steps=2)
    assert patterns(plans)["conv+stats"] == 1 and "stats" not in patterns(plans)
    assert next(plan._problem.stage for plan in plans if plan.pattern == "bn+silu") == "apply"


def test_the_consumers_of_a_gram_route(device):
    """Enough steps for a GPU to capture and replay them."""
    model = randomised(nn.Sequential(*stage(8, 8), *stage(32, 16, 2, blocks=1)))
    plans = check(model, images(device), steps=6 if device == "cuda" else 1)
    assert patterns(plans)["conv+stats"] == 2
    backward = [x._problem for x in plans if (x.op, x.direction) == ("conv_norm_act", "backward")]
    assert sorted(each.consumer_filters for each in backward) == [0, 8, 16]


def after_a_norm(n, x):
    return F.silu(n.bn(n.conv(F.silu(n.before(x.bfloat16() if x.itemsize == 4 else x)))))


def after_an_excitation(n, x):
    y = F.silu(n.before(x.bfloat16() if x.itemsize == 4 else x))
    return F.silu(n.bn(n.conv(y * y.mean((2, 3), keepdim=True).sigmoid())))


@pytest.mark.parametrize(
    ("body", "pattern"),
    [(after_a_norm, "bn+silu+conv+stats"), (after_an_excitation, "bn+silu+gate+conv+stats")],
)
def test_with_a_norm_in_the_load(device, body, pattern, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LOAD_BYTES", 0)
    plans = check(randomised(Narrowing(body)), wide_images(device), steps=2)
    assert patterns(plans)[pattern] == patterns(plans)["bn+silu"] == 1


def test_a_mobile_block(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LOAD_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_LATER_NORM_BYTES", 0)
    found = patterns(check(randomised(InvertedResidual(8, 16, 1, 4)), images(device)))
    assert found["relu6+depthwise+stats"] == found["bn+relu6+conv+stats"] == found["bn"] == 1


def test_before_padded_groups(device):
    grouped = nn.Conv2d(24, 24, 3, groups=2, bias=False)
    layers = nn.Conv2d(48, 24, 1, bias=False), nn.BatchNorm2d(24), nn.SiLU(), grouped
    found = patterns(check(randomised(nn.Sequential(*layers)), images(device, (8, 48, 12, 12))))
    assert found["conv+stats"] == found["bn+silu+pad_groups"] == 1
    assert "stats" not in found


def read_twice(n, x):
    y = n.conv(x)
    return n.bn(y), y.sin()


def changed_between(n, x):
    y = n.conv(x)
    y.mul_(2)
    return n.bn(y)


@pytest.mark.parametrize("body", [read_twice, changed_between])
def test_an_output_that_others_use_gives_no_moments(device, body):
    found = patterns(check(randomised(Narrowing(body)), wide_images(device)))
    assert found["bn"] == 1 and "conv+stats" not in found


def test_under_a_checkpoint(device):
    def call(model):
        return lambda input: checkpoint(model, input, use_reentrant=False)

    model = randomised(Narrowing(track_running_stats=False))
    assert "conv+stats" in patterns(check(model, wide_images(device), call, steps=2))


def test_a_second_derivative(device):
    model, input = randomised(Narrowing()), wide_images(device)
    plans = check_second_derivative(model, input, wanted=lambda model, input: model.conv.weight)
    assert "conv+stats" in patterns(plans)


def test_explain_names_the_norm_s_own_pattern(device):
    model = Narrowing().to(device, memory_format=torch.channels_last)
    with torch.autocast(device, BF16), cudnnfuse.record() as plans:
        report = cudnnfuse.explain(model, wide_images(device))
    assert "conv+stats" in patterns(plans)
    assert [row.pattern for row in report.rows if row.pattern] == ["bn+silu"]
    assert not report.leftovers
