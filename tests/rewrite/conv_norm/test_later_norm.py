"""A depthwise convolution's backward computes the gradient of the norm after it, as it loads."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.mobilenetv2 import InvertedResidual

import cudnnfuse
from cudnnfuse._api.depthwise import depthwise, normalize_output
from cudnnfuse._kernels.depthwise.launch import Depthwise
from cudnnfuse._ops import Norm, parse_activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._runtime.cuda import compiler
from tests.ops.norm.test_kernels import guards  # noqa: F401
from tests.ops.test_depthwise import BF16, FP16, FP32, Case, by_definition, operands
from tests.rewrite.replay import emulator, loops
from tests.rewrite.replay.conftest import launches  # noqa: F401
from tests.rewrite.twins import CHANNELS, Net, Twins, assert_close, assert_ran_on, patterns, sample
from tests.support.backends import CUDA, TORCH
from tests.support.oracle import laid_out

from . import mixed
from .test_depthwise import filters


def as_norm(module, **fields):
    if isinstance(module, nn.Identity):
        return None
    source = "batch" if module.training else "running"
    return Norm(source, module.weight, module.bias, *module.buffers(), 0.1, 1e-5, **fields)


def gradients(case, later, target, offset=0.0, spoil=lambda *tensors: None, is_fused=True):
    """Each beside its value in fp64. `offset` is added to the earlier norm's bias."""
    torch.manual_seed(0)
    input, weight, first = operands(case, target.device)
    second = operands(case._replace(source="batch"), target.device)[2]
    second.weight.data.mul_(3)  # Some values then pass each of a ReLU6's kinks.
    if offset:
        first.bias.data.add_(offset)
    grad = laid_out(torch.randn(case.window.output_shape(case.shape)).add(0.5).to(input), True)
    spoil(input, weight, grad)
    before, after = parse_activation(case.activation), parse_activation(later)
    exact_first, exact_second = (copy.deepcopy(each).double() for each in (first, second))
    leaves = [each.detach().requires_grad_() for each in (input, weight)]
    exact_leaves = [each.double().requires_grad_() for each in (input, weight)]

    with cudnnfuse.record() as plans:
        stored, moments, proxies = depthwise(
            leaves[0], as_norm(first), before, leaves[1], case.window, True, after
        )
        proxies = proxies if is_fused else ()
        output = normalize_output(stored, as_norm(second, moments=moments), after, proxies)
        # As in stock, the convolution's output and the gradients between the layers are rounded.
        loaded = exact_first(exact_leaves[0])
        if case.source == "batch" and target is not TORCH:  # The reference does not round there.
            loaded.register_hook(lambda grad: grad.to(case.dtype).double())
        middle = by_definition(before.apply(loaded), exact_leaves[1], case.window).contiguous()
        rounded = stored.detach().double().contiguous().requires_grad_()
        normalized = exact_second(rounded)
        grad[(normalized.abs() < 1e-3) | ((normalized - 6).abs() < 1e-3)] = 0  # fp32 may differ
        wanted = [*leaves, *first.parameters(), *second.parameters()]
        actual = torch.autograd.grad(output, wanted, grad)
    wanted = [rounded, *exact_second.parameters()]
    of_middle, *of_second = torch.autograd.grad(after.apply(normalized), wanted, grad.double())
    wanted = [*exact_leaves, *exact_first.parameters()]
    exact = *torch.autograd.grad(middle, wanted, of_middle.to(case.dtype).double()), *of_second

    target.assert_ran(plans)
    sums, convolution = (plan for plan in plans if plan.direction == "backward")
    assert convolution.pattern.endswith(f"depthwise+{sums.pattern}") == is_fused
    return list(zip(actual, exact, strict=True))


def check(case, later, target, **options):
    for own, other in gradients(case, later, target, **options):
        assert other.isfinite().any()
        largest = float(other.nan_to_num(0, 0, 0).abs().max())
        allowed = torch.finfo(case.dtype).eps * largest
        # The order of the terms decides whether an infinite sum gives an infinity or a NaN.
        own, other = (x.double().nan_to_num(torch.nan, torch.nan, torch.nan) for x in (own, other))
        torch.testing.assert_close(own, other, rtol=0, atol=allowed, equal_nan=True)


STRIDED = Case((2, 24, 14, 14), stride=(2, 2), source=None, activation="relu6", dtype=FP16)
# Cases that differ only in their sizes and padding share their kernels.
CASES = [
    (Case((3, 16, 14, 14)), "relu6"),
    (Case((2, 6, 5, 17), padding=(0, 2)), "relu6"),
    (Case((40, 2, 9, 2), padding=(2, 1)), "relu6"),
    (STRIDED, None),
    (STRIDED._replace(shape=(3, 4, 10, 19), padding=(0, 2)), None),
]
LARGE = [
    (Case((8, 32, 112, 112)), "relu6"),
    (Case((8, 144, 57, 55), source="running", dtype=FP16), "relu"),
    (STRIDED._replace(shape=(8, 96, 112, 112), dtype=BF16), "relu6"),
]


@pytest.mark.usefixtures("guards")
@pytest.mark.parametrize(("case", "later"), CASES, ids=str)
def test_the_kernels(kernels, case, later):
    check(case, later, kernels)


@pytest.mark.parametrize(("case", "later"), CASES, ids=str)
def test_the_reference(case, later):
    check(case, later, TORCH)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "later"), LARGE, ids=str)
def test_large_feature_maps(case, later):
    check(case, later, CUDA)


def test_offset_data_loses_no_more_than_with_a_stored_gradient(kernels):
    case = Case((4, 5, 12, 9), padding=(0, 0), activation=None, dtype=FP32)
    fused, stored = (gradients(case, "relu", kernels, 100, is_fused=x) for x in (True, False))
    for (own, exact), (other, _) in zip(fused, stored, strict=True):
        allowed = 2 * (other - exact).abs().max() + 1e-5 * exact.abs().max()
        torch.testing.assert_close(own.double(), exact, rtol=0, atol=float(allowed))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", ["input", "weight", "grad"])
def test_a_nan_stays_in_its_channel(kernels, operand, value):
    def spoil(input, weight, grad):
        {"input": input, "weight": weight.transpose(0, 1), "grad": grad}[operand][0, 3, -1, 0] = (
            value
        )

    # The thread's other channel is then computed by the slow path, and must still be right.
    check(*CASES[0], kernels, spoil=spoil)


@pytest.mark.parametrize(
    ("stride", "dtype", "source", "activation"),
    [(1, BF16, "batch", "relu6"), (1, FP16, "batch", "silu"), (2, BF16, None, "relu6")],
)
def test_it_compiles_and_spills_nothing(stride, dtype, source, activation):
    pytest.importorskip("cuda.bindings")
    load, relu6 = (source, parse_activation(activation)), parse_activation("relu6")
    kind = Depthwise("backward", dtype, (3, 3), (stride, stride), *load, False, True, relu6)
    options = ["--ptxas-options=-v", *["--no-cache"] * (compiler.fingerprint()["nvrtc"] != "12.8")]
    log = compiler.compile_variant(kind.variant(), "sm_90", *options).log
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


def test_only_large_outputs_and_cheap_gradients_pay(monkeypatch):
    def pays(shape=(128, 96, 56, 56), activation="relu6", dtype=BF16, has_load=True, **window):
        like, window = torch.empty(0, dtype=dtype), Case(shape, **window).window
        return rules.later_norm_pays(like, shape, window, parse_activation(activation), has_load)

    monkeypatch.setattr(rules, "MIN_LATER_NORM_BYTES", 64 << 20)
    monkeypatch.setattr(rules, "capability", lambda device: (9, 0))
    assert pays() and pays(activation=None) and pays(stride=(2, 2), has_load=False)
    assert not (pays((128, 192, 28, 28)) or pays((128, 97, 56, 56)) or pays(dtype=FP32))
    assert not (pays(size=(5, 5)) or pays(activation="silu") or pays(stride=(2, 2)))
    monkeypatch.setattr(rules, "capability", lambda device: (8, 0))
    assert not pays()


@pytest.fixture
def anywhere(device, monkeypatch):
    """The device. The fusion also takes fp32 and smooth activations, which compare closely."""
    monkeypatch.setattr(rules, "later_norm_pays", lambda *_: True)
    return device


def block(n, x):
    return F.silu(n.b(n.dw(F.silu(n.a(x)))))


FUSED = {"bn+silu": 1, "bn+silu+depthwise+bn+silu": 1}


@pytest.mark.parametrize(("settings", "bias"), [({}, True), ({"affine": False}, False)], ids=str)
def test_a_plain_norm(anywhere, settings, bias):
    twins = Twins(Net(block, settings=settings, dw=filters(bias=bias)).to(anywhere))
    for shape in (4, CHANNELS, 6, 5), (3, CHANNELS, 9, 16):
        plans = twins.check(sample(shape, anywhere))
        assert_ran_on(anywhere, plans)
        assert patterns(plans, "backward") == FUSED


def test_a_convolution_that_runs_unfused_leaves_the_norm_whole(anywhere):
    twins = Twins(Net(block, dw=filters(3, 2)).to(anywhere))
    for shape in (4, CHANNELS, 6, 5), (3, CHANNELS, 9, 16):
        assert patterns(twins.check(sample(shape, anywhere)), "backward") == FUSED
    plans = twins.check(sample((5, CHANNELS, 2, 2), anywhere))
    assert patterns(plans, "backward") == {"bn+silu": 2}


def test_a_norm_in_a_1x1_convolutions_load(device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_LOAD_BYTES", 0)
    monkeypatch.setattr(rules, "MIN_LATER_NORM_BYTES", 0)
    plans = mixed.check(mixed.randomised(InvertedResidual(8, 8, 1, 4)), mixed.images(device))
    found = patterns(plans, "backward")
    assert found["bn+relu6+conv"] == found["relu6+depthwise+bn+relu6"] == 1


def read_twice(n, x):
    y = n.dw(x)
    return F.silu(n.b(y)) * y


def viewed(n, x):
    y = n.dw(x)
    return F.silu(n.b(y)), y[:, 1:]


def hooked(n, x):
    y = n.dw(x)
    y.register_hook(lambda grad: grad * 2)
    return F.silu(n.b(y))


def added(n, x):
    return F.silu(n.b(n.dw(x)) + x)


@pytest.mark.parametrize("body", [read_twice, viewed, hooked, added])
def test_any_other_gradient_is_stored(anywhere, body):
    plans = Twins(Net(body, dw=filters()).to(anywhere)).check(sample(device=anywhere))
    assert not any("depthwise+bn" in plan.pattern for plan in plans)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint(anywhere, use_reentrant):
    def body(n, x):
        return checkpoint(block, n, x, use_reentrant=use_reentrant)

    net = Net(body, dw=filters()).to(anywhere)
    plain = copy.deepcopy(net)
    plain.body = block
    plans = Twins(net, reference=plain).check(sample(device=anywhere))
    assert patterns(plans, "backward") == FUSED


def test_a_replayed_loop(anywhere, launches, monkeypatch):  # noqa: F811
    def body(n, x):
        return n.head(block(n, x).mean(2))

    if anywhere == "cpu":
        emulator.install(monkeypatch)
    net = Net(body, dw=filters(), head=nn.Linear(5, 3)).to(anywhere)
    with cudnnfuse.record() as plans:
        counts = loops.compare_loop(net, loops.plain_step, launches)
    assert counts[-1] and FUSED.keys() <= patterns(plans, "backward").keys()


def test_explain_names_the_patterns_of_forward(anywhere):
    report = cudnnfuse.explain(Net(block, dw=filters()).to(anywhere), sample(device=anywhere))
    assert [row.pattern for row in report.rows[:2]] == ["bn+silu+depthwise+stats", "bn+silu"]


def second_derivative(net, x):
    (grad,) = torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, net.dw.weight, net.a.bias, net.b.weight])


def batch_of_gradients(net, x):
    seeds = torch.randn(3, *x.shape, generator=torch.Generator().manual_seed(1)).to(x)
    wanted = x.requires_grad_(), net.dw.weight, net.a.weight, net.b.bias
    return torch.autograd.grad(net(x), wanted, seeds, is_grads_batched=True)


def partial_backwards(net, x):
    loss = net(x.requires_grad_()).sin().sum()
    wanted = net.b.weight, x, net.dw.weight, net.b.bias
    found = [torch.autograd.grad(loss, each, retain_graph=True)[0] for each in wanted]
    net.dw.weight.detach().mul_(2)  # The later norm's gradients do not need the filters.
    return *found, *torch.autograd.grad(loss, net.b.weight)


@pytest.mark.parametrize("find", [second_derivative, batch_of_gradients, partial_backwards])
def test_other_kinds_of_backward(anywhere, find):
    twins, x = Twins(Net(block, dw=filters()).to(anywhere)), sample(device=anywhere)
    actual = find(twins.model, x.clone())
    # On a GPU, torch's own fp64 depthwise convolution takes no batch of gradients.
    for own, other in zip(actual, find(twins.stock.cpu(), x.double().cpu()), strict=True):
        assert_close(own, other)
    twins.stock.to(anywhere).load_state_dict(twins.model.state_dict())
    assert patterns(twins.check(x), "backward") == FUSED
