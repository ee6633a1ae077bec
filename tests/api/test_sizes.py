"""The smallest and the largest inputs."""

import pytest
import torch

import cudnnfuse
from tests.api.operands import buffers_of, formats, modes, norm, sample, samples
from tests.api.reference import (
    assert_same_bits,
    channel_axes,
    check_layer,
    per_channel,
    through_apply_bn,
    through_stages,
)
from tests.support.backends import CUDA, CUDNN, TORCH
from tests.support.oracle import Case, assert_rounded_once, check_case


@pytest.mark.parametrize("shape", [(140000, 8), (900000, 8), (2, 65544)], ids=str)
def test_extreme_proportions(target, shape):
    if shape[0] > 2:
        check_case(Case(shape), target)  # its bound on sums tightens as the batch grows
    else:
        check_layer(target, [norm(target, shape)], [sample(target, shape)])


@pytest.mark.parametrize("shape", [(70000, 2, 2), (2, 65544, 2), (2, 2, 70001)], ids=str)
def test_channels_first_dimensions_beyond_a_grids_limit(target, shape):
    check_layer(target, [norm(target, shape)], samples(target, 2, shape, channels_last=False))


@formats
@pytest.mark.parametrize("channels", [1, 3, 35, 58])
def test_odd_channel_counts_frozen(target, channels, channels_last):
    shape = (3, channels, 7, 7)
    tensors = samples(target, 2, shape, channels_last=channels_last)
    check_layer(target, [norm(target, shape, training=False)], tensors)


@pytest.mark.parametrize("shape", [(1, 16), (1, 16, 1, 1)], ids=str)
def test_one_value_per_channel_in_eval(target, shape):
    check_layer(target, [norm(target, shape, training=False)], samples(target, 2, shape))


@modes
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(0, 16, 5, 3), (4, 16, 0, 3), (0, 16)], ids=str)
@pytest.mark.parametrize("call", [through_apply_bn, through_stages])
def test_empty_batch(target, call, shape, momentum, training):
    norms = [norm(target, shape, training, momentum=momentum) for _ in range(2)]
    before, tensors = [buffers_of(bn)[:2] for bn in norms], samples(target, 2, shape)
    with cudnnfuse.record() as plans:
        output = call(norms, tensors)
        output.sum().backward()
    target.assert_ran(plans)
    assert [tensor.shape for tensor in (output, *(t.grad for t in tensors))] == [shape] * 3
    for bn in norms:
        assert_same_bits([bn.weight.grad, bn.bias.grad], [torch.zeros_like(bn.weight)] * 2)
    assert_same_bits([buffers_of(bn)[:2] for bn in norms], before)


def check_in_chunks(target, shape, channels_last, images):
    """BN + add + ReLU against fp64, `images` at a time. Returns the plans that ran."""
    stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
    input, other = (
        torch.empty(stored, dtype=torch.bfloat16, device=target.device).normal_(0.5, 2)
        for _ in range(2)
    )
    if channels_last:
        input, other = input.movedim(-1, 1), other.movedim(-1, 1)
    input[-1] += 8  # so that statistics which miss the last image are far off
    bn = norm(target, shape, momentum=1.0)
    leaves = input.requires_grad_(), other.requires_grad_(), bn.weight, bn.bias
    with cudnnfuse.use_backend(target.backend), cudnnfuse.record() as plans:
        output = cudnnfuse.apply_bn(bn, input, residual=other)
        # To save memory, the residual doubles as the incoming gradient.
        gradients = torch.autograd.grad(output, leaves, other.detach())
    with torch.no_grad():
        _assert_chunks(bn, [t.split(images) for t in (input, other, output, *gradients[:2])])
        _assert_sums(bn, [t.split(images) for t in (input, other, output)], gradients[2:])
    return plans


def _mean_over(chunks):
    total = count = 0
    for chunk in chunks:
        total = total + per_channel(chunk.sum(channel_axes(chunk)), chunk)
        count += chunk.numel() // chunk.shape[1]
    return total / count


def _batch_terms(bn, inputs, grads, outputs):
    """Mean, variance, and the means of the gated gradient times 1 and times the unit input."""
    mean = _mean_over(x.double() for x in inputs)
    var = _mean_over((x.double() - mean).square() for x in inputs)
    level = _mean_over(g.double() * (y > 0) for g, y in zip(grads, outputs, strict=True))
    triples = zip(inputs, grads, outputs, strict=True)
    slope = _mean_over((x.double() - mean) * g * (y > 0) for x, g, y in triples)
    return mean, var, level, slope * (var + bn.eps).rsqrt()


def _assert_chunks(bn, chunks):
    mean, var, level, slope = _batch_terms(bn, *chunks[:3])
    invstd = (var + bn.eps).rsqrt()
    weight, bias = (vector.double().view_as(mean) for vector in (bn.weight, bn.bias))
    for input, other, output, input_grad, residual_grad in zip(*chunks, strict=True):
        unit = (input.double() - mean) * invstd
        assert_rounded_once(output, (unit * weight + bias + other).relu(), "output")
        gated = other.double() * (output > 0)  # the output has just been checked
        assert_rounded_once(residual_grad, gated, "residual's gradient", noise=0)
        expected = (gated - level - unit * slope) * weight * invstd
        assert_rounded_once(input_grad, expected, "input's gradient")


def _assert_sums(bn, chunks, parameter_gradients):
    mean, var, level, slope = (vector.flatten() for vector in _batch_terms(bn, *chunks))
    count = sum(chunk.numel() for chunk in chunks[0]) // len(mean)
    assert_rounded_once(bn.running_mean, mean, "running_mean", scale=var.sqrt())
    assert_rounded_once(bn.running_var, var * count / (count - 1), "running_var")
    for actual, expected in zip(parameter_gradients, (slope, level), strict=True):
        assert_rounded_once(actual, expected * count, "parameter's gradient", scale=2 * count)


@formats
def test_the_chunked_check_on_a_small_input(channels_last):
    TORCH.assert_ran(check_in_chunks(TORCH, (9, 16, 4, 4), channels_last, images=4))


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    """One test, so that parallel workers never hold its 25 GB twice."""
    shape = (2049, 64, 128, 128)
    # cuDNN's channels-first plans would want up to 20 GB of workspace on top.
    for target, channels_last in ((CUDA, True), (CUDA, False), (CUDNN, True)):
        try:
            plans = check_in_chunks(target, shape, channels_last, images=32)
        finally:
            torch.cuda.empty_cache()
        assert len(plans) == 2
        for plan in plans:  # cuDNN may refuse a tensor this large
            assert plan.backend == target.backend or plan.reason.startswith("cuDNN refused: ")
