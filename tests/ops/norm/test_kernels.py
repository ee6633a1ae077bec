"""The kernels under every kind of schedule, between guard bytes."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._api.modules import read_norm
from cudnnfuse._autograd import op_of
from cudnnfuse._ir.activations import BY_NAME
from cudnnfuse._kernels.norm.geometry import Geometry, Schedule
from cudnnfuse._ops import RELU, Norm, Window, parse_activation
from cudnnfuse._ops.norm import cuda as plans
from cudnnfuse._ops.norm import variant
from cudnnfuse._planning import backends, clear_plans, planner, tuning
from cudnnfuse._runtime import BuildOptions, Refusal
from cudnnfuse._runtime.cuda import driver
from tests.support.backends import CUDA
from tests.support.oracle import (
    Case,
    assert_rounded_once,
    check_case,
    random_norm,
    stock_activation,
)
from tests.support.problems import TUNABLE

GUARD_BYTES = 512

LAST = Case((6, 40, 9, 8))
FIRST = Case((5, 6, 20, 16), channels_last=False)
POOLED = Case((3, 24, 13, 12), pool=Window((3, 3), (2, 2), (1, 1)), twin=True)
CASES = [
    LAST,
    replace(LAST, shape=(8, 35, 5, 7)),  # folded rows
    replace(LAST, shape=(21, 24, 7, 7), channels_last=False),  # small planes
    replace(LAST, residual="plain"),
    replace(LAST, residual="plain", twin=True),
    replace(LAST, residual="plain", training=False),
    replace(LAST, residual="plain", dtype=torch.float32, activation="leaky_relu"),
    replace(LAST, residual="plain", dtype=torch.float16, activation="relu6", offset=1),
    replace(LAST, residual="training", twin=True),
    replace(LAST, residual="training", training=False, activation="hardswish"),
    POOLED,
    replace(POOLED, gap=8),
    replace(LAST, residual="plain", twin=True, gap=24),
    replace(LAST, residual="training", shape=(8, 35, 5, 7), gap=2),
    replace(FIRST, residual="plain"),
    replace(FIRST, shape=(3, 3, 23, 25), residual="plain", activation="silu"),  # scalar accesses
    replace(FIRST, shape=(12, 3, 23, 25), residual="plain"),  # lanes gathered from four images
]


@pytest.fixture
def guards(kernels, monkeypatch):
    """Puts everything that a plan allocates between guard bytes, and fills it with NaN."""
    buffers = []

    def guarded_bytes(count):
        size = (count + 2 * GUARD_BYTES,)
        buffers.append(torch.full(size, 0xFF, dtype=torch.uint8, device=kernels.device))
        return buffers[-1][GUARD_BYTES:-GUARD_BYTES]

    def empty(sizes, strides, dtype):
        inner = guarded_bytes(torch.Size(sizes).numel() * dtype.itemsize)
        return inner.view(dtype).as_strided(sizes, strides).data

    gpu_class = type(driver.gpu(torch.device(kernels.device)))
    monkeypatch.setattr(gpu_class, "empty", staticmethod(empty))
    monkeypatch.setattr(driver, "allocate_bytes", lambda size, _: guarded_bytes(size).data_ptr())
    monkeypatch.setattr(driver, "free_bytes", lambda address: None)
    yield
    assert buffers
    for buffer in buffers:
        assert (buffer[:GUARD_BYTES] == 0xFF).all() and (buffer[-GUARD_BYTES:] == 0xFF).all()


def random_schedules(barrier, rng):
    """Stands in for the heuristics: any valid schedule with that barrier."""

    def choose(work, limits):
        unit, channels = work.tiling.slice_unit, work.channels
        group_size = 1 if barrier == "none" else rng.randint(2, 4)
        while True:
            schedule = Schedule(
                unit * rng.randint(1, channels // unit),
                group_size,
                barrier if work.sums else "none",
                threads=rng.choice([32, 64, 128, 512]),
                shared_kb=rng.choice([0, 8, 16, 48]),
                prefetch_steps=rng.randint(0, 2),
                evict_first=rng.random() < 0.5,
            )
            try:
                Geometry(work, schedule, limits)
            except Refusal:
                continue
            return schedule

    return choose


def barriers_of(device):
    limits = driver.gpu(torch.device(device)).limits
    return ["none", "launch", *["grid"] * limits.cooperative, *["cluster"] * limits.clusters]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_schedule_is_right_and_stays_in_bounds(kernels, case, guards, monkeypatch):
    check_case(case, kernels)
    rng = random.Random(str(case))
    for barrier in barriers_of(kernels.device) * 2:
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        check_case(case, kernels)


@pytest.mark.parametrize("kind", ["batch", "group", "two norms"])
@pytest.mark.parametrize("case", [LAST, FIRST], ids=str)
def test_a_recomputation_gives_forwards_bits(kernels, case, kind, guards, monkeypatch):
    rng, input = random.Random(kind), case.sample(kernels.device).requires_grad_()
    weight, bias = torch.randn(2, case.shape[1], device=kernels.device)
    for barrier in barriers_of(kernels.device):
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        if kind == "group":
            output = cudnnfuse.group_norm_act(input, 2, weight, bias, activation="relu")
        elif kind == "two norms":
            norms = Norm("batch", weight, bias), Norm("batch", bias, weight)
            output = routing.normalize(input, input.sin(), norms, RELU)
        else:
            output = cudnnfuse.batch_norm_act(input, None, None, weight, bias, training=True)
        node = output.grad_fn
        compute, operands = op_of(node).recomputation(partial(getattr, node, "saved_tensors"))
        weight.neg_()
        with cudnnfuse.record() as ran:
            assert torch.equal(compute(*operands), output)
        kernels.assert_ran(ran)


@pytest.mark.parametrize("case", [LAST, FIRST], ids=str)
def test_64_bit_offsets(kernels, case, monkeypatch):
    def wide(work):
        narrow = variant.variant_for(work)
        return narrow._replace(kernel=narrow.kernel.replace("u32", "u64"))

    monkeypatch.setattr(plans, "variant_for", wide)
    check_case(case, kernels)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("data", ["offset", "outlier", "constant"])
def test_variance_comes_from_centred_sums(kernels, data, channels_last):
    input = Case((8, 8, 32, 32), torch.float32, channels_last, deviation=1).sample(kernels.device)
    if data == "offset":
        input += 1e4
    elif data == "outlier":
        input[0, :, 0, 0] = 1e4
    else:
        input.fill_(3e37)
    with cudnnfuse.record() as ran:
        stats = cudnnfuse.bn_stats(input)
    kernels.assert_ran(ran)
    var, mean = torch.var_mean(input.double(), (0, 2, 3), correction=0)
    assert_rounded_once(stats.mean, mean, "mean", scale=var.sqrt() * 100)
    # Each thread's mean is rounded to fp32, which at 1e4 is a thousandth of the deviation.
    assert_rounded_once(stats.var, var, "var", scale=var * (10 if data == "offset" else 1))


def test_the_three_stages_make_a_batch_norm(kernels, guards):
    bn = random_norm(4, 40, kernels.device)
    input = replace(LAST, dtype=torch.float32).sample(kernels.device).requires_grad_()
    grad = torch.randn_like(input)

    def outcome(function, input):
        leaves = [input, *(p.detach().to(input.dtype).requires_grad_() for p in bn.parameters())]
        buffers = [b.to(input.dtype, copy=True) for b in (bn.running_mean, bn.running_var)]
        output = function(input, *buffers, *leaves[1:])
        return output, *torch.autograd.grad(output, leaves, grad.to(input.dtype)), *buffers

    def staged(input, *operands):
        folded = cudnnfuse.bn_finalize(cudnnfuse.bn_stats(input), *operands)
        return cudnnfuse.scale_bias_add_relu(input, folded.scale, folded.bias, activation=None)

    with cudnnfuse.record() as ran:
        results = outcome(staged, input)
    kernels.assert_ran(ran)
    assert len(ran) == 6
    expected = outcome(lambda *a: torch.nn.functional.batch_norm(*a, True), input.double())
    for actual, wanted in zip(results, expected, strict=True):
        assert_rounded_once(actual, wanted)


@pytest.mark.gpu
def test_a_grid_that_does_not_fit_is_launched_in_two_phases(monkeypatch, fresh_plans):
    """Under MPS a process gets fewer multiprocessors than the device reports."""
    gpu = driver.gpu(torch.device("cuda", torch.cuda.current_device()))
    monkeypatch.setattr(gpu, "limits", gpu.limits._replace(sms=4000))
    monkeypatch.setattr(plans, "default_schedule", lambda *_: Schedule(64, 4000, "grid"))
    cooperative, launcher = [], gpu.launcher

    def spy(kernel, grid, *rest):
        cooperative.append(grid.cooperative)
        return launcher(kernel, grid, *rest)

    monkeypatch.setattr(gpu, "launcher", spy)
    with cudnnfuse.use_backend("cuda"):
        check_case(Case((64, 64, 64, 64)), CUDA)
    assert cooperative == [True, False, True, False]


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda_can_launch():
    input = LAST.sample("cuda")
    with cudnnfuse.use_backend("cuda"), ThreadPoolExecutor(1) as new_thread:
        expected = cudnnfuse.bn_stats(input).mean
        assert torch.equal(new_thread.submit(cudnnfuse.bn_stats, input).result().mean, expected)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_reserve_can_cross_to_another_backend(kernels, direction, monkeypatch):
    """A mask that only the kernels could read would pass every test that stays on them."""
    build = planner.build

    def crossing(problem, backend, options):
        return build(problem, backend if problem.direction == direction else "torch", options)

    monkeypatch.setattr(planner, "build", crossing)
    for case in (replace(LAST, residual="plain"), POOLED):
        check_case(case, kernels)


def test_nan_passes_the_relu_both_ways(kernels):
    input, residual = (LAST.sample(kernels.device).requires_grad_() for _ in range(2))
    residual.detach()[1, 2, 3, 4] = torch.nan
    with cudnnfuse.record() as ran:
        output = cudnnfuse.apply_bn(random_norm(4, 40, kernels.device), input, residual=residual)
        output.backward(torch.ones_like(output))
    kernels.assert_ran(ran)
    assert output.isnan().nonzero().tolist() == [[1, 2, 3, 4]]
    assert residual.grad[1, 2, 3, 4] == 1


def test_moments_from_uneven_parts_are_merged(kernels):
    input = LAST.sample(kernels.device)
    input[4:] += 3
    parts = [cudnnfuse.bn_stats(part) for part in (input[:4], input[4:])]
    rows = [torch.stack([torch.full_like(p.mean, p.count), p.mean, p.var]) for p in parts]
    bn = random_norm(4, 40, kernels.device)
    stock = copy.deepcopy(bn).double()
    norm = read_norm(bn)._replace(moments=torch.stack([torch.zeros_like(rows[0]), *rows]))
    with cudnnfuse.record() as ran:
        output = routing.normalize(input, None, (norm,), RELU)
    kernels.assert_ran(ran)
    assert_rounded_once(output, stock(input.double()).relu())
    assert_rounded_once(bn.running_var, stock.running_var)


@pytest.mark.parametrize("way", ["apply_bn", "fuse", "stages"])
def test_zeros_with_no_memory_never_reach_a_kernel(kernels, way):
    bn, input = random_norm(4, 6, kernels.device), FIRST.sample(kernels.device).requires_grad_()
    with cudnnfuse.record() as ran:
        if way == "stages":
            stats = cudnnfuse.bn_stats(input)
            outputs = [stats.mean, cudnnfuse.bn_finalize(stats, None, None).scale]
        elif way == "fuse":
            outputs = [cudnnfuse.fuse(torch.nn.Sequential(bn, torch.nn.ReLU()))(input)]
        else:
            outputs = [cudnnfuse.apply_bn(bn, input)]
        sum(output.sgn().sum() for output in outputs).backward()
    kernels.assert_ran(ran)
    assert not input.grad.any()


@pytest.mark.parametrize("backend", ["cuda", "torch"])
@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_a_window_that_is_all_minus_infinity(kernels, backend, weight):
    bn = torch.nn.BatchNorm2d(8, device=kernels.device).eval()
    bn.weight.data.fill_(weight), bn.bias.data.fill_(0.5)
    stock, pool = copy.deepcopy(bn).double(), Window((3, 3), (2, 2), (1, 1))
    input = Case((2, 8, 6, 6), torch.float32).sample(kernels.device)
    input[:, :, :2, :2] = input[:, :, 3:, 3:] = -weight * torch.inf
    activation = parse_activation("leaky_relu")
    with cudnnfuse.use_backend(backend), cudnnfuse.record() as ran:
        output = routing.normalize(input, None, (read_norm(bn),), activation, pool)
        output.backward(torch.ones_like(output))
    assert [plan.backend for plan in ran] == [backend] * 2
    expected = F.max_pool2d(F.leaky_relu(stock(input.double().contiguous())), *pool[:3])
    expected.backward(torch.ones_like(expected))
    assert_rounded_once(output, expected)
    assert_rounded_once(bn.bias.grad, stock.bias.grad)


@pytest.mark.parametrize("name", BY_NAME)
def test_every_activation_is_right_from_tiny_values_to_huge_ones(kernels, name):
    sizes = torch.cat([torch.logspace(-6, 6, 123), torch.linspace(0.01, 12.2, 388)])
    values = torch.cat([sizes, -sizes, torch.tensor([0.1, torch.nan])]).view(-1, 8)
    input, wide = values.to(kernels.device, copy=True).requires_grad_(), values.double()
    with cudnnfuse.record() as ran:
        output = cudnnfuse.scale_bias_add_relu(input, input.new_ones(8), None, activation=name)
        output.backward(torch.ones_like(output))
    kernels.assert_ran(ran)
    expected = stock_activation(wide.requires_grad_(), name)
    expected.sum().backward()
    terms = torch.maximum(wide.abs(), expected.abs()).detach().to(kernels.device)
    assert_rounded_once(output, expected, "output", scale=terms / 10)
    assert_rounded_once(input.grad[:-1], wide.grad[:-1], "gradient", scale=1)


@pytest.mark.parametrize(
    "problem",
    [p for p in TUNABLE if p.fields().keys() & {"stage", "pitched", "max_pool"}],
    ids=str,
)
def test_the_tuners_check_accepts_the_kernels(kernels, problem):
    """These include the halves of a pass, which otherwise run only across ranks."""
    problem = problem.replace(device=torch.empty(0, device=kernels.device).device)
    plans = [backends.build(problem, name, BuildOptions()) for name in ("cuda", "torch")]
    assert tuning.is_right(*(tuning.results_of(plan, problem) for plan in plans))
