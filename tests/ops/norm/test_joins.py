"""The further steps, and a result for each reader, against fp64 under every kind of schedule."""

import copy
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import concat, routing
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ir.activations import PRELU
from cudnnfuse._ops import Window, parse_activation
from cudnnfuse._ops.norm import cuda as plans
from cudnnfuse._ops.norm import variant
from cudnnfuse._ops.norm.outputs import NormOutputs
from cudnnfuse._ops.resize import UNCHANGED, Upsampling
from cudnnfuse._planning import backends, clear_plans, tuning
from cudnnfuse._rewrite.rules.concatenations import new_buffer
from cudnnfuse._runtime import BuildOptions
from tests.support.oracle import (
    assert_rounded_once,
    away_from_kinks,
    laid_out,
    random_norm,
    stock_activation,
)
from tests.support.problems import JOINED

from .test_kernels import barriers_of, guards, random_schedules  # noqa: F401

WHOLE = (0, 32)
UNTOUCHED = 7.0


@dataclass(frozen=True)
class Join:
    pattern: str
    shape: tuple = (6, 32, 6, 8)
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    training: bool = True
    twin: bool = False
    readers: tuple = ()
    place: int | None = None
    window: tuple = (2, 2)

    def __str__(self):
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != getattr(Join, k, v)]
        return ",".join([self.pattern, *changed]).replace(" ", "").replace("torch.", "")

    @property
    def words(self):
        return self.pattern.split("+")

    @property
    def activation(self):
        return next((word for word in self.words if "lu" in word), None)

    @property
    def adds_late(self):
        return f"{self.activation}+add" in self.pattern

    def sample(self, device, shape=None, gap=0):
        values = torch.randn(shape or self.shape, device=device) * 2 + 0.5
        return laid_out(values.to(self.dtype), self.channels_last, 0, gap)


QUICK = [
    Join("bn+mul+add+relu", twin=True),
    Join("bn+silu+add+cat", readers=(WHOLE, (16, 16)), place=8),
    Join("bn+relu+skip+maxpool+cat", place=0),
    Join("bn+prelu"),
    Join("bn+relu+split", readers=((0, 8), (8, 16), (24, 8))),
]
OTHERS = [
    Join("bn+mul"),
    Join("bn+mul+add", shape=(8, 35, 5, 7), training=False),
    Join("bn+mul+bn+add+relu", twin=True),
    Join("bn+mul+add+silu", shape=(21, 24, 7, 7), channels_last=False),
    Join("bn+mul+add+relu", shape=(12, 3, 23, 25), channels_last=False),
    Join("bn+mul+relu", shape=(9, 16), dtype=torch.float32),
    Join("bn+silu+add"),
    Join("bn+relu+add", twin=True),
    Join("bn+leaky_relu+add", twin=True, training=False, dtype=torch.float16),
    Join("bn+relu+add", shape=(5, 6, 20, 16), channels_last=False, twin=True),
    Join("bn+add+relu", readers=(WHOLE, WHOLE)),
    Join("bn+add", readers=(WHOLE, WHOLE)),
    Join("bn+silu+cat", readers=((6, 10), (20, 5)), place=3),
    Join("bn+bn+add+relu+cat", readers=(WHOLE,), place=8),
    Join("bn+silu+skip+maxpool", window=(3, 2)),
    Join("bn+relu+skip+maxpool+cat", place=8, training=False, dtype=torch.float32),
    Join("bn+mul+silu+split", readers=((0, 2), (2, 6), (8, 4), (12, 20)), training=False),
    Join("bn+add+prelu", twin=True),
    Join("bn+prelu+add", shape=(8, 35, 5, 7), training=False),
    Join("bn+prelu", shape=(5, 6, 20, 16), channels_last=False),
]


def stock_results(join, norms, tensors, scale, slopes):
    """The results, and where their gradients may be other than 0."""
    value = norms[0](tensors[0])
    value = value if scale is None else value * scale.double()
    if "add" in join.words and not join.adds_late:
        value = value + (norms[1](tensors[1]) if norms[1:] else tensors[1])
    is_prelu = slopes is not None
    full = F.prelu(value, slopes) if is_prelu else stock_activation(value, join.activation)
    full = full + tensors[1] if join.adds_late else full
    safe = away_from_kinks(value, "relu" if is_prelu else join.activation)
    if "maxpool" in join.words:
        pooled, index = F.max_pool2d(full, join.window, return_indices=True)
        return [pooled, full], [safe.flatten(2).gather(2, index.flatten(2)).view_as(index), safe]
    wholes = 1 + join.twin - ("split" in join.words)
    spans = [(0, join.shape[1])] * wholes + list(join.readers)
    return [[each.narrow(1, *span) for span in spans] for each in (full, safe)]


def check(join, target):
    device, (batch, channels, *sides) = target.device, join.shape
    modules = [
        random_norm(len(join.shape), channels, device, join.training)
        for _ in range(join.words.count("bn"))
    ]
    tensors = [join.sample(device).requires_grad_() for _ in range(1 + ("add" in join.words))]
    scale = slopes = buffer = None
    if "mul" in join.words:
        scale = (torch.arange(batch, device=device) % 3 * 0.75).view(-1, 1, *[1] * len(sides))
    if "prelu" in join.words:
        slopes = torch.randn(channels, device=device, requires_grad=True)
    if join.place is not None:
        buffer = new_buffer(tensors[0], None, channels + 16, tensors[0].dtype).fill_(UNTOUCHED)

    stock = copy.deepcopy(torch.nn.ModuleList(modules)).double()
    leaves = [*tensors, *([] if slopes is None else [slopes])]
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    expected, safe = stock_results(join, stock, wide, scale, None if slopes is None else wide[-1])
    gap = 8 * (buffer is not None or "split" in join.words)
    # Quarters, whose sums need no rounding. Those that a concatenation sends are slices.
    grads = [join.sample(device, each.shape, gap) for each in expected]
    grads = [grad.mul_(4).round_().div_(4).mul_(ok) for grad, ok in zip(grads, safe, strict=True)]
    torch.autograd.backward(expected, [grad.double() for grad in grads])

    addend = tensors[1] if tensors[1:] else None
    residual, post_add = (None, addend) if join.adds_late else (addend, None)
    activation = parse_activation(join.activation) if slopes is None else PRELU
    pool = Window(join.window, join.window, (0, 0)) if "maxpool" in join.words else None
    outputs = NormOutputs(join.readers, join.place, "split" in join.words, bool(pool))
    outputs = outputs if join.readers or pool else None
    call = tensors[0], residual, tuple(map(read_norm, modules)), activation, pool, join.twin, False
    with cudnnfuse.record() as ran:
        results = routing.normalize(
            *call, scale, post_add, slopes, outputs=outputs, concat_buffer=buffer
        )
        results = results if isinstance(results, tuple) else [results]
        torch.autograd.backward(results, grads)
    target.assert_ran(ran)
    assert [plan.pattern for plan in ran] == [join.pattern, join.pattern.removesuffix("+cat")]

    for result, wanted in zip(results, expected, strict=True):
        assert_rounded_once(result, wanted, "output")
    if buffer is not None:
        before, own, after = buffer.tensor_split([join.place, join.place + channels], 1)
        assert own.data_ptr() == results[bool(pool)].data_ptr()
        assert (before == UNTOUCHED).all() and (after == UNTOUCHED).all()
    for leaf, wanted in zip(leaves, wide, strict=True):
        assert_rounded_once(leaf.grad, wanted.grad, "gradient")
    for module, reference in zip(modules, stock, strict=True):
        assert_rounded_once(module.weight.grad, reference.weight.grad, "weight.grad")
        assert_rounded_once(module.bias.grad, reference.bias.grad, "bias.grad")
        assert_rounded_once(module.running_var, reference.running_var, "running_var")
        assert module.num_batches_tracked == reference.num_batches_tracked


@pytest.mark.parametrize("join", QUICK + OTHERS, ids=str)
def test_on_each_backend(target, join):
    check(join, target)


def on_the_kernels(quick, others):
    """The emulator takes seconds to build each variant."""
    return [
        *(("emulated", each) for each in quick),
        *(pytest.param("emulated", each, marks=pytest.mark.slow) for each in others),
        *(pytest.param("gpu", each, marks=pytest.mark.gpu) for each in quick + others),
    ]


@pytest.mark.parametrize(
    ("kernels", "join"), on_the_kernels(QUICK, OTHERS), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_every_schedule_is_right_and_stays_in_bounds(kernels, join, monkeypatch):
    rng = random.Random(str(join))
    for barrier in barriers_of(kernels.device):
        monkeypatch.setattr(plans, "default_schedule", random_schedules(barrier, rng))
        clear_plans()
        check(join, kernels)


@pytest.mark.parametrize(
    ("kernels", "problem"),
    on_the_kernels([], JOINED),
    ids=str,
    indirect=["kernels"],
)
def test_the_tuners_check_accepts_the_kernels(kernels, problem):
    problem = problem.replace(device=torch.empty(0, device=kernels.device).device)
    both = [backends.build(problem, name, BuildOptions()) for name in ("cuda", "torch")]
    assert tuning.is_right(*(tuning.results_of(plan, problem) for plan in both))


def widened(variant_for):
    def wide(subject):
        narrow = variant_for(subject)
        return narrow._replace(kernel=narrow.kernel.replace("u32", "u64"))

    return wide


@pytest.mark.slow
def test_64_bit_offsets(kernels, monkeypatch):
    monkeypatch.setattr(plans, "variant_for", widened(variant.variant_for))
    for join in QUICK[:3]:
        check(join, kernels)


def check_concatenation(target, factors, channels):
    sample = Join("").sample
    small = sample(target.device, (3, channels, 7, 9), gap=8).requires_grad_()
    large = sample(target.device, (3, 24, 7 * factors[0], 9 * factors[1])).requires_grad_()
    wide = [piece.detach().double().requires_grad_() for piece in (large, small)]
    expected = torch.cat([wide[0], F.interpolate(wide[1], scale_factor=factors)], 1)
    grad, upsamplings = sample(target.device, expected.shape), [UNCHANGED, Upsampling(factors)]
    with cudnnfuse.record() as ran:
        joined = concat.concatenate([large, small], [None] * 2, upsamplings, [True, False], None)
        actual = torch.autograd.grad(joined, [large, small], grad)
    target.assert_ran(ran)
    assert [plan.pattern for plan in ran] == ["cat", "upsample+cat"] * 2
    assert torch.equal(joined.double(), expected)
    assert joined.is_contiguous(memory_format=torch.channels_last)
    for own, wanted in zip(actual, torch.autograd.grad(expected, wide, grad.double()), strict=True):
        assert own.is_contiguous(memory_format=torch.channels_last)
        assert_rounded_once(own, wanted)


ENLARGEMENTS = [((2, 2), 16), ((1, 4), 6), ((8, 2), 5)]


@pytest.mark.parametrize("case", ENLARGEMENTS, ids=str)
def test_pieces_are_enlarged_on_each_backend(target, case):
    check_concatenation(target, *case)


@pytest.mark.parametrize(
    ("kernels", "case"),
    on_the_kernels(ENLARGEMENTS[:1], ENLARGEMENTS[1:]),
    ids=str,
    indirect=["kernels"],
)
@pytest.mark.usefixtures("guards")
def test_the_kernels_enlarge_pieces(kernels, case):
    check_concatenation(kernels, *case)


def check_bias(target, shape, dtype):
    sample, device = Join("", shape, dtype).sample, target.device
    leaves = [sample(device), sample(device, gap=8), torch.randn(shape[1], device=device)]
    wide = [leaf.requires_grad_().detach().double().requires_grad_() for leaf in leaves]
    expected = torch.cat([wide[0], wide[1] + wide[2][:, None, None]], 1)
    grad, upsamplings = sample(device, expected.shape), [UNCHANGED] * 2
    with cudnnfuse.record() as ran:
        joined = concat.concatenate(leaves[:2], [None, leaves[2]], upsamplings, [False, True], None)
        actual = torch.autograd.grad(joined, leaves, grad)
    target.assert_ran(ran)
    assert [plan.pattern for plan in ran] == ["cat", "bias+cat", "bias+cat"]
    assert_rounded_once(joined, expected)
    for own, wanted in zip(actual, torch.autograd.grad(expected, wide, grad.double()), strict=True):
        assert_rounded_once(own, wanted)


BIASED = [
    ((3, 16, 37, 29), torch.bfloat16),
    ((2, 288, 3, 5), torch.bfloat16),
    ((2, 5, 9, 7), torch.float32),
]


@pytest.mark.parametrize("case", BIASED, ids=str)
def test_a_piece_takes_its_bias_on_each_backend(target, case):
    check_bias(target, *case)


@pytest.mark.parametrize(
    ("kernels", "case"), on_the_kernels(BIASED[:2], BIASED[2:]), ids=str, indirect=["kernels"]
)
@pytest.mark.usefixtures("guards")
def test_the_kernels_add_a_pieces_bias(kernels, case):
    check_bias(kernels, *case)
