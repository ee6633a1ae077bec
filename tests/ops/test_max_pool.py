"""The max-pool's kernels against stock torch in fp64."""

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import streaming
from cudnnfuse._ops import Window
from cudnnfuse._ops.pool import Pooling
from tests.support.oracle import assert_rounded_once, laid_out

from .norm.test_joins import on_the_kernels
from .norm.test_kernels import guards  # noqa: F401

PYRAMID = Window((5, 5), (1, 1), (2, 2))
QUICK = [
    (PYRAMID, False, (2, 16, 7, 6), torch.bfloat16, 8),
    (Window((3, 2, 3), (2, 1, 2), (1, 0, 1)), True, (2, 8, 6, 3, 5), torch.bfloat16, 0),
]
OTHERS = [
    (Window((3,), (2,), (1,)), True, (2, 6, 38), torch.float16, 2),
    (PYRAMID, False, (3, 288, 2, 1), torch.bfloat16, 0),
    (Window((2, 2), (2, 2), (0, 0)), False, (2, 8, 61, 60), torch.bfloat16, 0),
    (Window((3, 3), (2, 2), (0, 0)), True, (2, 6, 8, 7), torch.float16, 0),
    (Window((3, 4), (2, 3), (1, 2)), True, (2, 3, 8, 9), torch.bfloat16, 2),
    (Window((1, 2), (3, 3), (0, 0)), False, (2, 8, 8, 9), torch.float32, 0),
    (Window((16, 16), (1, 1), (0, 0)), False, (2, 8, 16, 16), torch.bfloat16, 0),
]


def check(target, window, ceil_mode, shape, dtype, gap):
    values = torch.randn(shape).mul(4).round()  # many ties
    pixels = values.flatten(2)
    pixels[0, 0], pixels[0, 1, -1], pixels[0, 1, 0] = -torch.inf, torch.nan, torch.nan
    pixels[1, 2, -1] = 100
    max_pool = getattr(F, f"max_pool{len(shape) - 2}d")
    wide = values.double().requires_grad_()
    expected = max_pool(wide, *window[:3], ceil_mode=ceil_mode)
    grad = torch.randn(expected.shape).to(dtype)
    grad.flatten(2)[1, 0, 0] = torch.inf
    expected.backward(grad.double())

    input = laid_out(values.to(target.device, dtype), True, 0, gap).requires_grad_()
    with cudnnfuse.record() as plans:
        output = streaming.max_pool(input, Pooling(*window[:3], ceil_mode))
        output.backward(laid_out(grad.to(target.device), True, 0, gap))
    target.assert_ran(plans)
    assert [plan.pattern for plan in plans] == ["maxpool"] * 2
    assert output.movedim(1, -1).is_contiguous()
    if len(shape) == 4:
        assert output.stride() == max_pool(input, *window[:3], ceil_mode=ceil_mode).stride()
    torch.testing.assert_close(output.double().cpu(), expected, rtol=0, atol=0, equal_nan=True)
    actual = input.grad.cpu()
    assert torch.equal(actual.isinf(), wide.grad.isinf())
    assert_rounded_once(actual.nan_to_num(torch.nan, 0), wide.grad.nan_to_num(torch.nan, 0))


@pytest.mark.parametrize("case", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, case):
    check(target, *case)


@pytest.mark.parametrize(
    ("kernels", "case"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_the_kernels_stay_in_bounds(kernels, case):
    check(kernels, *case)
