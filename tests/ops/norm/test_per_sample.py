"""Group and instance norms with every neighbour, against stock torch in fp64."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._ir.activations import PRELU
from cudnnfuse._kernels.norm.geometry import Geometry, Schedule
from cudnnfuse._ops import Norm, Window, parse_activation
from cudnnfuse._ops.norm import cuda as plans
from cudnnfuse._ops.norm import variant
from cudnnfuse._ops.norm.outputs import NormOutputs
from cudnnfuse._planning import backends, clear_plans, tuning
from cudnnfuse._runtime import BuildOptions, Refusal
from tests.ops.norm.test_kernels import barriers_of, guards  # noqa: F401
from tests.support.backends import TORCH
from tests.support.oracle import Case, assert_rounded_once, away_from_kinks, stock_activation
from tests.support.problems import PER_SAMPLE

EPS = 1e-5
POOL, TILING_POOL = Window((3, 3), (2, 2), (1, 1)), Window((2, 2), (2, 2), (0, 0))


@dataclass(frozen=True)
class GroupCase(Case):
    """`step` names one of the neighbours that only `fuse` asks for."""

    shape: tuple = (3, 48, 6, 4)
    activation: object = "silu"
    groups: int = 4
    affine: str | None = "c"
    shifts: tuple = ()  # "c" or "nc", with a "*" for the data's dtype
    step: str | None = None

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(GroupCase, k))
        return ",".join(changed).replace(" ", "").replace("torch.", "") or "default"

    def vector(self, axes, device):
        values = torch.randn(self.shape[:2] if "n" in axes else self.shape[1:2], device=device)
        return values.to(self.dtype if "*" in axes or self.dtype == torch.float64 else values.dtype)

    def operands(self, device):
        found = {"input": self.sample(device)}
        if self.residual or self.step in ("pre_add", "post_add"):
            found["other"] = self.sample(device, gaps=2)
        names = ["weight", "bias"] + ["weight2", "bias2"] * (self.residual == "training")
        found |= {name: self.vector(self.affine, device) for name in names if self.affine}
        found |= {f"shift{i}": self.vector(axes, device) for i, axes in enumerate(self.shifts)}
        if self.step == "prelu":
            found["slopes"] = self.vector("c", device)
        return {name: tensor.requires_grad_() for name, tensor in found.items()}

    def sample_scale(self, device):
        return torch.arange(self.shape[0], device=device) / 2 + 0.5


def over_pixels(vector, like):
    return vector.view(*vector.shape, *[1] * (like.dim() - 2))


def stock_norm(input, groups, weight=None, bias=None):
    """Written out, because `F.group_norm` takes no vector for each sample, nor a lone value."""
    grouped = input.reshape(len(input), groups, -1)
    var, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    unit = ((grouped - mean) * (var + EPS).rsqrt()).view(input.shape)
    return unit if weight is None else unit * over_pixels(weight, unit) + over_pixels(bias, unit)


def as_stored(value, stored):
    """The value that a fused op has rounded, with the gradient of the exact one."""
    return value + (stored.double() - value).detach()


def stock(case, x, stored_sum):
    """The outputs, and the activation's argument."""
    value, outputs = x["input"], []
    if case.step == "input_activation":
        value = value.relu()
    value = value + sum(over_pixels(x[f"shift{i}"], value) for i in range(len(case.shifts)))
    if case.step == "pre_add":
        outputs.append(value + x["other"])
        value = as_stored(outputs[0], stored_sum)
    value = stock_norm(value, case.groups, x.get("weight"), x.get("bias"))
    if case.step == "sample_scale":
        value = value * case.sample_scale(value.device).view(-1, *[1] * (value.dim() - 1))
    if case.residual == "training":
        value = value + stock_norm(x["other"], case.groups, x.get("weight2"), x.get("bias2"))
    elif case.residual:
        value = value + x["other"]
    if case.step == "prelu":
        result = F.prelu(value, x["slopes"])
    else:
        result = stock_activation(value, case.activation)
    if case.step == "post_add":
        result = result + x["other"]
    if case.pool:
        return [F.max_pool2d(result, *case.pool[:3]), *[result] * (case.step == "skip")], value
    if case.step == "split":
        return list(result.tensor_split([16], 1)), value
    return [
        *outputs,
        result,
        *[result] * case.twin,
        *[result[:, 8:24]] * (case.step == "cat"),
    ], value


def fused(case, x):
    input, other = x["input"], x.get("other")
    shifts = tuple(x[f"shift{i}"] for i in range(len(case.shifts)))
    plain = Norm("batch", eps=EPS, num_groups=case.groups)
    norms = (plain._replace(weight=x.get("weight"), bias=x.get("bias"), shifts=shifts),)
    if case.residual == "training":
        norms += (plain._replace(weight=x.get("weight2"), bias=x.get("bias2")),)
    activation = PRELU if case.step == "prelu" else parse_activation(case.activation)
    if case.step == "pre_add":
        return list(routing.normalize_sum(input, other, norms[0], activation, False))
    options = {}
    if case.step == "cat":
        buffer = case.sample(input.device, (len(input), input.shape[1] + 8, *input.shape[2:]), 0)
        options = {"outputs": NormOutputs(((8, 16),), concat_offset=8), "concat_buffer": buffer}
    options |= {
        "post_add": {"post_add": other},
        "prelu": {"slopes": x.get("slopes")},
        "sample_scale": {"sample_scale": case.sample_scale(input.device)},
        "input_activation": {"input_activation": parse_activation("relu")},
        "skip": {"outputs": NormOutputs(pool_input=True)},
        "split": {"outputs": NormOutputs(((0, 16), (16, case.shape[1] - 16)), is_split=True)},
    }.get(case.step, {})
    residual = other if case.residual else None
    results = routing.normalize(input, residual, norms, activation, case.pool, case.twin, **options)
    return list(results) if isinstance(results, tuple) else [results]


def check(case, target):
    operands = case.operands(target.device)
    wide = {name: x.detach().double().contiguous().requires_grad_() for name, x in operands.items()}
    with cudnnfuse.record() as ran:
        outputs = fused(case, operands)
        expected, value = stock(case, wide, outputs[0])
        safe = away_from_kinks(value, "relu" if case.step == "prelu" else case.activation, 1e-4)
        # Eighths add up exactly, so it does not matter where several gradients are rounded.
        grads = [case.sample(target.device, x.shape).mul_(8).round_().div_(8) for x in outputs]
        grads = [grad.mul_(safe) if grad.shape == safe.shape else grad for grad in grads]
        results = torch.autograd.grad(outputs, list(operands.values()), grads)
    target.assert_ran(ran)
    assert [plan.direction for plan in ran] == ["forward", "backward"]
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.dtype == case.dtype
        assert_rounded_once(output, wanted, "output", scale=value.detach().abs().max() + 1)
    wanted = torch.autograd.grad(expected, list(wide.values()), [grad.double() for grad in grads])
    largest = max(wanted[0].abs().max(), grads[0].abs().max())
    for (name, operand), result, exact in zip(operands.items(), results, wanted, strict=True):
        terms = value.numel() / operand.numel()
        assert result.dtype == operand.dtype
        assert_rounded_once(result, exact, name, scale=largest * terms**0.5 + exact.abs())
    return ran


LAST = GroupCase()
FIRST = GroupCase((3, 12, 8, 10), channels_last=False, groups=2, shifts=("nc",))
# These share six pairs of kernels, since compiling them takes longer than running them.
CASES = [
    LAST,
    replace(LAST, shifts=("c", "nc*"), affine="nc"),
    replace(LAST, shape=(2, 120, 9), groups=4, shifts=("c*",), affine=None),
    replace(LAST, shape=(5, 40), groups=4, shifts=("nc",)),
    replace(LAST, shape=(1, 16, 5, 6, 7), groups=16, shifts=("c",)),
    replace(LAST, shape=(2, 520, 2, 2), groups=1, shifts=("nc",), affine="nc"),  # over a block
    FIRST,
    replace(FIRST, shape=(2, 70, 2, 4), groups=1),
    replace(FIRST, shape=(2, 1, 16, 40), groups=1),
    replace(LAST, step="pre_add", shifts=("c", "nc*")),
    replace(LAST, residual="plain", activation="relu", dtype=torch.float16, twin=True, gap=8),
    replace(LAST, shape=(2, 35, 3, 3), groups=5, residual="training", dtype=torch.float32),
    replace(LAST, pool=TILING_POOL, step="skip", activation=None, shifts=("nc",)),
]
MORE_CASES = [
    replace(FIRST, step="pre_add", shifts=("nc*",), dtype=torch.float16),
    replace(FIRST, shape=(3, 6, 7, 7), groups=6, residual="plain", activation="leaky_relu"),
    replace(FIRST, step="sample_scale", residual="plain"),
    replace(LAST, step="sample_scale", residual="plain", activation="relu"),
    replace(LAST, step="prelu", shifts=("c",), affine="nc"),
    replace(LAST, step="post_add", twin=True),
    replace(LAST, step="input_activation", shifts=("nc",)),
    replace(LAST, step="split", shifts=("c",)),
    replace(LAST, step="cat", groups=48, activation="gelu"),
    replace(LAST, shape=(3, 24, 7, 6), pool=POOL, activation="tanh", shifts=("nc",)),
    replace(LAST, residual="training", affine="nc", shifts=("c",), activation="leaky_relu"),
    replace(LAST, offset=1, residual="plain", activation="relu"),
]


def random_schedules(barrier, rng):
    """Any valid schedule with that barrier, or else with two launches."""

    def choose(work, limits):
        unit, channels = work.tiling.slice_unit, work.channels
        for attempt in range(2000):
            schedule = Schedule(
                unit * rng.randint(1, channels // unit),
                rng.randint(1, 4),
                barrier if attempt < 1000 else "launch",
                threads=rng.choice([32, 64, 128]),
                shared_kb=rng.choice([0, 16, 48]),
                prefetch_steps=rng.randint(0, 2),
            )
            try:
                return Geometry(work, schedule, limits).schedule
            except Refusal:
                continue
        raise AssertionError(f"no schedule suits {work}")

    return choose


@pytest.mark.parametrize("case", CASES + MORE_CASES, ids=str)
def test_the_reference(case):
    check(case, TORCH)


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(case, marks=pytest.mark.slow) for case in MORE_CASES)], ids=str
)
def test_every_schedule_is_right_and_stays_in_bounds(kernels, case, guards, monkeypatch):  # noqa: F811
    check(case, kernels)
    rng = random.Random(str(case))
    for barrier in barriers_of(kernels.device):
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        check(case, kernels)


def test_groups_may_straddle_the_slices_of_a_grid(kernels, guards, monkeypatch):  # noqa: F811
    schedule = Schedule(32, 1, "grid", threads=64, shared_kb=16)
    monkeypatch.setattr(plans, "default_schedule", lambda work, limits: schedule)
    check(replace(LAST, shifts=("c", "nc*"), affine="nc"), kernels)


@pytest.mark.parametrize("problem", PER_SAMPLE[:2] + PER_SAMPLE[4:6], ids=str)
def test_the_tuner_accepts_every_candidate(kernels, problem):
    problem, options = (
        problem.replace(device=torch.empty(0, device=kernels.device).device),
        BuildOptions(),
    )
    expected = tuning.results_of(backends.build(problem, "torch", options), problem)
    candidates = plans.candidates(problem, options)
    assert candidates
    for knobs in candidates[:4]:
        plan = backends.build(problem, "cuda", options._replace(knobs=knobs))
        assert tuning.is_right(tuning.results_of(plan, problem), expected), knobs


@pytest.mark.slow
@pytest.mark.parametrize("case", [LAST, FIRST], ids=str)
def test_64_bit_offsets(kernels, case, monkeypatch):
    def wide(problem):
        narrow = variant.variant_for(problem)
        return narrow._replace(kernel=narrow.kernel.replace("u32", "u64"))

    monkeypatch.setattr(plans, "variant_for", wide)
    check(case, kernels)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        GroupCase((2, 32, 48, 48, 48), torch.float16, activation="leaky_relu", groups=32),
        GroupCase((16, 384, 32, 32), groups=32, shifts=("c", "nc*")),
        GroupCase((16, 128, 64, 64), groups=32, shifts=("c", "c"), step="pre_add"),
        GroupCase((2, 128, 256, 256), groups=32),
        GroupCase((4, 320, 32, 32), channels_last=False, groups=32, affine="nc"),
        GroupCase((4, 2048, 7, 7), groups=1),
        GroupCase((140000, 8), groups=1),
    ],
    ids=str,
)
def test_real_sizes(case):
    with cudnnfuse.use_backend("cuda"):
        check(case, TORCH._replace(backend="cuda", device="cuda"))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_last_of_more_than_2_to_the_31_elements(channels_last):
    shape = (129, 512, 512, 64) if channels_last else (129, 64, 512, 512)
    input = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    input = (input.movedim(-1, 1) if channels_last else input).requires_grad_()
    with cudnnfuse.use_backend("cuda"):
        output = cudnnfuse.group_norm_act(input, 8, activation="silu")
        (grad,) = torch.autograd.grad(output, input, input.detach())
    last = input[-1:].detach().double().contiguous().requires_grad_()
    expected = F.silu(F.group_norm(last, 8))
    assert_rounded_once(output[-1:], expected)
    assert_rounded_once(grad[-1:], torch.autograd.grad(expected, last, last.detach())[0])


@pytest.mark.parametrize("step", [None, "pre_add", "input_activation"])
def test_second_derivatives(step):
    case = GroupCase((2, 4, 3), torch.float64, groups=2, shifts=("c", "nc"), affine="nc", step=step)
    operands = case.operands("cpu")

    def function(*tensors):
        return tuple(fused(case, dict(zip(operands, tensors, strict=True))))

    inputs = tuple(operands.values())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("route", ["aot_eager", "dispatch mode", "vjp"])
def test_traced_routes_take_shifts_and_vectors_for_each_sample(route):
    case = GroupCase(dtype=torch.float64, shifts=("c", "nc"), affine="nc")
    operands, activation = case.operands("cpu"), parse_activation("silu")

    def function(input, weight, bias, *shifts):
        norm = Norm("batch", weight, bias, eps=EPS, num_groups=case.groups, shifts=shifts)
        return routing.normalize(input, None, (norm,), activation)

    inputs, grad = tuple(operands.values()), case.sample("cpu")
    if route == "vjp":
        output, pull_back = torch.func.vjp(function, *inputs)
        grads = pull_back(grad)
    else:
        if route == "aot_eager":
            output = torch.compile(function, backend=route, fullgraph=True)(*inputs)
        else:
            with torch.utils.flop_counter.FlopCounterMode(display=False):
                output = function(*inputs)
        grads = torch.autograd.grad(output, inputs, grad)
    (expected,), _ = stock(case, operands, None)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(grads, torch.autograd.grad(expected, inputs, grad))


def test_a_sum_that_alone_has_a_gradient_passes_it_to_the_shifts():
    case = GroupCase(dtype=torch.float64, shifts=("c", "nc"), step="pre_add")
    x, grad = case.operands("cpu"), case.sample("cpu")
    fused(case, x)[0].backward(grad)
    torch.testing.assert_close(x["shift0"].grad, grad.sum((0, 2, 3)))
    torch.testing.assert_close(x["shift1"].grad, grad.sum((2, 3)))
    assert x["weight"].grad is None


def test_what_one_launch_cannot_take_runs_in_steps():
    case = GroupCase(dtype=torch.float64, shifts=("c", "nc", "c"), residual="plain")
    x = case.operands("cpu")
    first = Norm("batch", eps=EPS, num_groups=4, shifts=tuple(x[f"shift{i}"] for i in range(3)))
    second = Norm("batch", eps=EPS, shifts=(x["shift1"],))
    with cudnnfuse.record() as ran:
        output = routing.normalize(
            x["input"], x["other"], (first, second), parse_activation("relu")
        )
    assert [plan.pattern for plan in ran] == ["bn", "gn+add+relu"]
    input = x["input"] + sum(over_pixels(shift, x["input"]) for shift in first.shifts)
    other = x["other"] + over_pixels(x["shift1"], input)
    expected = F.group_norm(input, 4) + F.batch_norm(other, None, None, training=True)
    torch.testing.assert_close(output, expected.relu())


def test_a_weight_for_each_channel_goes_with_a_bias_for_each_sample():
    case = GroupCase(dtype=torch.float64)
    x = case.operands("cpu") | {"bias": case.vector("nc", "cpu").requires_grad_()}
    (output,), ((expected,), _) = fused(case, x), stock(case, x, None)
    torch.testing.assert_close(output, expected)
    grads = [torch.autograd.grad(y.square().sum(), list(x.values())) for y in (output, expected)]
    torch.testing.assert_close(*grads)
