"""The op on every backend, and who takes over."""

import copy

import pytest
import torch
from torch import nn

import cudnnfuse
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm import cudnn as on_cudnn
from cudnnfuse._runtime import Refusal
from tests.ops.conv_norm.cases import COMBINED, FROZEN, GRAM, Case, Setup, assert_near, check_case
from tests.ops.test_cudnn_graphs import validated
from tests.support.backends import CUDNN, TORCH
from tests.support.oracle import laid_out, random_norm


@pytest.mark.parametrize("case", GRAM + FROZEN + COMBINED, ids=str)
def test_the_reference(case):
    check_case(case, TORCH)


def backends(plans):
    return [plan.backend for plan in plans if plan.op == "conv_norm_act"]


ON_CUDNN = Case((4, 64, 14, 14), 256, residual=True, consumer=64)


@pytest.mark.gpu
@pytest.mark.parametrize("case", GRAM + FROZEN + COMBINED, ids=str)
def test_cudnn_or_its_successor(case):
    with cudnnfuse.use_backend("cudnn"):
        check_case(case, CUDNN)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [ON_CUDNN, Case((4, 64, 14, 14), 64, frozen=True, convolution=(3, 1, 1))], ids=str
)
def test_cudnn_runs_a_bottleneck_forward(case):
    with cudnnfuse.use_backend("cudnn"):
        assert backends(check_case(case, CUDNN)[0])[0] == "cudnn"


@pytest.mark.gpu
def test_the_kernel_takes_over_after_a_real_refusal():
    depthwise = Case((2, 24, 7, 7), 24, frozen=True, convolution=(3, 1, 1, 1, 24), residual=True)
    with cudnnfuse.use_backend("cudnn"):
        plans = check_case(depthwise, CUDNN)[0]
    refused = [plan for plan in plans if plan.backend == "cuda"]
    assert refused
    assert all(plan.reason.startswith("cuDNN refused: ") for plan in refused)


@pytest.mark.gpu
def test_the_kernel_takes_over_after_an_injected_refusal(monkeypatch, fresh_plans):
    def refuse(*_):
        raise Refusal("CUDNN_STATUS_NOT_SUPPORTED", about_machine=True)

    monkeypatch.setattr(on_cudnn, "Engine", refuse)
    with cudnnfuse.use_backend("cudnn"):
        assert backends(check_case(ON_CUDNN, CUDNN)[0]) == ["cuda", "cuda"]


@pytest.mark.gpu
def test_cudnn_is_left_alone_when_torch_has_it_off(fresh_plans):
    with cudnnfuse.use_backend("cudnn"), torch.backends.cudnn.flags(enabled=False):
        assert backends(check_case(ON_CUDNN, CUDNN)[0]) == ["cuda", "cuda"]


@pytest.mark.parametrize("case", GRAM + FROZEN + COMBINED, ids=str)
def test_cudnn_has_a_valid_graph_or_a_reason(case):
    setup = Setup(case)
    with cudnnfuse.record() as plans:
        setup.run(setup.fused, "cpu", case.dtype)
    is_beyond = (
        case.projection or case.sample_scale or case.second == "split" or case.concat or case.slopes
    )
    for problem in (plan._problem for plan in plans if plan.op == "conv_norm_act"):
        if problem.direction == "backward":
            is_beyond = (
                is_beyond or case.activation == "silu" or case.second_stride > 1 or case.is_float32
            )
        try:
            tensors = validated(problem).tensors.values()
        except Refusal as refusal:
            assert (is_beyond or case.upsample > 1) and "graph" in str(refusal), problem
        else:
            assert all(each.is_virtual or each.uid > 2**32 for each in tensors), problem


def test_cudnn_compiles_for_few_shapes_of_one_convolution(monkeypatch):
    monkeypatch.setattr(on_cudnn, "_shapes", type(on_cudnn._shapes)(set))
    monkeypatch.setattr(on_cudnn, "Engine", lambda *_: type("Built", (), {"from_disk": False}))
    problem = next(plan._problem for plan in check_case(FROZEN[1], TORCH)[0])
    for batch in (*range(1, on_cudnn.MAX_SHAPES + 1), 1):
        on_cudnn._engine(problem.replace(shape=(batch, *problem.shape[1:])), None)
    with pytest.raises(Refusal, match="keeps changing"):
        on_cudnn._engine(problem.replace(shape=(99, *problem.shape[1:])), None)


@pytest.mark.parametrize(
    "case",
    [
        GRAM[1],
        GRAM[3],
        GRAM[5],
        FROZEN[0],
        FROZEN[3],
        FROZEN[-1],
        COMBINED[5],
        *COMBINED[7:9],
        *COMBINED[-2:],
    ],
    ids=str,
)
def test_a_gradient_penalty(case, target):
    setup = Setup(case)

    def penalised(forward):
        def call(modules, input, **others):
            outputs = forward(modules, input, **others)
            total = sum(output.float().square().sum() for output in outputs)
            return torch.autograd.grad(total / 64, input, create_graph=True)

        return call

    actual = setup.run(penalised(setup.fused), target.device, case.dtype)
    exact = setup.run(penalised(setup.stock), target.device, torch.float64)
    stock = setup.run(penalised(setup.stock), target.device, case.dtype)
    for name, value in actual.items():
        assert_near(value, stock[name], exact[name], name)


@pytest.fixture
def pays_at_any_size(monkeypatch):
    monkeypatch.setattr(rules, "MIN_OUTPUT_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_BYTES_PER_CHANNEL", 0)


@pytest.mark.parametrize("stride", [1, 2])
def test_only_a_shortcut_takes_the_gram_route_with_a_stride(stride, pays_at_any_size):
    conv, input = nn.Conv2d(8, 32, 1, stride, bias=False).bfloat16(), torch.randn(4, 8, 6, 6)
    with cudnnfuse.record() as plans:
        cudnnfuse.resnet_unit(conv, nn.BatchNorm2d(32), laid_out(input.bfloat16(), True))
    assert ("gram" in {plan.op for plan in plans}) == (stride == 1)


@pytest.mark.parametrize("stride", [1, 2])
def test_resnet_unit_takes_the_gram_route_where_it_pays(target, stride, pays_at_any_size):
    convs = [nn.Conv2d(8, 32, 1, bias=False), nn.Conv2d(16, 32, 1, stride, bias=False)]
    modules = nn.ModuleList(
        [*(c.bfloat16() for c in convs), *(random_norm(4, 32, "cpu") for _ in convs)]
    )
    tensors = (
        torch.randn(4, 8, 5, 5).bfloat16(),
        torch.randn(4, 16, 5 * stride, 5 * stride).bfloat16(),
    )

    def run(forward, in_fp64=False):
        own = copy.deepcopy(modules).to(target.device, *[torch.float64] * in_fp64)
        inputs = [laid_out(x.to(own[0].weight), True).requires_grad_() for x in tensors]
        output = forward(*own, *inputs)
        output.backward(
            torch.linspace(-1, 2, output.numel()).bfloat16().view(output.shape).to(output)
        )
        return output, *(x.grad for x in (*inputs, *own.parameters())), *own.buffers()

    def fused(conv, projection, bn, second_bn, x, y):
        shortcut = {"residual": y, "residual_conv": projection, "residual_bn": second_bn}
        return cudnnfuse.resnet_unit(conv, bn, x, **shortcut, activation=None)

    def stock(conv, projection, bn, second_bn, x, y):
        return bn(conv(x)) + second_bn(projection(y))

    with cudnnfuse.record() as plans:
        actual = run(fused)
    target.assert_ran(plans)
    assert [p.pattern for p in plans if p.direction == "forward"] == [
        "gram",
        "gram",
        "conv+bn+conv+bn+add",
    ]
    for at, values in enumerate(zip(actual, run(stock), run(stock, in_fp64=True), strict=True)):
        assert_near(*values, str(at))
