"""The Gram route where a filter's variance is a small difference of large terms."""

from dataclasses import replace

import pytest
import torch

import cudnnfuse
from cudnnfuse._kernels.gemm.gemm import GemmLauncher
from tests.ops.conv_norm.cases import Case, Setup, check_case
from tests.ops.conv_norm.test_kernels import (
    cancelling_weights,
    large_cancelling_weights,
    nearly_collinear,
    small_weights,
)
from tests.support.backends import TORCH
from tests.support.oracle import assert_rounded_once


def offset_by_1000(shape):
    return torch.randn(shape) * 4 + 1000


def offset_by_30(shape):
    return torch.randn(shape) + 30


def partly_offset(shape):
    values = torch.randn(shape)
    values[:, 67::2] -= 100
    return values


def with_an_opposite_outlier(shape):
    """It is further from its channel's mean than fp16 can hold."""
    values = torch.randn(shape) * 100 + 4e4
    values[0, 0, 0, 0] = -4e4
    return values


def offset_and_collinear(shape):
    return nearly_collinear(shape) + 200


# A random gradient hides an error in the covariances, as it barely correlates with the output.
def of_a_sum(output):
    return torch.full_like(output, 1 / 64)


def of_squares(output):
    return output / 64


FP16 = Case((6, 64, 28, 28), 24, torch.float16, "silu")
BF16 = replace(FP16, dtype=torch.bfloat16)
COLLINEAR = {"data": nearly_collinear, "adjust": large_cancelling_weights, "gradient": of_squares}
CASES = [
    replace(FP16, data=offset_by_1000, gradient=of_a_sum),
    replace(FP16, data=offset_by_1000, gradient=of_squares),
    replace(FP16, data=offset_by_30, gradient=of_squares),
    replace(BF16, data=offset_by_1000, gradient=of_squares),
    replace(FP16, data=offset_by_1000, adjust=cancelling_weights, gradient=of_squares),
    replace(FP16, **COLLINEAR),
    replace(BF16, **COLLINEAR),
    replace(FP16, **COLLINEAR | {"data": offset_and_collinear}),
    Case((6, 8, 28, 28), 16, torch.float16, data=with_an_opposite_outlier, adjust=small_weights),
    Case((5, 136, 9, 7), 200, torch.float16, data=partly_offset, gradient=of_squares),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_stays_within_twice_stocks_error(kernels, guards, case):
    if kernels.device == "cuda" and case.shape == FP16.shape:
        case = replace(case, shape=(24, 64, 56, 56), filters=256)
    check_case(case, kernels)


def test_the_reference_on_offset_data():
    """It also serves a backward pass that is differentiated again."""
    case = Case((4, 8, 28, 28), 8, torch.float16, activation=None, data=offset_by_1000)
    _, actual, exact = check_case(case, TORCH)
    assert_rounded_once(actual["conv.weight.grad"], exact["conv.weight.grad"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("value", [3.3, 1001.5])
def test_constant_input_gives_the_bias(kernels, value, dtype):
    def forget(modules):
        modules.norm.momentum = 1.0

    setup = Setup(Case(dtype=dtype, data=lambda shape: torch.full(shape, value), adjust=forget))
    with cudnnfuse.record() as plans:
        results = setup.run(setup.fused, kernels.device, dtype)
    kernels.assert_ran(plans)
    assert (results["norm.running_var"] == 0).all()
    assert (results["norm.weight.grad"] == 0).all()
    bias = setup.modules.norm.bias.double().relu().view(-1, 1, 1)
    assert_rounded_once(results["output 0"], bias.expand(3, -1, 7, 7))


@pytest.mark.parametrize("cancelling", [None, 3, 199])
def test_the_second_pass_computes_only_the_tiles_that_need_it(
    kernels, guards, monkeypatch, cancelling
):
    """`guards` fills what a plan allocates with NaN, which shows what no kernel has written."""
    results, new_result = [], GemmLauncher.new_result

    def remembering(launcher, dtype):
        results.append(new_result(launcher, dtype))
        return results[-1]

    def adjust(modules):
        weight = modules.conv.weight.abs_()
        if cancelling is not None:
            weight[cancelling].sub_(weight[cancelling].mean()).mul_(16)

    monkeypatch.setattr(GemmLauncher, "new_result", remembering)
    check_case(Case((5, 72, 9, 7), 200, data=nearly_collinear, adjust=adjust), kernels)
    is_written = ~results[0].isnan().any(0).flatten(1).any(1)
    assert [bool(is_written[3]), bool(is_written[199])] == [cancelling == 3, cancelling == 199]
