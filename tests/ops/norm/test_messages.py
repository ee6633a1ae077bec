"""The kernel that encodes and decodes a synchronised norm's messages gives torch's bits."""

import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cudnnfuse
from cudnnfuse._kernels import messages
from cudnnfuse._ops.norm import collectives
from cudnnfuse._ops.norm.collectives import TorchCodec
from cudnnfuse._planning import Settings
from cudnnfuse._runtime import Refusal
from cudnnfuse._runtime.cuda import compiler, driver
from cudnnfuse._runtime.store import CacheMiss
from cudnnfuse._warmup.warm import warm
from tests.api.device import captured, no_host_sync
from tests.api.operands import norm, sample
from tests.api.ranks import check_rank, synchronised
from tests.api.reference import assert_same_bits
from tests.support.backends import CUDA
from tests.support.bystanders import WatchesOps
from tests.support.fakes import problem
from tests.support.oracle import assert_rounded_once

EPS, GUARD = 1e-5, 64
ULP = torch.finfo(torch.float32).eps
SPECIAL = [0, 1e-13, 1e-9, 1e30, 3e38, math.inf, math.nan]
TORCH = TorchCodec()

ragged = pytest.mark.parametrize("channels", [1, 7, 257, 1030])


def device_of(target):
    return torch.empty(0, device=target.device).device


@pytest.fixture
def codec(kernels):
    """Its results lie between guard bytes, which are checked after the test."""
    storages = []

    def guarded(sizes, strides, dtype):
        size = math.prod(sizes) + 2 * GUARD
        storages.append(torch.full((size,), 7, dtype=dtype, device=kernels.device))
        return storages[-1].as_strided(sizes, strides, GUARD)

    codec = messages.KernelCodec(driver.gpu(device_of(kernels)))
    codec._empty = guarded
    yield codec
    assert storages
    for storage in storages:
        assert (storage[:GUARD] == 7).all() and (storage[-GUARD:] == 7).all()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_within_two_ulps(actual, exact, scale=None):
    scale = exact.abs() if scale is None else scale
    assert_rounded_once(actual, exact, scale=scale, noise=1.5 * ULP)


def random_moments(channels, count, device):
    variances = torch.randn(channels).mul(4).exp()
    return torch.stack([torch.full((channels,), count), torch.randn(channels), variances]).to(
        device
    )


@ragged
@pytest.mark.parametrize("ranks", [1, 3, 40])
def test_moments(kernels, codec, channels, ranks):
    parts = [random_moments(channels, 15.0 * rank + 1, kernels.device) for rank in range(ranks)]
    message = codec.encode_moments(parts[0], EPS)
    assert_same(message, TORCH.encode_moments(parts[0], EPS))
    count, mean, var = parts[0].double()
    assert_within_two_ulps(message, torch.cat([mean, (var + EPS) ** -0.5, count[:1]]))

    gathered = torch.cat([TORCH.encode_moments(part, EPS) for part in parts])
    moments, joint_count = codec.decode_moments(gathered, channels, EPS)
    assert_same((moments, joint_count), TORCH.decode_moments(gathered, channels, EPS))
    assert_same(moments[:, :2], torch.stack(parts)[:, :2])
    assert joint_count == sum(part[0, 0] for part in parts)
    invstds = gathered.view(ranks, -1)[:, channels:-1].double()
    assert_within_two_ulps(moments[:, 2], invstds**-2 - EPS, scale=invstds**-2)


@pytest.mark.parametrize("eps", [0.0, 1e-12, 1e-5, 1e-3, 0.1])
def test_constant_channels_special_values_and_an_empty_stock_rank(kernels, codec, eps):
    special = torch.tensor(SPECIAL, device=kernels.device)
    own = torch.stack([torch.full_like(special, 6), -special, special])
    message = codec.encode_moments(own, eps)
    assert_same(message, TORCH.encode_moments(own, eps))
    gathered = torch.cat([torch.zeros_like(message), message])
    moments, joint_count = codec.decode_moments(gathered, len(SPECIAL), eps)
    assert_same((moments, joint_count), TORCH.decode_moments(gathered, len(SPECIAL), eps))
    assert moments[0].isfinite().all() and joint_count == 6
    assert moments[1, 2, 0] == 0 and moments[1, 2, -1].isnan()


def test_the_joint_count_is_rounded_once(kernels, codec):
    gathered = torch.ones(5, 3, device=kernels.device)
    gathered[0, 2] = 2**24
    assert codec.decode_moments(gathered.view(-1), 1, EPS)[1].item() == 2**24 + 4


@ragged
@pytest.mark.parametrize("count", [45.0, 0.0])
def test_sums(kernels, codec, channels, count):
    sums = list(torch.randn(2, channels).to(kernels.device))
    sums[0][1:3], sums[1][3:4] = math.inf, math.nan
    statistics = torch.full((3, channels), math.nan, device=kernels.device)
    statistics[1] = torch.randn(channels).mul(3).exp()
    invstd = statistics.view(-1).view(torch.uint8), 4 * channels
    joint_count, exact_invstd = statistics.new_tensor(count), statistics[1].double()

    message = codec.encode_sums(sums, *invstd)
    assert_same(message, TORCH.encode_sums(sums, *invstd))
    assert_within_two_ulps(message, torch.cat([sums[1].double(), sums[0] / exact_invstd]))

    means = codec.decode_sums(message, *invstd, joint_count)
    assert_same(means, TORCH.decode_sums(message, *invstd, joint_count))
    plain, centred = message.double().chunk(2)
    assert_within_two_ulps(means, torch.stack([centred * exact_invstd, plain]) / count)


@pytest.mark.gpu
def test_a_cuda_graph_can_capture_it():
    codec, own = messages.kernel_codec(device_of(CUDA)), random_moments(7, 6.0, "cuda")

    def round_trip(codec):
        return codec.decode_moments(codec.encode_moments(own, EPS), 7, EPS)

    replay = captured(CUDA, partial(round_trip, codec))
    own.mul_(2)
    assert_same(replay(), round_trip(TORCH))


@pytest.fixture
def on_the_kernel(kernels, tmp_path, monkeypatch):
    """A group of one takes the synchronised path, where the torch operations would raise."""
    if kernels.device == "cpu":
        codec = messages.KernelCodec(driver.gpu(device_of(kernels)))
        monkeypatch.setattr(collectives, "kernel_codec", lambda device: codec)
    monkeypatch.setattr(collectives, "TorchCodec", mock.Mock(side_effect=AssertionError))
    monkeypatch.setattr("cudnnfuse._api.modules.process_group", lambda bn: dist.group.WORLD)
    backend = "nccl" if kernels.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield kernels
    dist.destroy_process_group()


SHAPE = 4, 5, 3, 2  # The reserve pads each vector of five channels.


def test_two_norms_in_one_op(on_the_kernel):
    for context in nullcontext, WatchesOps, partial(no_host_sync, on_the_kernel):
        check_rank(on_the_kernel, SHAPE[:1], SHAPE[1:], norms=({}, {"eps": 0.1}), context=context)


def test_a_count_that_a_hook_has_changed(on_the_kernel):
    bns = [synchronised(norm(on_the_kernel, SHAPE)) for _ in range(2)]
    input, residual, grad = (sample(on_the_kernel, SHAPE) for _ in range(3))

    def gradients(change):
        with torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.detach, lambda x: x if x.dim() else change(x)
        ):
            output = cudnnfuse.apply_bn(bns[0], input, residual=residual, residual_bn=bns[1])
        return torch.autograd.grad(output, (input, residual), grad)

    assert_same_bits(gradients(torch.Tensor.clone), gradients(torch.Tensor.double))
    with pytest.raises(RuntimeError, match="the count over all ranks has changed"):
        gradients(lambda count: count.new_empty(0))


@pytest.mark.parametrize(
    ("backend", "fields", "builds"),
    [
        ("auto", {"stage": "apply"}, True),
        ("auto", {"stage": "apply", "dtype": torch.float64}, False),
        ("torch", {"stage": "apply"}, False),
        ("auto", {"stage": "sums"}, False),
        ("auto", {}, False),
    ],
)
def test_the_warm_up_builds_it_for_the_problems_that_use_it(backend, fields, builds):
    with mock.patch.object(collectives, "kernel_codec") as build, cudnnfuse.use_backend(backend):
        warm(problem("backward", **fields))
    assert build.called == builds


@pytest.mark.parametrize("error", [Refusal, CacheMiss])
def test_torch_takes_over_if_it_cannot_be_built(error, monkeypatch):
    monkeypatch.setattr(collectives, "kernel_codec", messages.kernel_codec.__wrapped__)
    monkeypatch.setattr(driver, "gpu", mock.Mock(side_effect=error("no kernel")))
    monkeypatch.setattr(driver, "is_nvidia", lambda device: True)
    assert isinstance(collectives.codec_for(problem(), Settings()), TorchCodec)
    assert driver.gpu.called


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_100"])
def test_it_compiles_without_warnings(architecture):
    pytest.importorskip("cuda.bindings")
    assert "warning" not in compiler.compile_variant(messages.VARIANT, architecture).log
