"""bn_stats, bn_finalize and scale_bias_add_relu: each alone, then chained into a batch norm."""

import pytest
import torch

import cudnnfuse
from cudnnfuse import BatchStats
from tests.api.operands import SHAPE, buffers_of, formats, norm, routes, sample, samples
from tests.api.reference import (
    assert_close,
    assert_format_follows,
    assert_same_bits,
    channel_axes,
    check_layer,
    finalized,
    per_channel,
    through_stages,
    wide,
)
from tests.support.oracle import away_from_kinks, laid_out, stock_activation


def vector(target, low=-2.0, high=2.0):
    return torch.empty(SHAPE[1]).uniform_(low, high).to(target.device).requires_grad_()


def twins_of(leaves):
    return [wide(leaf).requires_grad_() for leaf in leaves]


@formats
@pytest.mark.parametrize(
    ("shape", "dtype"), [(SHAPE, torch.bfloat16), ((3, 35, 7), torch.float32)], ids=str
)
def test_statistics_and_their_gradient(target, shape, dtype, channels_last):
    input = sample(target, shape, dtype, channels_last)
    (twin,), grads = twins_of([input]), torch.randn(2, shape[1])
    var, mean = torch.var_mean(twin, channel_axes(twin), correction=0)
    with cudnnfuse.record() as plans:
        stats = cudnnfuse.bn_stats(input)
        (actual,) = torch.autograd.grad(stats[:2], input, list(grads.to(target.device)))
    target.assert_ran(plans)
    assert routes(plans) == [("bn_stats", "forward"), ("bn_stats", "backward")]
    assert stats.count == input.numel() // shape[1]
    assert (stats.mean.dtype, stats.var.dtype) == (torch.float32, torch.float32)
    assert_close(stats.mean, mean)
    assert_close(stats.var, var)
    assert_close(actual, torch.autograd.grad([mean, var], twin, list(grads.double()))[0])
    assert_format_follows(actual, input)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("count_is_tensor", [False, True], ids=["int", "tensor"])
def test_finalize_and_its_gradient(target, count_is_tensor, momentum):
    bn = norm(target, momentum=momentum, eps=0.01)
    leaves = [vector(target), vector(target, 0.5, 4), bn.weight, bn.bias]
    twins = mean, var, weight, bias = twins_of(leaves)
    invstd = (var + 0.01).rsqrt()
    expected = weight * invstd, bias - mean * weight * invstd, mean, invstd
    factor = momentum or 1 / 4  # three batches have been counted
    running_mean = wide(bn.running_mean).lerp(mean, factor)
    running_var = wide(bn.running_var).lerp(var * 10 / 9, factor)
    count = torch.tensor(10, device=target.device) if count_is_tensor else 10
    grads = torch.randn(4, SHAPE[1])

    with cudnnfuse.record() as plans:
        folded = finalized(bn, BatchStats(*leaves[:2], count))
        results = folded.scale, folded.bias, folded.mean, folded.invstd
        results += torch.autograd.grad(results, leaves, list(grads.to(target.device)))
    target.assert_ran(plans)
    assert routes(plans) == [("bn_finalize", "forward"), ("bn_finalize", "backward")]
    expected += torch.autograd.grad(expected, twins, list(grads.double()))
    for index, pair in enumerate(zip(results, expected, strict=True)):
        assert_close(*pair, f"result {index}")
    assert_close(bn.running_mean, running_mean)
    assert_close(bn.running_var, running_var)
    assert bn.num_batches_tracked.item() == 4


@pytest.mark.parametrize("count_is_tensor", [False, True], ids=["int", "tensor"])
def test_finalizing_an_empty_batch_leaves_the_statistics(target, count_is_tensor):
    bn, zeros = norm(target), torch.zeros(SHAPE[1], device=target.device)
    before = buffers_of(bn)
    count = torch.tensor(0, device=target.device) if count_is_tensor else 0
    with cudnnfuse.record() as plans:
        folded = finalized(bn, BatchStats.from_sums(zeros, zeros, count))
    target.assert_ran(plans)
    assert folded.scale.isfinite().all()
    assert_same_bits(buffers_of(bn)[:2], before[:2])


def stock_scale_bias_add(operands):
    total = 0
    for name, prefix in (("input", ""), ("residual", "residual_")):
        if name in operands:
            mean, scale, bias = (
                per_channel(operands[prefix + key], operands[name])
                if prefix + key in operands
                else default
                for key, default in (("mean", 0), ("scale", 1), ("bias", 0))
            )
            total = total + (operands[name] - mean) * scale + bias
    return total


@formats
@pytest.mark.parametrize(
    ("names", "activation"),
    [
        ("scale bias", "relu"),
        ("scale bias mean", "silu"),
        ("scale bias residual", "relu"),
        ("scale bias residual residual_scale", None),
        ("scale bias mean residual residual_scale residual_bias residual_mean", "relu"),
    ],
)
def test_scale_bias_add_relu_and_its_gradients(target, names, activation, channels_last):
    operands = {
        name: sample(target, channels_last=channels_last)
        if name in ("input", "residual")
        else vector(target)
        for name in ["input", *names.split()]
    }
    twins = dict(zip(operands, twins_of(operands.values()), strict=True))
    value = stock_scale_bias_add(twins)
    expected = stock_activation(value, activation)
    grad = (torch.randn(SHAPE) * away_from_kinks(value, activation)).bfloat16()
    expected.backward(grad.double())
    with cudnnfuse.record() as plans:
        output = cudnnfuse.scale_bias_add_relu(**operands, activation=activation)
        output.backward(laid_out(grad.to(target.device), channels_last))
    target.assert_ran(plans)
    assert routes(plans) == [("scale_bias_add_relu", way) for way in ("forward", "backward")]
    assert_close(output, expected, "output")
    assert_format_follows(output, operands["input"])
    for name, operand in operands.items():
        assert_close(operand.grad, twins[name].grad, name)


def folded_form(norms, tensors, activation, statistics=cudnnfuse.bn_stats):
    (bn,), (input, residual) = norms, tensors
    scale, bias, *_ = finalized(bn, statistics(input))
    return cudnnfuse.scale_bias_add_relu(input, scale, bias, residual=residual)


def from_raw_sums(norms, tensors, activation):
    def statistics(input):
        axes, count = channel_axes(input), input.numel() // input.shape[1]
        return BatchStats.from_sums(input.sum(axes), input.square().sum(axes), count)

    return folded_form(norms, tensors, activation, statistics)


@formats
@pytest.mark.parametrize("call", [through_stages, folded_form, from_raw_sums])
def test_the_stages_make_a_batch_norm(target, call, channels_last):
    tensors = samples(target, 2, dtype=torch.float32, channels_last=channels_last)
    check_layer(target, [norm(target)], tensors, call=call)


def test_the_stages_make_two_batch_norms_into_one_add(target):
    norms = [norm(target), norm(target, eps=0.1, momentum=None)]
    check_layer(target, norms, samples(target, 2, dtype=torch.float32), call=through_stages)


def test_the_stages_without_parameters_or_buffers(target):
    bn = norm(target, affine=False, track_running_stats=False)
    check_layer(target, [bn], samples(target, 2, dtype=torch.float32), call=folded_form)
