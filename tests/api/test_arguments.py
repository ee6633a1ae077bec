"""Bad input gets an error that names the argument and the values, before anything has run."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import cudnnfuse
from tests.api.operands import SHAPE, buffers_of, norm, sample, samples
from tests.api.reference import assert_same_bits


@contextmanager
def rejected(error, *words, modules=()):
    before = buffers_of(*modules)
    with cudnnfuse.record() as plans, pytest.raises(error) as caught:
        yield
    for word in words:
        assert word in str(caught.value)
    assert plans == []
    assert_same_bits(buffers_of(*modules), before)


def operands_of(bn, target):
    input, residual = samples(target, 2)
    names = "running_mean", "running_var", "weight", "bias", "num_batches_tracked"
    operands = {name: getattr(bn, name) for name in names}
    return operands | {"input": input, "residual": residual, "training": True}


def elsewhere(tensor):
    return tensor.to("cpu" if tensor.is_cuda and tensor.dim() else "meta")  # a counter may stay


VECTORS = ["running_mean", "running_var", "weight", "bias"]

# The argument, how it is spoilt, the error, and what the message must show besides the name.
SPOILT = [
    *[(name, lambda v: v[:15], ValueError, ["15", "16"]) for name in VECTORS],
    *[(name, lambda v: v.repeat(2), ValueError, ["32", "16"]) for name in VECTORS],
    ("weight", lambda v: v[None], ValueError, ["(1, 16)", "(16,)"]),
    ("bias", lambda v: v.long(), TypeError, ["int64"]),
    ("residual", lambda z: z[:1], ValueError, ["(1, 16, 5, 3)", str(SHAPE)]),
    ("residual", lambda z: z.transpose(2, 3), ValueError, ["(4, 16, 3, 5)", str(SHAPE)]),
    ("residual", lambda z: z.int(), TypeError, ["int32"]),
    ("residual", lambda z: 1.0, TypeError, ["float"]),
    ("input", lambda x: x.int(), TypeError, ["int32"]),
    ("input", lambda x: x.flatten(), ValueError, ["(960,)"]),
    ("input", lambda x: x[..., None, None], ValueError, ["(4, 16, 5, 3, 1, 1)"]),
    ("running_mean", lambda v: None, ValueError, ["only running_var"]),
    ("running_var", lambda v: None, ValueError, ["only running_mean"]),
    ("num_batches_tracked", lambda n: n.float(), TypeError, ["float32"]),
    ("num_batches_tracked", lambda n: n.repeat(2), ValueError, ["(2,)"]),
    ("eps", lambda _: -1e-5, ValueError, ["-1e-05"]),
    ("eps", lambda _: float("nan"), ValueError, ["nan"]),
    ("momentum", lambda _: "0.1", TypeError, ["'0.1'"]),
    ("activation", lambda _: "softmax", ValueError, ["'softmax'", "'relu'"]),
    ("activation", lambda _: nn.Softmax(1), ValueError, ["Softmax"]),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "values"), SPOILT, ids=[f"{row[0]}-{row[3][0]}" for row in SPOILT]
)
def test_spoilt_argument(target, name, spoil, error, values):
    bn = norm(target)
    operands = operands_of(bn, target)
    operands[name] = spoil(operands.get(name))
    with rejected(error, name, *values, modules=[bn]):
        cudnnfuse.batch_norm_act(**operands)


@pytest.mark.parametrize("name", [*VECTORS, "residual", "num_batches_tracked"])
def test_operands_on_two_devices(target, name):
    bn = norm(target)
    operands = operands_of(bn, target)
    operands[name] = elsewhere(operands[name])
    with rejected(ValueError, name, str(operands[name].device), target.device, modules=[bn]):
        cudnnfuse.batch_norm_act(**operands)


def test_cumulative_average_needs_the_counter(target):
    bn = norm(target)
    operands = operands_of(bn, target) | {"momentum": None, "num_batches_tracked": None}
    with rejected(ValueError, "momentum", "num_batches_tracked", modules=[bn]):
        cudnnfuse.batch_norm_act(**operands)


def test_eval_mode_needs_the_buffers(target):
    with rejected(ValueError, "running_mean", "eval"):
        cudnnfuse.batch_norm_act(sample(target), None, None)


@pytest.mark.parametrize("shape", [(1, 16), (1, 16, 1), (1, 16, 1, 1), (1, 16, 1, 1, 1)], ids=str)
def test_one_value_per_channel_in_training(target, shape):
    bn = norm(target, shape)
    with rejected(ValueError, "input", str(shape), modules=[bn]):
        cudnnfuse.apply_bn(bn, sample(target, shape))


def test_a_bad_second_norm_leaves_the_first_alone(target):
    bn, narrow = norm(target), norm(target, (4, 8, 5, 3))
    input, residual = samples(target, 2)
    with rejected(ValueError, "residual_bn", "8", "16", modules=[bn, narrow]):
        cudnnfuse.apply_bn(bn, input, residual=residual, residual_bn=narrow)
    with rejected(ValueError, "residual_bn", "residual=None", modules=[bn, narrow]):
        cudnnfuse.apply_bn(bn, input, residual_bn=narrow)


def test_modules_of_the_wrong_kind(target):
    with rejected(TypeError, "bn", "GroupNorm"):
        cudnnfuse.apply_bn(nn.GroupNorm(4, 16), sample(target))
    with rejected(TypeError, "bn", "InstanceNorm2d"):
        cudnnfuse.BatchNormAct(nn.InstanceNorm2d(16))
    with rejected(ValueError, "activation", "'softmax'"):
        cudnnfuse.BatchNormAct(norm(target), "softmax")
    bn = norm(target, (4, 16))
    with rejected(ValueError, "4D", modules=[bn]):
        cudnnfuse.apply_bn(bn, sample(target))


def test_stages(target):
    bn, input = norm(target), sample(target)
    vector = torch.ones(16, device=target.device)
    buffers = bn.running_mean, bn.running_var
    with rejected(TypeError, "input", "int64"):
        cudnnfuse.bn_stats(input.long())
    with rejected(ValueError, "sq_sum", "15", "16"):
        cudnnfuse.BatchStats.from_sums(vector, vector[1:], 60)
    with rejected(ValueError, "count", "-1"):
        cudnnfuse.BatchStats.from_sums(vector, vector, -1)
    with rejected(ValueError, "running_mean", "15", "16", modules=[bn]):
        cudnnfuse.bn_finalize(cudnnfuse.BatchStats(vector[1:], vector[1:], 60), *buffers)
    with rejected(ValueError, "count=1", modules=[bn]):
        cudnnfuse.bn_finalize(cudnnfuse.BatchStats(vector, vector, 1), *buffers)
    with rejected(ValueError, "scale", "15", "16"):
        cudnnfuse.scale_bias_add_relu(input, vector[1:], vector)
    with rejected(ValueError, "residual_mean", "15", "16"):
        cudnnfuse.scale_bias_add_relu(input, vector, None, residual=input, residual_mean=vector[1:])
    with rejected(ValueError, "residual_scale", "need a residual"):
        cudnnfuse.scale_bias_add_relu(input, vector, vector, residual_scale=vector)


@pytest.mark.parametrize(
    ("filters", "residual_shape", "words"),
    [(8, (4, 8, 5, 3), ["bn.weight", "8", "16"]), (16, (4, 16, 3, 1), ["residual", "3, 1"])],
    ids=["norm", "residual"],
)
def test_resnet_unit_checks_before_it_convolves(target, filters, residual_shape, words):
    conv, bn = nn.Conv2d(16, filters, 1).to(target.device, torch.bfloat16), norm(target)
    with rejected(ValueError, *words, modules=[bn]):
        cudnnfuse.resnet_unit(conv, bn, sample(target), residual=sample(target, residual_shape))


def test_plans_and_settings(target):
    with rejected(ValueError, "op", "'layer_norm'"):
        cudnnfuse.plan_for(sample(target), op="layer_norm")
    with rejected(ValueError, "direction", "'sideways'"):
        cudnnfuse.plan_for(sample(target), direction="sideways")
    with rejected(ValueError, "'triton'", "'cudnn'"), cudnnfuse.use_backend("triton"):
        pass
