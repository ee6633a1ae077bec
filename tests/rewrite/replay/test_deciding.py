"""When a region is replayed, and what that takes from the GPU's memory."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite.replay import graphs, memory, replayer, sampling, shapes, tally

from .loops import STEPS, always, batch, compare_loop, loss_of, network, plain_step, smooth


@pytest.mark.parametrize(
    ("wrap", "graphs"),
    [
        (cudnnfuse.fuse, 2),
        (partial(cudnnfuse.fuse, replay=False), 0),
        (partial(cudnnfuse.fuse, group_casts=False), 2),
        (partial(always, group_casts=False), 2),
    ],
)
def test_the_switch(device, wrap, graphs, launches, monkeypatch):
    # A real timing would depend on what else runs on the GPU.
    monkeypatch.setattr(sampling.Timing, "host_share", lambda sample: 1.0)
    net = network(device, lambda n, x: smooth(n, x).sin().cos())
    assert compare_loop(net, plain_step, launches, wrap=wrap)[-1] == graphs


@pytest.mark.parametrize(("share", "graphs"), [(0.25, 0), (0.35, 2)])
def test_the_host_s_share_of_the_time_decides(device, share, graphs, launches, monkeypatch):
    monkeypatch.setattr(sampling.Timing, "host_share", lambda sample: share)
    net = network(device, lambda n, x: smooth(n, x).sin().cos())
    assert compare_loop(net, plain_step, launches, wrap=cudnnfuse.fuse)[-1] == graphs


def test_the_environment_overrules_it(device, launches, monkeypatch):
    monkeypatch.setenv("CUDNNFUSE_REPLAY", "0")
    assert compare_loop(network(device), plain_step, launches) == [0] * STEPS


def test_bad_settings_are_refused(monkeypatch):
    net = network("cpu")
    with pytest.raises(TypeError, match="replay must be True, False or None, got 1"):
        cudnnfuse.fuse(net, replay=1)
    monkeypatch.setenv("CUDNNFUSE_REPLAY", "off")
    with pytest.raises(ValueError, match="CUDNNFUSE_REPLAY must be 0 or 1, got 'off'"):
        cudnnfuse.fuse(net)
    assert "forward" not in vars(net)


OBSTACLES = {
    "": smooth,
    tally.CHECKPOINT: lambda n, x: checkpoint(smooth, n, x, use_reentrant=False),
    "`as_strided` depends on the storage behind a tensor": lambda n, x: smooth(n, x).as_strided(
        (2, 2), (1, 1)
    ),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_explain_says_what_stands_in_the_way(device, obstacle):
    net = network(device, OBSTACLES[obstacle])
    report = cudnnfuse.explain(net, batch(net))
    assert [region.replay_obstacle for region in report.regions] == [obstacle]
    assert (obstacle or "possible") in str(report)


def test_shapes_that_never_recur_capture_nothing(device, launches):
    def step(net, index):
        loss_of(net(batch(net, 2 + index))).backward()

    assert not any(compare_loop(network(device), step, launches, 20))


def live_graphs():
    gc.collect()
    return sum(type(each) is graphs.Graph for each in gc.get_objects())


def test_the_number_of_graphs_is_bounded(device, launches, monkeypatch):
    """Shapes that are no longer seen make room. Those in use are not pushed out."""
    monkeypatch.setattr(replayer, "MAX_INSTANCES", 3)
    monkeypatch.setattr(replayer, "PAUSE", 8)
    monkeypatch.setattr(shapes, "WINDOW", 40)
    before, net = live_graphs(), always(network(device))
    net(batch(net, 9))  # The first size has a trace of its own, and each trace has its own bound.

    def replayed(sizes, rounds):
        for _ in range(rounds):
            launches.clear()
            for size in sizes:
                loss_of(net(batch(net, size))).backward()
        assert live_graphs() - before <= 2 * replayer.MAX_INSTANCES
        return len(launches) // 2

    assert replayed(range(2, 7), 12) == 3
    assert replayed([7], 4) == 0
    assert replayed([7, 8], 32) == 2


def test_captures_that_never_pay_come_to_an_end(device, launches, monkeypatch):
    monkeypatch.setattr(replayer, "MAX_PATIENCE", 8)
    net = always(network(device).eval())
    with torch.no_grad():
        for _ in range(80):
            net(batch(net))
            if launches and launches.pop():
                captures = getattr(net, "captures", 0) + 1
                net.captures, net.b.running_mean = captures, net.b.running_mean.clone()
    assert net.captures == 3


def test_there_is_no_replay_without_room(device, launches, monkeypatch):
    monkeypatch.setitem(memory._peaks, network(device).conv.weight.device, 1 << 41)
    assert compare_loop(network(device), plain_step, launches) == [0] * STEPS


def through_data(net):
    for tensor in (*net.parameters(), *net.buffers()):
        tensor.data = tensor.data.double()


ENDS = {
    "unfuse": lambda nets: cudnnfuse.unfuse(nets[0]),
    "drop": list.clear,
    "convert": lambda nets: nets[0].double(),
    "convert through data": lambda nets: through_data(nets[0]),
    "convert, with the buffers kept": lambda nets: (list(nets[0].buffers()), nets[0].double()),
}


@pytest.mark.parametrize("end", ENDS)
def test_graphs_go_at_once_with_their_model(device, end):
    before, nets = live_graphs(), [always(network(device))]
    for _ in range(STEPS):
        loss = loss_of(nets[0](batch(nets[0])))
        loss.backward()
    assert live_graphs() == before + 2
    gc.disable()
    try:
        _kept = ENDS[end](nets)
        assert sum(type(each) is graphs.Graph for each in gc.get_objects()) == before
    finally:
        gc.enable()


def wide(channels, layers):
    units = [
        layer
        for _ in range(layers)
        for layer in (
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
        )
    ]
    return nn.Sequential(*units).to("cuda", memory_format=torch.channels_last)


def images(count, channels, side):
    return torch.randn(count, side, side, channels, device="cuda").movedim(-1, 1)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_region_that_keeps_the_gpu_busy_is_not_replayed(launches):
    net, x = cudnnfuse.fuse(wide(256, 6)), images(256, 256, 64)
    for _ in range(STEPS):
        for _ in range(1000):  # a backlog, which blocks the host's launches
            x[:32].mul_(1)
        net(x).sum().backward()
    assert not launches


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("largest", ["training", "validation"])
def test_a_job_that_fills_the_card_runs_to_its_end(largest, launches, monkeypatch):
    """It needs the card to itself."""
    # TF32 makes these large convolutions faster, and this test compares no values.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    gc.collect(), torch.cuda.empty_cache(), memory._peaks.clear()
    net, card = always(wide(32, 6)), torch.cuda.mem_get_info()[1]

    def train(count):
        net.train()(images(count, 32, 256)).mean().backward()

    @torch.no_grad()
    def validate(count):
        return net.eval()(images(count, 32, 256)).mean()

    def peak_of(run, count):
        torch.cuda.reset_peak_memory_stats()
        run(count)
        return torch.cuda.max_memory_allocated()

    def taking(share, run):
        """Ballast makes up the rest, since cuDNN's workspace does not grow with the batch."""
        count = int(64 * share * card / peak_of(run, 64))
        missing = max(int(share * card) - peak_of(run, count), 0)
        torch.cuda.empty_cache()

        def padded():
            _ballast = torch.empty(missing, dtype=torch.uint8, device="cuda")
            return run(count)

        return padded

    shares = (0.86, 0.3) if largest == "training" else (0.1, 0.86)
    training_step, validation_step = taking(shares[0], train), taking(shares[1], validate)
    always(cudnnfuse.unfuse(net))  # so that it has seen neither size
    memory._peaks.clear(), torch.cuda.reset_peak_memory_stats()
    for epoch in range(2):
        launches.clear()
        for _ in range(7):
            training_step()
        assert epoch or bool(launches) == (largest == "validation")
        assert all(validation_step().isfinite() for _ in range(5))
    assert torch.cuda.max_memory_allocated() > 0.85 * card
    memory._peaks.clear(), torch.cuda.reset_peak_memory_stats()
