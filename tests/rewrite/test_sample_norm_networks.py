"""Networks with group and instance norms are captured whole, and can be replayed whole."""

import gc
import operator
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._rewrite import replay
from cudnnfuse._rewrite.capture import fusion, tracer

from .replay import emulator
from .sample_norm_networks import (
    Autoencoder,
    DiffusionUNet,
    GroupNorm32,
    VolumeResNet,
    VolumeUNet,
)
from .twins import CHANNELS, Twins, assert_close, assert_ran_on, patterns_of, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*runs unfused")

IMAGE, VOLUME = (2, 3, 8, 8), (2, 2, 4, 4, 4)


def denoise(net, x):
    return net(x, torch.tensor([3, 40], device=x.device)).sample


def reconstruct(net, x):
    mean, log_variance = net.encode(x)
    return net.decode(mean + log_variance.exp()).sample


def call(net, x):
    return net(x)


# The network, its input, how a script calls it, and the functions that are regions.
NETWORKS = {
    "diffusion": (DiffusionUNet, IMAGE, denoise, ["forward"]),
    "modulated": (
        partial(DiffusionUNet, "modulate", GroupNorm32),
        IMAGE,
        lambda net, x: net(x, 7).sample,
        ["forward"],
    ),
    "autoencoder": (Autoencoder, IMAGE, lambda net, x: net(x).sample, ["forward"]),
    "encode and decode": (Autoencoder, IMAGE, reconstruct, ["encode", "decode"]),
    "volume U-Net": (VolumeUNet, VOLUME, call, ["forward"]),
    "volume ResNet": (VolumeResNet, VOLUME, call, ["forward"]),
}


class Script(nn.Module):
    """Stands for the training script, which is outside the fused network."""

    def __init__(self, net, run):
        super().__init__()
        self.net, self.run = net, run

    def forward(self, x):
        return self.run(self.net, x)


def twins_of(net, run):
    return Twins(Script(net, run), lambda script: (cudnnfuse.fuse(script.net), script)[1])


@pytest.mark.filterwarnings("error:.*runs unfused")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_region_with_no_cut(name, device, captures, monkeypatch):
    def finish(self, module, real=fusion.Fusion.finish):
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":
                emulator.install(patch)
            of_replay.append((replay.obstacle(module.graph), replay.eager_nodes(module.graph)))
        return real(self, module)

    of_replay = []
    monkeypatch.setattr(fusion.Fusion, "finish", finish)
    make, shape, run, functions = NETWORKS[name]
    net = make().to(device)
    plans = twins_of(net, run).check(sample(shape, device, channels_last=False))
    assert_ran_on(device, plans)
    kinds = nn.GroupNorm, nn.InstanceNorm3d
    words = [
        word for plan in plans if plan.direction == "forward" for word in plan.pattern.split("+")
    ]
    assert words.count("gn") + words.count("in") == sum(isinstance(x, kinds) for x in net.modules())
    assert captures == [(f"{type(net).__name__}.{each}", "") for each in functions]
    # An encoder returns its mean as half of a tensor, which is sliced outside the CUDA graph.
    cuts = {node.target for _, eager in of_replay for node in eager}
    assert cuts <= ({"chunk", operator.getitem} if functions[1:] else set())
    assert [obstacle for obstacle, _ in of_replay] == [""] * len(functions)


@pytest.mark.parametrize("name", ["diffusion", "volume U-Net"])
def test_checkpointed_blocks_stay_in_the_region(name, device, captures):
    make, shape, run, _ = NETWORKS[name]
    net = make().to(device)
    net.checkpointed = True
    twins_of(net, run).check(sample(shape, device, channels_last=False))
    assert captures == [(f"{type(net).__name__}.forward", "")]


class Looping(nn.Module):
    def __init__(self, norm, passes):
        super().__init__()
        self.block, self.passes = nn.Sequential(norm, nn.Tanh()), passes

    def forward(self, x):
        for _ in range(self.passes):
            x = x - 0.1 * self.block(x)
        return x


@pytest.mark.parametrize(
    "norm", [partial(nn.GroupNorm, 2), partial(GroupNorm32, 2), nn.InstanceNorm2d]
)
def test_a_sampler_s_loop_is_not_unrolled(norm, captures, monkeypatch):
    monkeypatch.setattr(tracer, "MAX_CALLS_OF_A_NORM", 3)
    for passes, region in (3, "Looping.forward"), (4, "Sequential.forward"):
        Twins(Looping(norm(CHANNELS), passes)).check(sample())
        assert captures[-1] == (region, "")
    assert len(captures) == 3
    assert "again and again" in captures[1][1]


@pytest.mark.parametrize(("affine", "tracks"), [(True, False), (False, True), (True, True)])
def test_a_lazy_instance_norm_is_captured_once_it_has_a_size(affine, tracks, captures):
    model, stock = (
        nn.Sequential(nn.LazyInstanceNorm2d(affine=affine, track_running_stats=tracks), nn.ReLU())
        for _ in range(2)
    )
    cudnnfuse.fuse(model)
    for x in sample(), sample():
        assert_close(model(x), stock(x))
    assert type(model[0]) is nn.InstanceNorm2d
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert captures[-1] == ("Sequential.forward", "")


@pytest.mark.parametrize("is_functional", [False, True])
def test_a_norm_that_the_first_call_skips_is_captured_later(is_functional, captures):
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = None if is_functional else nn.GroupNorm(2, CHANNELS)

        def forward(self, x, has_image):
            if not has_image:
                return x * 2
            return (F.group_norm(x, 2) if is_functional else self.norm(x)).relu()

    net = cudnnfuse.fuse(Optional())
    for has_image in False, True, True:
        net(sample(), has_image)
    assert captures[-1] == ("Optional.forward", "")


def without_norms():
    return nn.Sequential(nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.Identity()), nn.ReLU())


def test_a_model_with_no_norm_is_left_alone_after_its_first_call(monkeypatch):
    twins, seen = Twins(without_norms()), []
    with pytest.warns(UserWarning, match="looks for batch, group and instance norms") as caught:
        twins.check(sample())
    assert caught[0].filename.endswith("twins.py")
    monkeypatch.setattr(fusion.Member, "enter", lambda *_: pytest.fail("the call was watched"))
    twins.model.register_forward_hook(lambda *_: seen.append("hook"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twins.check(sample())
        twins.model.forward(sample())
    assert seen == ["hook"]


@pytest.mark.parametrize(
    "change",
    [
        lambda inner, norm: inner.append(norm),
        lambda inner, norm: inner.insert(1, norm),
        lambda inner, norm: setattr(inner, "1", norm),
        lambda inner, norm: inner._modules.update({"1": nn.Sequential(norm)}),
    ],
)
def test_a_model_with_no_norm_may_gain_one(change):
    model = cudnnfuse.fuse(without_norms())
    assert patterns_of(model, sample()) == patterns_of(model, sample()) == {}
    change(model[0], nn.BatchNorm2d(CHANNELS))
    assert patterns_of(model, sample()) == {"bn+relu": 1}


def test_a_model_that_is_left_alone_keeps_no_child_alive():
    model = cudnnfuse.fuse(without_norms())
    model(sample())
    convolution = weakref.ref(model[0][0])
    del model[0]
    gc.collect()
    assert convolution() is None
    assert model(sample()).min() == 0
