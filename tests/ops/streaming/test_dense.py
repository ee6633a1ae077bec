"""The dense layer's kernels against concatenations and stock norms in fp64."""

import itertools

import pytest
import torch

import cudnnfuse
from cudnnfuse._api import dense_layer
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import parse_activation
from tests.support.backends import CUDA
from tests.support.oracle import assert_rounded_once, away_from_kinks, stock_activation

from .compare import (
    assert_channels_last,
    assert_same_norm,
    assert_within,
    gain_of,
    maps,
    twin_norms,
    widened,
)

slow = pytest.mark.slow


def run_block(norms, features, activation="relu", prepends=False):
    block, outputs, capacity = None, [], sum(feature.shape[1] for feature in features)
    for norm, feature in zip(norms, features, strict=True):
        steps = read_norm(norm), parse_activation(activation)
        output, block = dense_layer.add_layer(block, feature, *steps, capacity, prepends)
        outputs.append(output)
    return outputs


def check_block(
    target,
    widths=(16, 8, 8),
    images=(3, 5, 7),
    dtype=torch.bfloat16,
    activation="relu",
    prepends=False,
    training=True,
    settings=None,
    **data,
):
    device, (batch, *sides) = target.device, images
    features = [maps((batch, n, *sides), dtype, device, **data).requires_grad_() for n in widths]
    wide = list(map(widened, features))
    norms, stocks = zip(
        *(twin_norms(n, device, training, **settings or {}) for n in itertools.accumulate(widths)),
        strict=True,
    )
    values, grads, term = [], [], 0.0
    for count, stock in enumerate(stocks, 1):
        joined = torch.cat(wide[:count][:: -1 if prepends else 1], 1)
        values.append(stock(joined))
        grad = maps(joined.shape, dtype, device, gap=data.get("gap", 0))
        grads.append(grad.mul_(away_from_kinks(values[-1], activation, 1e-2).to(device)))
        term = max(term, gain_of(stock, joined) * float(grad.abs().max()))
    expected = [stock_activation(value, activation) for value in values]
    torch.autograd.backward(expected, [grad.double().cpu() for grad in grads])

    given = [grad.clone() for grad in grads]
    with cudnnfuse.record() as plans:
        outputs = run_block(norms, features, activation, prepends)
        torch.autograd.backward(outputs, grads)
    target.assert_ran(plans)
    assert [plan.op for plan in plans].count("dense_layer") == 2 * len(widths)
    measured = [plan._problem.channels for plan in plans if plan.op == "bn_stats"]
    assert measured == (list(widths) if training else [])

    offset = abs(data.get("mean", 0)) / data.get("deviation", 2) / 20  # fp32 holds the mean
    for output, wanted, value in zip(outputs, expected, values, strict=True):
        assert_channels_last(output)
        assert_rounded_once(output, wanted, scale=value.detach().abs().max() + 1 + offset)
    for at, (feature, other) in enumerate(zip(features, wide, strict=True)):
        assert_within(feature.grad, other.grad, f"feature {at}", len(widths) - at, term)
    for norm, stock, grad, copy in zip(norms, stocks, grads, given, strict=True):
        assert_same_norm(norm, stock, grad.double() * (1 + offset))
        assert torch.equal(grad, copy)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"prepends": True},
        {"training": False},
        {"training": False, "prepends": True},
        {"widths": (256, 32, 8), "images": (2, 9, 11)},
        {"widths": (8, 8), "images": (7, 31, 33)},
        {"widths": (8, 8), "images": (1, 1, 2)},
        {"gap": 8},
        {"offset": 1},
        {"mean": 5, "deviation": 0.1},
        {"settings": {"momentum": None}},
        {"settings": {"affine": False, "track_running_stats": False}},
        {"dtype": torch.float32, "activation": "silu", "widths": (12, 4, 8, 4)},
        pytest.param({"dtype": torch.float32, "mean": 1e3, "deviation": 1}, marks=slow),
        pytest.param({"dtype": torch.float16, "activation": "leaky_relu"}, marks=slow),
        pytest.param({"widths": (24, 12, 12, 12), "prepends": True}, marks=slow),
        pytest.param({"widths": (16, 3, 5), "activation": None}, marks=slow),
    ],
    ids=str,
)
def test_against_fp64(kernels, case):
    check_block(kernels, **case)


@pytest.mark.gpu
def test_a_block_of_densenet():
    check_block(CUDA, widths=(480, 32, 32), images=(32, 14, 14))


def block_operands(target, dtype=torch.bfloat16):
    features = [maps((3, 8, 5, 7), dtype, target.device).requires_grad_() for _ in range(3)]
    return [twin_norms(n, target.device)[0] for n in (8, 16, 24)], features


def test_a_retained_graph_gives_the_same_bits_again(kernels):
    norms, features = block_operands(kernels)
    loss = sum(output.float().square().sum() for output in run_block(norms, features))
    first, second = (torch.autograd.grad(loss, features, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_layer_with_no_gradient_gives_its_parameters_none(kernels):
    norms, features = block_operands(kernels)
    run_block(norms, features)[2].sum().backward()
    assert [norm.weight.grad is None for norm in norms] == [True, True, False]
    assert all(feature.grad.isfinite().all() for feature in features)


def test_a_nan_stays_in_its_channel(kernels):
    norms, features = block_operands(kernels)
    features[1].detach()[0, 3, 0, 0] = torch.nan
    output = run_block(norms, features)[2]
    output.sum().backward()
    assert output.isnan().sum((0, 2, 3)).nonzero().tolist() == [[11]]
    assert torch.cat([x.grad for x in features], 1).isnan().any(0).any((1, 2)).sum() == 1


def test_a_shortened_weight_is_refused_before_any_buffer_moves(kernels):
    norms, features = block_operands(kernels)
    norms[1].weight.data = norms[1].weight.data[:8]
    with pytest.raises(RuntimeError, match="weight has changed"):
        run_block(norms, features)
    assert norms[1].num_batches_tracked == 3
