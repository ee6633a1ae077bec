"""The backends under test, and the check that the one asked for really ran."""

from typing import NamedTuple

import pytest
import torch

from cudnnfuse._planning import Problem


def cudnn_must_accept(problem: Problem) -> bool:
    """Problems that cuDNN is known to run, so that a takeover there is a failure."""
    return (
        problem.op == "batch_norm_act"
        and problem.sources == ("batch",)
        and problem.stage == "whole"
        and not problem.extra_outputs
        and problem.channels_last
        and problem.channels % 8 == 0
        and problem.alignment == 16
        and problem.pattern in ("bn", "bn+relu", "bn+add+relu")
    )


class Target(NamedTuple):
    backend: str
    device: str

    def assert_ran(self, plans):
        """Every recorded plan ran on this backend, or on another after a stated refusal."""
        assert plans, "no plan ran"
        for plan in plans:
            problem = plan._problem
            is_torchs = problem.op == "resnet_unit" or problem.dtype == torch.float64
            if self.backend == "torch" or is_torchs or problem.numel == 0:
                assert plan.backend == "torch", plan
            elif self.backend == "cuda":
                assert plan.backend == "cuda", plan
            elif plan.backend != "cudnn":
                assert not cudnn_must_accept(problem), plan
                assert plan.backend == ("torch" if problem.is_optional else "cuda"), plan
                assert plan.reason.startswith("cuDNN refused: "), plan


TORCH, CUDNN, CUDA = Target("torch", "cpu"), Target("cudnn", "cuda"), Target("cuda", "cuda")

GPU_TARGETS = [
    pytest.param(CUDNN, id="cudnn", marks=pytest.mark.gpu),
    pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
]
TARGETS = [pytest.param(TORCH, id="torch"), *GPU_TARGETS]
