"""The stem's kernels and its reference."""

import itertools

import pytest
import torch

import cudnnfuse
from cudnnfuse._api.conv_norm import stem
from cudnnfuse._ops import Window
from tests.support.backends import TORCH
from tests.support.oracle import assert_rounded_once, laid_out


def check_stem(
    target,
    shape,
    size,
    padding,
    filters=8,
    stride=2,
    dtype=torch.bfloat16,
    is_float32=True,
    change=None,
):
    images = torch.randn(shape, device=target.device).to(dtype)
    weight = torch.randn(filters, shape[1], *size, device=target.device).to(dtype).requires_grad_()
    images = (change or (lambda x: laid_out(x, True)))(images.float() if is_float32 else images)
    exact_weight = weight.detach().double().cpu().requires_grad_()
    expected = torch.conv2d(images.double().cpu(), exact_weight, None, stride, padding)
    grad = torch.randn(expected.shape).to(dtype)
    expected.backward(grad.double())
    with cudnnfuse.record() as plans:
        with torch.autocast(target.device, dtype):
            output = stem(images, weight, Window(size, (stride,) * 2, padding, filters=filters))
        output.backward(grad.to(target.device))
    target.assert_ran(plans)
    assert [plan.op for plan in plans] == ["stem", "stem"]
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert_rounded_once(output, expected, "output")
    assert_rounded_once(weight.grad, exact_weight.grad, "weight.grad")


WINDOWS = [
    ((3, 3, 17, 22), (7, 7), (3, 3), 64),
    ((2, 3, 12, 9), (3, 3), (1, 1), 32),
    ((2, 4, 10, 8), (6, 6), (2, 2), 16),
    ((5, 1, 9, 8), (5, 4), (0, 5), 72),
    ((2, 3, 11, 14), (3, 3), (1, 1), 64, 1),
    ((3, 4, 7, 6), (1, 2), (0, 2), 8, 1),
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_is_right_and_stays_in_bounds(kernels, guards, window):
    check_stem(kernels, *window)


def test_images_of_any_strides(kernels):
    for change in (torch.Tensor.contiguous, lambda x: laid_out(x, True, 1, 2), lambda x: x.mT):
        check_stem(kernels, *WINDOWS[1], change=change)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_offset_images(kernels, dtype):
    def offset(images):
        return (images * 4 + 100).to(dtype).float()

    check_stem(kernels, *WINDOWS[0], dtype=dtype, change=offset)


def test_a_nan_reaches_only_the_windows_that_hold_it(kernels):
    def with_a_nan(images):
        images[1, 2, 6, 8] = torch.nan
        return images

    check_stem(kernels, *WINDOWS[0], change=with_a_nan)
    check_stem(kernels, *WINDOWS[4], change=with_a_nan)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "is_float32"), [(torch.bfloat16, True), (torch.float16, False)], ids=str
)
def test_a_large_batch(kernels, dtype, is_float32):
    check_stem(kernels, (8, 3, 224, 224), (7, 7), (3, 3), 64, 2, dtype, is_float32)
    check_stem(kernels, (2, 3, 224, 224), (3, 3), (1, 1), 64, 1, dtype, is_float32)


def test_the_reference_on_every_small_geometry():
    for pixels, size, padding in itertools.product(range(2, 7), range(1, 8), range(4)):
        if size <= pixels + 2 * padding:
            check_stem(TORCH, (2, 3, pixels, pixels), (size, size), (padding, padding))
        if size <= min(3, pixels + 2 * padding):
            check_stem(TORCH, (2, 3, pixels, pixels), (size, size), (padding, padding), stride=1)
