"""Random operands. Most tests share one shape and dtype, because each new one compiles."""

import pytest
import torch

from tests.support.oracle import laid_out, random_norm

SHAPE = (4, 16, 5, 3)

formats = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])
adds = pytest.mark.parametrize("add", [False, True], ids=["bare", "add"])
modes = pytest.mark.parametrize("training", [True, False], ids=["training", "frozen"])


def leaf(values, target, dtype=torch.bfloat16, channels_last=True, offset=0):
    return laid_out(values.to(target.device, dtype), channels_last, offset).requires_grad_()


def sample(target, shape=SHAPE, dtype=torch.bfloat16, channels_last=True, offset=0):
    return leaf(torch.randn(shape) * 2 + 0.5, target, dtype, channels_last, offset)


def samples(target, count, *layout, **options):
    return [sample(target, *layout, **options) for _ in range(count)]


def norm(target, shape=SHAPE, training=True, **settings):
    return random_norm(len(shape), shape[1], target.device, training, **settings)


def buffers_of(*modules):
    return [buffer.clone() for module in modules for buffer in module.buffers()]


def routes(plans):
    return [(plan.op, plan.direction) for plan in plans]
