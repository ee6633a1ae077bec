"""`status` counts what each region has done, and says why its last call was not replayed."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from cudnnfuse._rewrite.replay import memory, replayer, sampling, saved, tally

from .loops import STEPS, always, batch, loss_of, network, plain_step, smooth
from .test_failed_captures import on_first_call, raising


def trained(net, steps=STEPS):
    for _ in range(steps):
        plain_step(net)
    return net


def only_region(net):
    (region,) = cudnnfuse.status(net).regions
    return region


def test_a_steady_loop(device, launches):
    net = always(network(device))
    assert "Nothing has been traced" in str(cudnnfuse.status(net))
    assert only_region(trained(net, 1))[2:] == (1, 1, 0, 0, 0, tally.WARMING_UP)
    region = only_region(trained(net, STEPS - 1))
    replays = STEPS - replayer.PATIENCE
    assert region[:6] == ("Net.forward", "", 1, STEPS, 1, replays)
    assert len(launches) == 2 * replays
    assert not region.why_not_replayed
    assert (region.pool_bytes > 0) == (device == "cuda")  # The emulator reserves no blocks.
    assert cudnnfuse.status(net).pool_bytes == region.pool_bytes
    assert str(cudnnfuse.status(net)).split()[-1] == "replayed"

    net.eval()(batch(net))
    assert only_region(net)[2:6] == (2, STEPS + 1, 1, replays)
    assert only_region(net).why_not_replayed == tally.WARMING_UP
    assert not only_region(trained(net.train(), 1)).why_not_replayed


def test_the_state_of_the_last_call(device):
    net = trained(always(network(device)))
    with saved_tensors_hooks(lambda x: x, lambda x: x):
        plain_step(net)
    assert "hooks on saved tensors" in only_region(net).why_not_replayed
    with torch.autograd.set_detect_anomaly(True):
        plain_step(net)
    assert "anomaly" in only_region(net).why_not_replayed
    first = loss_of(net(batch(net)))
    assert not only_region(net).why_not_replayed
    (first + loss_of(net(batch(net)))).backward()
    assert only_region(net).why_not_replayed == tally.IN_USE


def test_addresses_that_keep_changing(device):
    net, kept = always(network(device)), []
    for _ in range(STEPS):
        kept.append(net.a.running_mean)
        net.a.running_mean = kept[-1].clone()
        plain_step(net)
    assert only_region(net).why_not_replayed == tally.UNSTEADY


def test_no_gain_and_no_memory(device, monkeypatch):
    monkeypatch.setattr(sampling.Timing, "host_share", lambda sample: 0.1)
    net = network(device, lambda n, x: smooth(n, x).sin().cos())
    assert only_region(trained(cudnnfuse.fuse(net))).why_not_replayed == tally.GPU_BOUND
    monkeypatch.setitem(memory._peaks, net.conv.weight.device, 1 << 41)
    assert only_region(trained(always(net))).why_not_replayed == tally.NO_MEMORY


def test_a_failed_capture(device, monkeypatch):
    on_first_call(monkeypatch, saved.SavedTensors, "_pack", raising(RuntimeError))
    region = only_region(trained(always(network(device))))
    assert (region.captures, region.why_not_replayed) == (0, "its capture failed: planted")


@pytest.mark.parametrize(
    ("wrap", "body", "reason"),
    [
        (partial(cudnnfuse.fuse, replay=False), smooth, tally.TURNED_OFF),
        (cudnnfuse.fuse, lambda n, x: n.a(x).relu(), tally.TOO_SHORT),
        (always, lambda n, x: n.a(x).as_strided((2,), (1,)), "`as_strided` depends on"),
    ],
)
def test_regions_that_are_never_replayed(device, wrap, body, reason):
    assert reason in only_region(trained(wrap(network(device, body)), 1)).why_not_replayed


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm1d(3)

    def forward(self, x):
        y = self.bn(x).relu()
        assert y.sum() > 0
        return self.bn(y)


def test_each_region_has_a_row_under_its_module_s_name():
    model = nn.ModuleDict({"[red]": cudnnfuse.fuse(Checked())})
    model["[red]"](torch.randn(4, 3))
    first, second = cudnnfuse.status(model).regions
    assert (first.name, second.name) == ("[red].forward",) * 2
    assert "branch on a tensor" in first.ending and not second.ending
    assert "not one NVIDIA GPU" in second.why_not_replayed


def test_a_model_that_does_not_run_fused():
    net = cudnnfuse.fuse(network("cpu"))
    assert "not fused" in str(cudnnfuse.status(copy.deepcopy(net)))
    with pytest.warns(UserWarning, match="unfused"), FlopCounterMode(display=False):
        net(batch(net))
    assert cudnnfuse.status(net).notes == (
        "A call ran unfused: global module hooks are registered.",
    )
    with pytest.raises(TypeError, match="must be a torch"):
        cudnnfuse.status(net.state_dict())
