"""A dilated convolution as GEMMs, against fp64."""

from functools import partial
from itertools import product

import pytest
import torch

import cudnnfuse
from cudnnfuse._api.conv_norm import NO_SOURCE, Source, convolve
from cudnnfuse._ops import Window
from cudnnfuse._ops.conv import dilated, matmul, rules
from cudnnfuse._runtime.cuda import driver
from tests.ops.norm.test_joins import on_the_kernels
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.support.oracle import assert_rounded_once, laid_out

# The input's shape, the filters and the dilation.
CASES = [
    ((5, 16, 15, 17), 8, (12, 13)),
    ((1, 48, 5, 14), 24, (36, 12)),
    ((3, 16, 13, 1), 8, (12, 2**20)),
    ((2, 528, 2, 13), 264, (12, 12)),
]
NAMES = "output", "input's gradient", "weight's gradient", "bias's gradient"


@pytest.fixture
def any_size(monkeypatch):
    """The first case then has two chunks of two samples, and one of one."""
    monkeypatch.setattr(rules, "capability", lambda device: rules.HOPPER)
    monkeypatch.setattr(rules, "MAX_CHUNK_BYTES", 2 * 36 * 8 * 15 * 17)
    for name in ("MIN_DILATED_PIXELS", "MIN_IM2COL_CHANNELS", "MIN_COL2IM_CHANNELS"):
        monkeypatch.setattr(rules, name, 1)
    # On fewer pixels than the rule asks for, cuBLAS may split a sum and round its parts.
    cublas = torch.backends.cuda.matmul
    flags = [f"allow_{name}_reduced_precision_reduction" for name in ("bf16", "fp16")]
    before = {flag: getattr(cublas, flag) for flag in flags}
    for flag in flags:
        setattr(cublas, flag, False)
    yield
    for flag, value in before.items():
        setattr(cublas, flag, value)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, any_size):
    return request.param


def window_of(filters, dilation):
    return Window((3, 3), (1, 1), dilation, dilation, filters)


def operands(device, shape, filters, dilation, dtype=torch.bfloat16):
    """The window, the input, the weight and the output's gradient."""
    shapes = shape, (filters, shape[1], 3, 3), (shape[0], filters, *shape[2:])
    tensors = (laid_out(torch.randn(each).to(device, dtype), True) for each in shapes)
    return window_of(filters, dilation), *tensors


def results(function, grad, *tensors, needs=(True, True, True)):
    leaves = [x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=False)]
    output = function(*leaves)
    found = iter(torch.autograd.grad(output, [x for x in leaves if x.requires_grad], grad))
    return output, *(next(found) if x.requires_grad else None for x in leaves)


def ours(window, plans_bias=False, source=NO_SOURCE):
    return lambda input, weight, bias=None: convolve(
        input, weight, bias, window, plans_bias, source
    )


def in_fp64(window, grad, *tensors):
    """Any dilation beyond the image's side gives the same result."""
    reach = tuple(map(min, window.dilation, grad.shape[2:]))
    wide = (each.double().contiguous() for each in (grad, *tensors))
    return results(window_of(window.filters, reach).convolve, *wide)


def ran(plans):
    return [(plan.direction, plan.backend) for plan in plans if plan.pattern == "dilated_conv"]


def both_passes(device):
    return [(each, "torch" if device == "cpu" else "cuda") for each in ("forward", "backward")]


def check(window, input, weight, grad, source=NO_SOURCE):
    with cudnnfuse.use_backend("auto"), cudnnfuse.record() as plans:
        actual = results(ours(window, source=source), grad, input, weight)
    for own, exact, name in zip(actual, in_fp64(window, grad, input, weight), NAMES, strict=False):
        assert_rounded_once(own, exact, name)
        assert own.dtype == input.dtype and own.is_contiguous(memory_format=torch.channels_last)
    return ran(plans)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_result_is_rounded_once(device, case):
    assert check(*operands(device, *case)) == both_passes(device)


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    on_the_kernels([torch.bfloat16], [torch.float16]),
    ids=str,
    indirect=["kernels"],
)
@pytest.mark.usefixtures("guards", "any_size")
def test_the_kernels_stay_in_bounds(kernels, dtype, monkeypatch):
    def guarded(shape, dtype, device):
        _, channels, height, width = shape
        strides = height * width * channels, 1, width * channels, channels
        return driver.gpu(device).empty(shape, strides, dtype)

    monkeypatch.setattr(dilated, "empty_channels_last", guarded)
    for case in CASES:
        assert check(*operands(kernels.device, *case, dtype)) == both_passes("cuda")


def test_slices_and_channels_first_operands(device):
    window, input, weight, grad = operands(device, *CASES[0])
    sliced, source = laid_out(grad, True, gap=8), Source(torch.cat([input * 2, input], 1), 16)
    assert check(window, laid_out(input, True, gap=8), weight, sliced) == both_passes(device)
    assert check(window, input, weight.contiguous(), grad.contiguous()) == both_passes(device)
    assert check(window, input, weight, grad, source) == both_passes(device)


@pytest.mark.parametrize("plans_bias", [False, True])
def test_a_bias_and_each_set_of_gradients(device, plans_bias):
    window, input, weight, grad = operands(device, *CASES[0])
    tensors = input, weight, torch.randn(window.filters).to(input)
    exact = in_fp64(window, grad, *tensors)
    with torch.no_grad(), cudnnfuse.record() as plans:
        output = ours(window)(input, weight) + tensors[2][:, None, None]
    assert ran(plans) == both_passes(device)[:1]
    for needs in filter(any, product((False, True), repeat=3)):
        with cudnnfuse.record() as plans:
            actual = results(ours(window, plans_bias), grad, *tensors, needs=needs)
        assert ran(plans) == both_passes(device)[: 1 + any(needs[:2])]
        assert torch.equal(actual[0], output)
        for at in (1, 2, 3):
            if needs[at - 1]:
                assert_rounded_once(actual[at], exact[at], NAMES[at])


def test_what_a_nan_in_the_input_reaches(device):
    window, input, weight, grad = operands(device, *CASES[0])
    input[1, 3, 0, 0] = torch.nan
    output, input_grad, weight_grad = results(ours(window), grad, input, weight)
    expected = torch.zeros_like(output, dtype=torch.bool)
    expected[1, :, ::12, ::13] = True
    assert torch.equal(output.isnan(), expected) and input_grad.isfinite().all()
    assert weight_grad[:, 3].isnan().all() and weight_grad.isnan().sum() == 9 * window.filters


def test_with_few_channels_only_backward_runs_as_gemms(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_COL2IM_CHANNELS", 24)
    window, input, weight, grad = operands(device, *CASES[0])
    with cudnnfuse.record() as plans:
        output, *_ = results(ours(window), grad, input, weight)
    assert ran(plans) == both_passes(device)[1:]
    assert torch.equal(output, window.convolve(input, weight))


@pytest.mark.parametrize("cause", ["backend", "format", "dtype", "cache", "fp16 sums"])
def test_what_is_left_to_cudnn(device, cause, monkeypatch, request):
    dtype = {"dtype": torch.float32, "fp16 sums": torch.float16}.get(cause, torch.bfloat16)
    if cause == "fp16 sums":
        allow = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation")
        request.addfinalizer(partial(allow, False))
        allow(True)
    window, input, weight, grad = operands(device, *CASES[0], dtype)
    if cause == "cache":
        monkeypatch.setattr(dilated, "prepare_if_allowed", lambda *_: None)
    backend = "cuda" if cause == "backend" else "auto"
    with cudnnfuse.use_backend(backend), cudnnfuse.record() as plans:
        results(ours(window), grad, input.contiguous() if cause == "format" else input, weight)
    assert not ran(plans)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_long_sum_is_rounded_once(dtype):
    grad, input = (laid_out(torch.randn(32, 64, 56, 57).to("cuda", dtype), True) for _ in range(2))
    exact = torch.einsum("nkhw,nchw->kc", grad.double(), input.double())
    actual = matmul.sum_over_pixels(grad, input).to(dtype).double()
    torch.testing.assert_close(actual, exact, rtol=torch.finfo(dtype).eps / 2, atol=0.02)


def test_where_it_pays(monkeypatch):
    def pays(shape=(8, 2048, 60, 60), dilation=(12, 12), **changes):
        window = window_of(256, dilation)._replace(**changes)
        return rules.dilated_pays(torch.empty(shape, device="meta"), window)

    monkeypatch.setattr(rules, "capability", lambda device: rules.HOPPER)
    assert pays() and pays((16, 512, 32, 32)) and pays(dilation=(36, 24))
    assert rules.samples_in_chunk((8, 256, 60, 60)) == 2
    shapes = (2, 2048, 60, 60), (8, 256, 60, 60), (8, 2044, 60, 60), (2, 2048, 128, 128)
    assert not any(map(pays, shapes))
    others = {"dilation": (12, 8), "padding": (0, 0), "stride": (2, 2), "size": (5, 5), "groups": 2}
    assert not any(pays(**{key: value}) for key, value in others.items())
    assert not (pays(filters=21) or pays(filters=2048))
    monkeypatch.setattr(rules, "capability", lambda device: rules.AMPERE)
    assert not pays()


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 2048, 60, 60), (8, 960, 33, 33)], ids=str)
def test_a_layer_of_deeplab_is_within_twice_stock_s_error(shape):
    if rules.capability(torch.device("cuda", 0)) != rules.HOPPER:
        pytest.skip("needs Hopper")
    window, input, weight, grad = operands("cuda", shape, 256, (24, 24))
    with cudnnfuse.record() as plans:
        actual = results(ours(window), grad, input, weight)
    assert ran(plans) == both_passes("cuda")
    stock = results(window.convolve, grad, input, weight)
    for own, other, exact in zip(actual, stock, in_fp64(window, grad, input, weight), strict=True):
        assert own.stride() == other.stride()
        assert (own - exact).abs().max() <= 2 * (other - exact).abs().max()
