"""Values that broke other batch norms."""

import pytest
import torch

import cudnnfuse
from tests.api.operands import SHAPE, adds, formats, leaf, modes, norm, sample, samples
from tests.api.reference import (
    Reference,
    assert_close,
    channel_axes,
    check_layer,
    per_channel,
    through_apply_bn,
    through_stages,
    wide,
)
from tests.support.backends import TARGETS
from tests.support.oracle import laid_out, stock_activation

LARGE = (32, 8, 56, 56)
MEDIUM = (16, 8, 14, 14)


def cudnn_is_known_to_miss(request, target, why):
    """A limit of cuDNN's own batch-norm graph, listed in docs/numerics.md."""
    if target.backend == "cudnn":
        request.applymarker(pytest.mark.xfail(reason=f"cuDNN: {why}", raises=AssertionError))


def with_outlier(index):
    values = torch.randn(LARGE)
    values[index, :, index, index] = 1e4
    return values


OFFSET_DATA = {
    "fp32 at 1e4": (torch.float32, lambda: torch.randn(MEDIUM) + 1e4),
    "fp32 at -1e4, large": (torch.float32, lambda: torch.randn(LARGE) - 1e4),
    "bf16 at 5": (torch.bfloat16, lambda: torch.randn(MEDIUM) * 0.1 + 5),
    "fp16 at 6e4": (torch.float16, lambda: torch.randn(MEDIUM) * 100 + 6e4),
    "fp16 at 50": (torch.float16, lambda: torch.randn(MEDIUM) + 50),
    "first pixel 1e4": (torch.float32, lambda: with_outlier(0)),
    "last pixel 1e4": (torch.float32, lambda: with_outlier(-1)),
    "first image 1e4": (
        torch.float32,
        lambda: torch.randn(MEDIUM) + 1e4 * (torch.arange(16) == 0).view(-1, 1, 1, 1),
    ),
}


@formats
@pytest.mark.parametrize("data", OFFSET_DATA)
def test_variance_of_offset_data(target, data, channels_last):
    dtype, make = OFFSET_DATA[data]
    input = leaf(make(), target, dtype, channels_last)
    bn = norm(target, input.shape, momentum=1.0)
    check_layer(target, [bn], [input])
    with cudnnfuse.record() as plans:
        stats = cudnnfuse.bn_stats(input)
    target.assert_ran(plans)
    for actual, correction in ((bn.running_var, 1), (stats.var, 0)):
        expected = wide(input).var(channel_axes(input), correction=correction)
        assert_close(actual, expected, "variance", scale=expected, noise=1e-3)


def test_the_centred_stages_stay_accurate_on_offset_data(target):
    input = leaf(torch.randn(MEDIUM) + 1e4, target, torch.float32)
    check_layer(target, [norm(target, MEDIUM)], [input], call=through_stages)


def test_offset_data_in_the_second_norm(target):
    tensors = [sample(target, MEDIUM), leaf(torch.randn(MEDIUM) * 0.1 + 5, target)]
    check_layer(target, [norm(target, MEDIUM), norm(target, MEDIUM, momentum=1.0)], tensors)


def test_raw_sums_never_give_a_negative_variance(target):
    values = (torch.randn(4096, 64) + 1e4).to(target.device)
    total, squares = values.sum(0), values.square().sum(0)
    assert (squares / 4096 < (total / 4096).square()).any(), "the sums do not cancel"
    assert (cudnnfuse.BatchStats.from_sums(total, squares, 4096).var >= 0).all()


@formats
@pytest.mark.parametrize(
    ("dtype", "level"),
    [(torch.float32, 0.1), (torch.float32, 1e7 / 3), (torch.bfloat16, -3e30), (torch.half, 65504)],
    ids=str,
)
def test_constant_input_gives_the_activation_of_the_bias(
    target, dtype, level, channels_last, request
):
    if level == -3e30:
        cudnn_is_known_to_miss(request, target, "its output is NaN")
    if level == 65504:
        cudnn_is_known_to_miss(request, target, "its running variance is 7e-6, not 0")
    input = leaf(torch.full(MEDIUM, float(level)), target, dtype, channels_last)
    bn = norm(target, MEDIUM, momentum=1.0)
    with cudnnfuse.record() as plans:
        output, stats = cudnnfuse.apply_bn(bn, input), cudnnfuse.bn_stats(input)
    target.assert_ran(plans)
    assert_close(output, per_channel(wide(bn.bias), input).relu().expand(MEDIUM))
    for mean, var in ((bn.running_mean, bn.running_var), stats[:2]):
        assert_close(mean, wide(input)[0, :, 0, 0], "mean")
        assert_close(var, torch.zeros(8).double(), "variance", scale=bn.eps)


def poisoned(target, operand, channels_last, value=torch.nan):
    tensors = samples(target, 2, channels_last=channels_last)
    tensors[operand].detach()[2, 5, 1, 1] = value
    return tensors


@formats
@modes
@pytest.mark.parametrize("activation", ["relu", "relu6"])
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "residual"])
def test_nan_comes_through_and_stays_in_its_channel(
    target, operand, activation, training, channels_last
):
    tensors = poisoned(target, operand, channels_last)
    bn = norm(target, training=training)
    reference = Reference([bn], tensors, activation)
    assert reference.output.isnan().any()
    check_layer(target, [bn], tensors, activation)


# cuDNN's gate is a comparison, which is false at NaN.
@pytest.mark.parametrize("target", [t for t in TARGETS if t.id != "cudnn"], indirect=True)
@formats
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "residual"])
def test_relu_passes_the_gradient_at_nan(target, operand, channels_last):
    tensors = poisoned(target, operand, channels_last)
    check_layer(target, [norm(target)], tensors, arrange=torch.ones_like)


@formats
@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_infinity_in_the_residual(target, value, channels_last, request):
    if value > 0 and channels_last:
        cudnn_is_known_to_miss(request, target, "its mask closes the gate at +inf")
    check_layer(target, [norm(target)], poisoned(target, 1, channels_last, value))


@formats
@adds
@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
def test_the_gradient_at_exactly_zero_is_torchs(target, activation, add, channels_last):
    bn, tensors = norm(target), samples(target, 1 + add, channels_last=channels_last)
    for operand in (bn.weight, bn.bias, *tensors[1:]):
        operand.detach().zero_()
    check_layer(target, [bn], tensors, activation, arrange=torch.randn_like)
    assert bn.bias.grad.any() == (activation == "leaky_relu")


@formats
def test_relu6_is_closed_at_exactly_six(target, channels_last):
    bn, tensors = norm(target), samples(target, 2, channels_last=channels_last)
    for operand, value in ((bn.weight, 0), (bn.bias, 2), (tensors[1], 4)):
        operand.detach().fill_(value)
    check_layer(target, [bn], tensors, "relu6", arrange=torch.randn_like)
    assert not tensors[1].grad.any()


@formats
@adds
@modes
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_closed_relu_stops_any_gradient(target, poison, training, add, channels_last):
    bn = norm(target, training=training)
    tensors = samples(target, 1 + add, channels_last=channels_last)
    closed = (Reference([bn], tensors).value < -0.01).to(target.device)
    check_layer(
        target, [bn], tensors, arrange=lambda g: laid_out(g.masked_fill(closed, poison), True)
    )
    assert all(operand.grad.isfinite().all() for operand in (*tensors, *bn.parameters()))


def test_silu_far_from_zero(target):
    bn = norm(target)
    bn.bias.detach().copy_(torch.linspace(-200, 200, SHAPE[1]))  # exp overflows fp32 at 89
    check_layer(target, [bn], [sample(target)], "silu")


def test_the_sum_is_not_rounded_before_the_add(target):
    """The residual cancels a large normalised value, which rounding first would wipe out."""
    bn, input = norm(target), sample(target)
    bn.bias.detach().fill_(256)
    tensors = [input, leaf(torch.full(SHAPE, -256.0), target)]
    value = Reference([bn], tensors).value
    with cudnnfuse.record() as plans:
        output = through_apply_bn([bn], tensors)
    target.assert_ran(plans)
    assert_close(output, stock_activation(value, "relu"), scale=256)
