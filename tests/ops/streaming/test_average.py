"""The average pool's kernels against stock torch in fp64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import streaming
from cudnnfuse._ops.pool import Pooling
from tests.support.oracle import assert_rounded_once

from .compare import assert_channels_last, maps, widened

HALVING = Pooling((2, 2), (2, 2))
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("window", "shape", "dtype", "placement"),
    [
        (HALVING, (3, 16, 8, 6), torch.bfloat16, {}),
        (HALVING, (2, 288, 7, 5), torch.bfloat16, {"gap": 8}),
        (HALVING, (1, 8, 61, 60), torch.bfloat16, {"offset": 1}),
        (HALVING._replace(ceil_mode=True), (2, 8, 7, 5), torch.bfloat16, {}),
        (Pooling((3, 3), (2, 1), (1, 1), True, False), (2, 8, 6, 5), torch.float32, {}),
        (Pooling((3,), (2,), (1,), True, False), (3, 8, 37), torch.bfloat16, {}),
        (Pooling((3, 2, 2), (2, 1, 2), (1, 0, 1), True), (2, 8, 6, 3, 5), torch.float32, {}),
        pytest.param(Pooling((3, 3), (1, 1), (1, 1)), (2, 6, 5, 4), torch.float16, {}, marks=slow),
        pytest.param(
            Pooling((3, 4), (2, 3), (1, 2), True), (2, 3, 8, 9), torch.bfloat16, {}, marks=slow
        ),
        pytest.param(Pooling((1, 2), (3, 3)), (2, 8, 8, 9), torch.bfloat16, {}, marks=slow),
    ],
    ids=str,
)
def test_against_fp64(kernels, window, shape, dtype, placement):
    input = maps(shape, dtype, kernels.device, **placement).requires_grad_()
    wide = widened(input)
    expected = getattr(F, f"avg_pool{len(shape) - 2}d")(wide, *window)
    grad = maps(expected.shape, dtype, kernels.device, **placement)
    expected.backward(grad.double().cpu())
    with cudnnfuse.record() as plans:
        output = streaming.average_pool(input, window)
        output.backward(grad)
    kernels.assert_ran(plans)
    assert [plan.pattern for plan in plans] == ["avgpool"] * 2
    assert_channels_last(output)
    assert_rounded_once(output, expected)
    assert_rounded_once(input.grad, wide.grad)


def test_the_output_has_stocks_shape():
    for side, size, stride, padding, ceil_mode in itertools.product(
        range(4, 10), range(1, 5), range(1, 5), range(3), (False, True)
    ):
        if 2 * padding <= size:
            window = Pooling((size, 1), (stride, 1), (padding, 0), ceil_mode)
            input = torch.zeros(1, 2, side, 3)
            assert window.output_shape(input.shape) == F.avg_pool2d(input, *window).shape
