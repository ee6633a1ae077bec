"""The pixels of a strided shortcut, and their gradient's way back."""

import pytest
import torch

from cudnnfuse._api.conv_norm import subsampled
from cudnnfuse._ops.concat import dense_copy
from cudnnfuse._planning import current_settings
from tests.support.oracle import laid_out

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUTS = [(16, 0), (16, 1), (6, 0)]  # the channels, and the offset from an aligned address


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("channels", "offset"), LAYOUTS)
@pytest.mark.parametrize("grad_is_channels_last", [True, False])
def test_the_gradient_is_that_of_a_slice(device, channels, offset, grad_is_channels_last):
    images = laid_out(torch.randn(2, channels, 7, 8, device=device).bfloat16(), True)
    own, stock = subsampled((2, 3), images.requires_grad_()), images[:, :, ::2, ::3]
    grad = laid_out(torch.randn_like(stock), grad_is_channels_last, offset)
    (actual,), (expected,) = (torch.autograd.grad(x, images, grad) for x in (own, stock))
    assert torch.equal(own, stock)
    assert torch.equal(actual, expected)
    assert actual.stride() == images.stride()


def test_second_derivatives_and_batches_of_gradients():
    images = laid_out(torch.randn(2, 2, 3, 4, dtype=torch.float64), True).requires_grad_()
    arguments = lambda x: subsampled((2, 2), x).sin(), images
    assert torch.autograd.gradcheck(*arguments, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(*arguments, check_batched_grad=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("channels", "offset"), LAYOUTS)
def test_a_dense_copy_keeps_every_bit(device, channels, offset):
    bits = torch.randint(-(2**15), 2**15, (2, channels, 7, 8), dtype=torch.int16, device=device)
    pixels = laid_out(bits, True, offset).view(torch.bfloat16)[:, :, ::2, ::2]
    copy = dense_copy(pixels, current_settings())
    assert copy.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(copy.view(torch.int16), bits[:, :, ::2, ::2])
