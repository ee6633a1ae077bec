"""Seeded random calls against fp64.

CUDNNFUSE_TEST_EXAMPLES sets the examples in each of a backend's twelve tests, and
CUDNNFUSE_TEST_SIZES the sizes at which each is run: further sizes mostly reuse its kernels.
"""

import os
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from tests.api.operands import formats, norm
from tests.api.reference import check_layer, through_apply_bn, through_batch_norm_act
from tests.support.oracle import ACTIVATIONS, DTYPES, laid_out

QUICK_EXAMPLES = {"cpu": 40, "cuda": 3}  # on a GPU most examples compile something


@dataclass(frozen=True)
class Layout:
    strides: str  # "dense", "other format", "sliced" or "expanded"
    offset: int

    def apply(self, values, channels_last):
        if self.strides == "sliced":
            return laid_out(values.repeat_interleave(2, -1), channels_last, self.offset)[..., ::2]
        dense = laid_out(values, channels_last != (self.strides == "other format"), self.offset)
        return dense[:1].expand_as(dense) if self.strides == "expanded" else dense


@dataclass(frozen=True)
class NormSettings:
    training: bool
    buffers: bool
    momentum: float | None
    eps: float
    weight: str  # "learned", "fixed" or "absent"
    bias: str
    half_parameters: bool

    def build(self, target, shape):
        options = {"momentum": self.momentum, "eps": self.eps, "track_running_stats": self.buffers}
        bn = norm(target, shape, self.training, **options)
        for name in ("weight", "bias"):
            state, values = getattr(self, name), getattr(bn, name).detach()
            values = values.bfloat16() if self.half_parameters else values
            parameter = torch.nn.Parameter(values, requires_grad=state == "learned")
            setattr(bn, name, None if state == "absent" else parameter)
        return bn


layouts = st.builds(
    Layout,
    st.sampled_from(["dense", "dense", "other format", "sliced", "expanded"]),
    st.sampled_from([0, 0, 0, 0, 1, 2, 4]),
)
parameter_states = st.sampled_from(["learned", "learned", "fixed", "absent"])
norm_settings = st.builds(
    NormSettings,
    training=st.sampled_from([True, True, False]),
    buffers=st.sampled_from([True, True, False]),
    momentum=st.sampled_from([0.1, None, 0.0, 1.0]),
    eps=st.sampled_from([1e-5, 1e-3, 1.0]),
    weight=parameter_states,
    bias=parameter_states,
    half_parameters=st.sampled_from([False, False, True]),
)


@st.composite
def shapes(draw):
    channels = draw(st.sampled_from([16, 8, 64, 136, 520]) | st.integers(1, 70))
    sides = draw(st.lists(st.integers(1, 12) | st.sampled_from([16, 33]), max_size=3))
    room = 100_000 // (channels * torch.Size(sides).numel())
    assume(room > 0)
    batch = draw(st.integers(1, min(room, 8)) | st.integers(1, min(room, 1500)))
    return (max(batch, 1 if torch.Size(sides).numel() > 1 else 2), channels, *sides)


@formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_random_calls(target, activation, channels_last):
    examples = int(os.environ.get("CUDNNFUSE_TEST_EXAMPLES", QUICK_EXAMPLES[target.device]))
    sizes = int(os.environ.get("CUDNNFUSE_TEST_SIZES", 1))
    shrinks = [Phase.shrink] if target.device == "cpu" else []

    @seed(2 * ACTIVATIONS.index(activation) + channels_last)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate, *shrinks],
        suppress_health_check=[HealthCheck.too_slow],
        report_multiple_bugs=False,
    )
    @given(
        shape=shapes(),
        dtype=st.sampled_from(DTYPES),
        inputs=st.lists(st.tuples(layouts, st.sampled_from([True, False])), min_size=1, max_size=2),
        norms=st.lists(norm_settings, min_size=1, max_size=2),
        grad_layout=layouts,
        mean_and_deviation=st.sampled_from([(0.5, 2), (0, 0.01), (-20, 1), (100, 300)]),
        functional=st.booleans(),
        values_seed=st.integers(0, 2**16),
    )
    def check(shape, **example):
        batch, channels, *sides = shape
        for step in range(sizes):
            check_size((batch + 8 * (step % 4), channels + 8 * (step // 4), *sides), **example)

    def check_size(
        shape, dtype, inputs, norms, grad_layout, mean_and_deviation, functional, values_seed
    ):
        torch.manual_seed(values_seed)
        modules = [each.build(target, shape) for each in norms[: len(inputs)]]
        tensors = []
        for layout, needs_grad in inputs:
            values = torch.empty(shape).normal_(*mean_and_deviation).to(target.device, dtype)
            tensors.append(layout.apply(values, channels_last).requires_grad_(needs_grad))
        call = through_batch_norm_act if functional and len(modules) == 1 else through_apply_bn
        if grad_layout.strides == "expanded":  # it would carry gradients to the kinks
            grad_layout = Layout("dense", grad_layout.offset)
        arrange = partial(grad_layout.apply, channels_last=channels_last)
        check_layer(target, modules, tensors, activation, call=call, arrange=arrange)

    check()
