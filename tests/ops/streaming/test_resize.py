"""Upsampling, interpolation and padding at every rank, against stock torch in fp64."""

import random

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import concat, streaming
from cudnnfuse._ops import IDENTITY
from cudnnfuse._ops.resize import EXPANDED, UNCHANGED, Upsampling
from tests.support.oracle import assert_rounded_once

from ..norm.test_kernels import guards  # noqa: F401
from .compare import assert_channels_last, maps, widened

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}
slow = pytest.mark.slow


def linear(size=None, scale=None, corners=False, recomputes=False):
    return Upsampling(scale, size, True, corners, recomputes)


def stock(images, own):
    if not own.is_linear:
        return F.interpolate(images, scale_factor=own.scale_factor)
    flags = own.align_corners, own.recomputes_scale or None
    return F.interpolate(images, own.size, own.scale_factor, MODES[images.dim()], *flags)


def check(target, ours, theirs, inputs, pattern, is_gradient_channels_last=True):
    wide = [widened(each.requires_grad_()) for each in inputs]
    expected = theirs(*wide)
    with cudnnfuse.record() as plans:
        output = ours(*inputs)
        grad = maps(expected.shape, output.dtype, target.device, gap=8)
        grad = grad if is_gradient_channels_last else grad.contiguous()
        actual = torch.autograd.grad(output, inputs, grad)
    target.assert_ran(plans)
    assert {plan.pattern for plan in plans} == set(pattern.split())
    assert_channels_last(output)
    assert_rounded_once(output, expected)
    for own, other in zip(
        actual, torch.autograd.grad(expected, wide, grad.double().cpu()), strict=True
    ):
        assert_rounded_once(own, other)


def check_upsampling(target, shape, own, dtype=BF16, result=None, **options):
    pattern = "interpolate" if own.is_linear else "upsample"
    check(
        target,
        lambda x: streaming.upsample_and_add([x], (own,), IDENTITY, result or dtype),
        lambda x: stock(x, own),
        [maps(shape, dtype, target.device, gap=8)],
        "broadcast" if set(shape[2:]) == {1} else pattern,
        **options,
    )


VOLUME = (3, 16, 3, 2, 5), linear(scale=(2.0, 1.7, 2.5))
UPSAMPLINGS = [
    ((2, 8, 3, 5, 2), Upsampling((2, 4, 2))),
    ((2, 21, 4, 5), linear((31, 40)), BF16, FP32),
    pytest.param(VOLUME, marks=slow),
    pytest.param(((3, 16, 1, 1), linear((9, 7))), marks=slow),
    pytest.param(((3, 16, 7), Upsampling((4,))), marks=slow),
    pytest.param(((2, 6, 3, 2, 5), Upsampling((8, 1, 2)), FP32), marks=slow),
    pytest.param(((1, 8, 1), linear((9,), corners=True), FP16, FP32), marks=slow),
    pytest.param(((2, 288, 13), linear((50,), corners=True), FP16), marks=slow),
]


@pytest.mark.parametrize("case", UPSAMPLINGS, ids=str)
@pytest.mark.usefixtures("guards")
def test_upsampling_on_the_kernels(kernels, case):
    check_upsampling(kernels, *case)


@pytest.mark.parametrize("case", UPSAMPLINGS, ids=str)
def test_upsampling_on_each_backend(target, case):
    check_upsampling(target, *case)


@pytest.mark.parametrize("case", [UPSAMPLINGS[1], pytest.param(VOLUME, marks=slow)], ids=str)
def test_a_channels_first_gradient_is_read_in_place(kernels, case, monkeypatch):
    monkeypatch.setattr("cudnnfuse._kernels.stream.problem.empty_channels_last", None)
    shape, own, *dtypes = case
    input = maps(shape, BF16, kernels.device)
    check(
        kernels,
        lambda x: streaming.upsample_and_add([x], (own,), IDENTITY, dtypes[-1] if dtypes else BF16),
        lambda x: stock(x, own),
        [input],
        "interpolate",
        is_gradient_channels_last=False,
    )


@slow
def test_channels_first_images_are_interpolated_as_they_lie(kernels):
    input, own = maps((2, 3, 5, 7), BF16, kernels.device).contiguous(), linear((37, 20))
    wide, grad = widened(input.requires_grad_()), torch.randn(2, 3, 37, 20)
    with cudnnfuse.record() as plans:
        output = streaming.interpolate_channels_first(input, own, FP32)
        output.backward(grad.to(kernels.device))
    kernels.assert_ran(plans)
    (expected := stock(wide, own)).backward(grad.double())
    assert output.is_contiguous()
    assert_rounded_once(output, expected)
    assert_rounded_once(input.grad, wide.grad)


@pytest.mark.parametrize("corners", [False, pytest.param(True, marks=slow)])
def test_random_sizes_and_scales(kernels, corners):
    draw = random.Random(0)
    for _ in range(12):
        sides = draw.randint(1, 9), draw.randint(4, 9)
        scale = draw.choice([1.0, 2.0, 2.3, 5.5]), draw.choice([0.5, 0.7, 1.5, 3.0, 9.1])
        size = draw.randint(1, 30), draw.randint(2, 30)
        own = draw.choice([linear(size), linear(scale=scale), linear(scale=scale, recomputes=True)])
        check_upsampling(kernels, (2, 21, *sides), own._replace(align_corners=corners), BF16, FP32)


def test_an_infinite_gradient_reaches_only_the_pixels_that_were_read(kernels):
    input, own = maps((1, 3, 6, 6), BF16, kernels.device).requires_grad_(), linear((12, 12))
    grad = maps((1, 3, 12, 12), FP32, kernels.device)
    grad[0, 1, 5, 11] = torch.inf
    streaming.upsample_and_add([input], (own,), IDENTITY, FP32).backward(grad)
    wide = widened(input)
    stock(wide, own).backward(grad.double().cpu())
    assert_rounded_once(input.grad, wide.grad)


@slow
def test_a_sum_with_an_interpolated_term(kernels):
    terms = linear((8, 6), corners=True), UNCHANGED, Upsampling((2, 2))
    check(
        kernels,
        lambda *inputs: streaming.upsample_and_add(inputs, terms, IDENTITY, BF16),
        lambda a, b, c: stock(a, terms[0]) + b + stock(c, terms[2]),
        [maps((2, 8, *sides), BF16, kernels.device) for sides in ((3, 5), (8, 6), (4, 3))],
        "interpolate+upsample+add",
    )


@slow
def test_a_concatenation_of_sequences(kernels):
    terms = EXPANDED, linear(scale=(2.5,)), UNCHANGED, linear((17,))
    check(
        kernels,
        lambda *inputs: concat.concatenate(inputs, [None] * 4, terms, [False] * 4, None),
        lambda a, b, c, d: torch.cat(
            [a.expand(-1, -1, 17), stock(b, terms[1]), c, stock(d, terms[3])], 1
        ),
        [maps((3, 8, length), BF16, kernels.device) for length in (1, 7, 17, 1)],
        "broadcast+cat interpolate+cat cat",
    )


PADDINGS = [
    ((2, 8, 5, 7), (0, 1, -1, 2), "constant", -1.5),
    ((3, 16, 9), (4, 8), "reflect", 0.0),
    pytest.param(((2, 8, 3, 1, 4), (2, 0, 3, 2, 1, 1), "replicate", 0.0), marks=slow),
    pytest.param(((2, 5, 4, 3, 5), (1, 2, 2, 2, 3, 1), "reflect", 0.0), marks=slow),
    pytest.param(((2, 288, 3, 6), (5, 1, 1, 0), "reflect", 0.0), marks=slow),
    pytest.param(((2, 6, 4, 3, 5), (1, 2), "constant", 0.0), marks=slow),
]


def check_padding(target, shape, margins, mode, value):
    check(
        target,
        lambda x: streaming.pad(x, margins, mode, value),
        lambda x: F.pad(x, margins, mode, value),
        [maps(shape, BF16, target.device, gap=8)],
        "pad" if mode == "constant" else f"{mode}_pad",
    )


@pytest.mark.parametrize("case", PADDINGS, ids=str)
@pytest.mark.usefixtures("guards")
def test_padding_on_the_kernels(kernels, case):
    check_padding(kernels, *case)


@pytest.mark.parametrize("case", PADDINGS, ids=str)
def test_padding_on_each_backend(target, case):
    check_padding(target, *case)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: streaming.upsample_and_add([x], (linear((5, 7)),), IDENTITY, x.dtype),
        lambda x: streaming.pad(x, (1, 2, 1, 0), "reflect", 0.0),
        lambda x: streaming.pad(x, (1, -1), "constant", 2.0),
    ],
)
def test_second_derivatives(function):
    input = maps((1, 2, 2, 3), torch.float64, "cpu").requires_grad_()
    assert torch.autograd.gradgradcheck(function, [input], fast_mode=True)


def test_a_wrong_margin_gets_torchs_error():
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        streaming.pad(maps((2, 8, 3), FP32, "cpu"), (3, 0), "reflect", 0.0)
