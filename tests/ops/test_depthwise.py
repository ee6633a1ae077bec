"""The depthwise kernels against torch in fp64, element by element."""

import copy
import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api.depthwise import depthwise
from cudnnfuse._kernels.depthwise.launch import Depthwise
from cudnnfuse._ops import Norm, Window, parse_activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._runtime.cuda import compiler
from tests.support.backends import CUDA, TORCH
from tests.support.oracle import laid_out

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def has_kernels(monkeypatch):
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))


class Case(NamedTuple):
    shape: tuple
    size: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1)
    source: str | None = "batch"
    activation: str | None = "silu"
    dtype: torch.dtype = BF16

    @property
    def window(self):
        channels = self.shape[1]
        return Window(self.size, self.stride, self.padding, (1, 1), channels, channels)


def operands(case, device, offset=0.5):
    channels = case.shape[1]
    input = laid_out((torch.randn(case.shape) * 2 + offset).to(device, case.dtype), True)
    weight = (torch.randn(channels, 1, *case.size) / 3).to(device, case.dtype)
    norm = nn.BatchNorm2d(channels).train(case.source == "batch")
    for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        vector.data.uniform_(0.5, 1.5)
    return input, weight, norm.to(device) if case.source else nn.Identity()


def step(forward, input, weight, module):
    leaves = [each.detach().requires_grad_() for each in (input, weight)]
    output, *others = forward(*leaves, module)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    grads = torch.autograd.grad(output, [*leaves, *module.parameters()], grad.to(output))
    return [output.detach(), *grads, *module.buffers()], others


def fused(case):
    def forward(input, weight, module):
        vectors = *module.parameters(), *module.buffers()
        norm = case.source and Norm(case.source, *vectors, 0.1, 1e-5)
        return depthwise(input, norm, parse_activation(case.activation), weight, case.window, True)

    return forward


def stock(case):
    activate = parse_activation(case.activation).apply
    return lambda x, weight, module: [case.window.convolve(activate(module(x)), weight)]


def check(case, target, input, weight, module):
    exact, _ = step(stock(case), input.double(), weight.double(), copy.deepcopy(module).double())
    with cudnnfuse.record() as plans:
        actual, (moments,) = step(fused(case), input, weight, module)
    target.assert_ran(plans)
    assert [plan.direction for plan in plans if plan.op == "depthwise"] == ["forward", "backward"]
    # The gradient is rounded before the norm's backward, as stock's is, and once after it.
    rounding = max(torch.finfo(case.dtype).eps, 1e-5)
    for at, (own, other) in enumerate(zip(actual, exact, strict=True)):
        allowed = (rounding if at < 5 else 1e-5) * float(other.nan_to_num().abs().max())
        torch.testing.assert_close(
            own.double(), other.double(), rtol=0, atol=allowed, equal_nan=True
        )
    var, mean = torch.var_mean(actual[0].double(), (0, 2, 3), correction=0)
    count = torch.full_like(mean, actual[0][:, 0].numel())
    expected = torch.stack([count, mean, var])[None]
    torch.testing.assert_close(moments.double(), expected, rtol=2e-5, atol=1e-6, equal_nan=True)


# Cases that differ only in their sizes and padding share their kernels.
CASES = [
    Case((3, 16, 14, 14)),
    Case((2, 6, 5, 17), padding=(0, 2)),
    Case((1, 410, 2, 3)),
    Case((40, 2, 9, 2), padding=(2, 1)),
    Case((2, 8, 1, 300)),
    *(
        Case(shape, stride=(2, 2), padding=padding, source=None, activation="relu6", dtype=FP16)
        for shape, padding in [((2, 24, 14, 14), (1, 1)), ((3, 4, 10, 19), (0, 2))]
    ),
    Case((2, 7, 10, 11), (5, 5), (2, 2), (2, 2), "running", "hardswish"),
    Case((2, 7, 9, 8), (5, 5), (2, 2), (1, 3), "running", "hardswish"),
    Case((2, 5, 6, 9), (7, 7), padding=(3, 3), source=None, activation="sigmoid", dtype=FP32),
    Case((5, 6, 1, 33), (1, 5), (1, 2), (0, 2), dtype=FP16),
]
LARGE = [
    Case(
        (16, channels, side, side),
        (size,) * 2,
        (stride,) * 2,
        (size // 2,) * 2,
        source,
        "silu",
        dtype,
    )
    for channels, side, size, stride, source, dtype in [
        (96, 112, 3, 2, None, BF16),
        (144, 57, 3, 1, "batch", FP16),
        (58, 28, 3, 1, "running", BF16),
        (144, 56, 5, 2, "batch", BF16),
        (1152, 7, 5, 1, "batch", BF16),
        (97, 30, 7, 2, "batch", FP32),
        (240, 28, 3, 1, "batch", FP32),
        (64, 20, 2, 2, None, BF16),
    ]
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels(kernels, case):
    check(case, kernels, *operands(case, kernels.device))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_reference(case):
    check(case, TORCH, *operands(case, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large_feature_maps(case):
    check(case, CUDA, *operands(case, "cuda"))


def test_offset_data_keeps_its_variance_on_both_sides(kernels):
    case = Case((4, 5, 12, 9), padding=(0, 0), activation=None, dtype=FP32)
    input, weight, module = operands(case, kernels.device, offset=1e3)
    module.bias.data.fill_(1e4)
    with torch.no_grad():
        output, moments = fused(case)(input, weight, module)
        exact = stock(case)(input.double(), weight.double(), copy.deepcopy(module).double())[0]
    torch.testing.assert_close(output.double(), exact, rtol=0, atol=1e-2)
    var = output.double().var((0, 2, 3), correction=0)
    torch.testing.assert_close(moments[0, 2].double(), var, rtol=1e-3, atol=0)


@pytest.mark.parametrize("source", [None, "batch"])
def test_a_nan_reaches_what_it_reaches_in_stock(kernels, source):
    case = CASES[0]._replace(source=source)
    input, weight, module = operands(case, kernels.device)
    input[1, 3, 6, 7] = torch.nan
    check(case, kernels, input, weight, module)


def by_definition(input, weight, window):
    """The padding is multiplied like any other pixel, which not all of torch's kernels do."""
    columns = F.unfold(input, window.size, 1, window.padding, window.stride)
    products = columns.unflatten(1, (len(weight), -1)) * weight.flatten(1)[:, :, None]
    return products.sum(2).view(window.output_shape(input.shape))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", ["input", "weight", "grad"])
@pytest.mark.parametrize("case", [CASES[1], *CASES[5:9]], ids=str)
def test_a_border_value_reaches_only_the_products_that_hold_it(kernels, case, operand, value):
    if case.source == "batch":  # Its statistics would take the value everywhere.
        case = case._replace(source=None, activation=None)
    case = case._replace(shape=(2, 10, *case.shape[2:]) if case.shape[1] % 2 == 0 else case.shape)
    input, weight, module = operands(case, kernels.device)
    grad = torch.randn(case.window.output_shape(case.shape)).to(input)
    tensor = {"input": input, "weight": weight.transpose(0, 1), "grad": grad}[operand]
    places = [(0, 0), (0, -1), (-1, 0), (-1, -1), (1, -2), (-1, 2)]
    for channel, (row, column) in enumerate(places):
        tensor[-1, channel, row, column] = value

    def results(forward, *tensors):
        leaves = [each.detach().requires_grad_() for each in tensors]
        output = forward(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output))]

    exact_module, activate = copy.deepcopy(module).double(), parse_activation(case.activation).apply
    exact = results(
        lambda x, weight: by_definition(activate(exact_module(x)), weight, case.window),
        input.double(),
        weight.double(),
    )
    with cudnnfuse.record() as plans:
        actual = results(lambda x, weight: fused(case)(x, weight, module)[0], input, weight)
    kernels.assert_ran(plans)
    assert exact[2].isfinite().any()
    for own, other in zip(actual, exact, strict=True):
        allowed = torch.finfo(case.dtype).eps * float(other.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(own.double(), other, rtol=0, atol=allowed, equal_nan=True)


def test_two_runs_give_the_same_bits(kernels):
    input, weight, module = operands(CASES[0], kernels.device)
    first, second = (step(fused(CASES[0]), input, weight, copy.deepcopy(module)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)])
def test_it_compiles_and_spills_nothing(size, stride, direction, architecture):
    pytest.importorskip("cuda.bindings")
    window, silu = ((size, size), (stride, stride)), parse_activation("silu")
    kind = Depthwise(direction, BF16, *window, "batch", silu, direction == "forward", True)
    options = ["--ptxas-options=-v", *["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")]
    log = compiler.compile_variant(kind.variant(), architecture, *options).log
    assert "warning" not in log
    if architecture == "sm_90":
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
