"""The problems of the ops that hold a convolution: in manifests, warmed up and tuned."""

from functools import cache, partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cudnnfuse
from cudnnfuse._formats.migration import migrate_row
from cudnnfuse._formats.spelling import InputError
from cudnnfuse._ops import Window
from cudnnfuse._ops.stem import StemForward
from cudnnfuse._planning import Settings, prepare
from cudnnfuse._planning.backends import build, sample_operands
from cudnnfuse._planning.tuning import is_right, results_of
from cudnnfuse._runtime import BuildOptions
from cudnnfuse._warmup.manifest import read_manifest
from cudnnfuse._warmup.rows import problems_of
from cudnnfuse._warmup.warm import warm
from tests.ops.conv_norm.cases import COMBINED, FROZEN, GRAM, Case, Setup, with_split_output

CPU = torch.device("cpu")
STEM = StemForward(
    (2, 3, 9, 8),
    torch.bfloat16,
    CPU,
    window=Window((3, 3), (2, 2), (1, 1), filters=8),
    is_float32=True,
)


def problems_in(case):
    setup = Setup(case)
    with cudnnfuse.record() as plans:
        setup.run(setup.fused, "cpu", case.dtype)
    return [plan._problem for plan in plans]


@cache
def every_kind():
    return [
        *(each for case in GRAM + FROZEN + COMBINED for each in problems_in(case)),
        STEM,
        STEM.backward,
    ]


def test_a_row_gives_its_problem_back():
    for problem in every_kind():
        assert problems_of(problem.fields(), CPU) == [problem]


def test_a_manifest_opens_whole(tmp_path):
    file = tmp_path / "units.toml"
    cudnnfuse.save_manifest([prepare(problem, Settings()).info for problem in every_kind()], file)
    assert set(read_manifest(file, CPU)) == set(every_kind())


POINTWISE = {"convolution": {"size": 1, "filters": 72}}
VERSION_1 = [
    (
        GRAM[1],
        {"convolution": {"size": 1, "filters": 200}, "residual": "narrow"},
        {"first": True, "second": "narrow", "spread": 2, "follower": 40, "gated": "narrow"},
    ),
    (
        FROZEN[-3],
        {**POINTWISE, "residual": "halves", "outputs": "halves"},
        {"first": True, "second": "wide", "follower": 24, "gated": "wide", "channel_scale": True},
    ),
    (
        FROZEN[8],
        {**POINTWISE, "projection": 40, "outputs": "both"},
        {"first": True, "second": "wide", "follower": 8, "gated": "narrow"}
        | {"channel_scale": True, "second_scale": True},
    ),
]


@pytest.mark.parametrize(("case", "forward", "backward"), VERSION_1)
def test_rows_of_version_1_give_the_problems_that_a_call_poses(case, forward, backward):
    posed = [problem for problem in problems_in(case) if problem.op == "conv_norm_act"]
    common = {"op": "conv_norm_act", "dtype": "bfloat16", "memory_format": "channels_last"}
    rows = (
        {"direction": "forward", "shape": list(case.shape), "mask": True, **forward},
        {"direction": "backward", "shape": list(posed[0].output_shape), **backward},
    )
    assert [problems_of(*migrate_row(common | row), CPU)[0] for row in rows] == posed


def test_sampled_operands_run():
    for problem in filter(lambda problem: problem.is_tunable, every_kind()):
        results = prepare(problem, Settings()).run(*sample_operands(problem))
        assert all(x.isfinite().all() for x in tree_leaves(results) if x is not None), problem


@pytest.mark.parametrize(
    ("op", "changes", "complaint"),
    [
        ("gram", {"filters": 12}, "filters: expected a multiple of 8"),
        ("gram", {"shape": [2, 2048, 4, 4]}, "up to 1024 channels"),
        ("gram", {"dtype": "float32"}, "bfloat16 or float16"),
        ("stem", {"shape": [2, 5, 8, 8]}, "up to 4 channels"),
        ("conv_norm_act", {"direction": "both"}, "needs a direction"),
        ("conv_norm_act", {"activation": "silu"}, "has no mask"),
        ("conv_norm_act", {"upsample": 2}, "upsample needs a residual"),
        ("conv_norm_act", {"consumer_filters": 8}, "consumer_filters does not apply"),
        (
            "conv_norm_act",
            {"residual": "split_float32", "dtype": "float16"},
            "needs the dtype bfloat16",
        ),
        ("conv_norm_act", {"residual": "float16"}, "the row's own dtype, or float32"),
        ("conv_norm_act", {"outputs": ["float32"], "concat": True}, "first of the outputs"),
        ("conv_norm_act", {"outputs": []}, "first of the outputs"),
        ("conv_norm_act", {"residual_position": "after_activation"}, "needs a residual"),
        ("lateral", {"shape": [2, 8, 4, 5]}, "must divide the sides"),
    ],
)
def test_a_wrong_row_names_its_cause(op, changes, complaint):
    row = next(problem for problem in every_kind() if problem.op == op).fields()
    with pytest.raises(InputError, match=complaint):
        problems_of(row | changes, CPU)


@pytest.mark.parametrize("case", [FROZEN[9], COMBINED[1], COMBINED[8]], ids=str)
def test_the_tuner_accepts_the_kernels_results(case, kernels):
    problems = [problem for problem in problems_in(case) if problem.is_tunable]
    device = torch.device("cuda", 0) if kernels.device == "cuda" else CPU
    for problem in (each.replace(device=device) for each in problems):
        plans = (build(problem, backend, BuildOptions()) for backend in ("cuda", "torch"))
        assert is_right(*(results_of(plan, problem) for plan in plans)), problem


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Case, partial(Case, frozen=True), with_split_output])
def test_tuning_rejects_no_candidate(kind, tmp_path, monkeypatch, fresh_plans):
    monkeypatch.setenv("CUDNNFUSE_CACHE_DIR", str(tmp_path))
    case = kind((8, 64, 14, 14), 256, residual=True, consumer=64)
    for problem in filter(lambda problem: problem.is_tunable, problems_in(case)):
        warmed = warm(problem.replace(device=torch.device("cuda", 0)), tune=True)
        assert not warmed.tuning.rejected
        assert "tuned" in warmed.info.reason
