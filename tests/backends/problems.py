"""One problem of every kind that the GPU backends are asked for."""

import itertools

import torch

from cudnnfuse._problem import RELU, Problem, Window, parse_activation
from tests.support.oracle import ACTIVATIONS

STEM_POOL = Window((3, 3), (2, 2), (1, 1))
DIRECTIONS = ("forward", "backward")


def problem(op="batch_norm_act", direction="forward", shape=(8, 64, 28, 28), **fields):
    fields = {"dtype": torch.bfloat16, "device": torch.device("cuda", 0), **fields}
    return Problem(op, direction, shape, **fields)


def every_fusion():
    axes = (DIRECTIONS, ACTIVATIONS, ["batch", "running"], [None, "plain", "batch", "running"])
    for direction, activation, source, residual in itertools.product(*axes):
        whole = problem(
            direction=direction,
            activation=parse_activation(activation),
            source=source,
            residual=residual,
        )
        yield whole
        if "batch" in whole.sources:
            yield whole._replace(stage="apply")
            if direction == "backward":
                yield whole._replace(stage="sums")


def every_stage():
    for direction in DIRECTIONS:
        source = "batch" if direction == "forward" else "given"
        yield problem("bn_stats", direction, source=source)
        yield problem("bn_finalize", direction, (1, 64), dtype=torch.float32)
        yield problem(
            "scale_bias_add_relu", direction, activation=RELU, source="given", residual="given"
        )
