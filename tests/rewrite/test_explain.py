"""`explain` names every batch norm, and leaves no trace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rich.console import Console
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse

from .test_patterns import stem_and_blocks
from .twins import CHANNELS, Net, block, sample


def patterns_by_name(report):
    return {row.name: row.pattern for row in report.rows}


def test_each_norm_has_its_pattern_and_backend(target):
    net = Net(stem_and_blocks, stem=nn.BatchNorm2d(CHANNELS)).to(target.device)
    with cudnnfuse.record() as plans:
        report = cudnnfuse.explain(net, sample(device=target.device))
    target.assert_ran(plans)
    stem, both, last = [(x.pattern, x.backend, x.reason) for x in plans if x.op != "convolution"]
    assert report.rows == (("a", *both), ("b", *both), ("c", *last), ("stem", *stem))
    assert [stem[0], both[0], last[0]] == ["bn+relu+maxpool", "bn+bn+add+relu", "bn+add+relu"]
    assert (report.fused, report.total, report.notes) == (4, 4, ())


def test_rich_prints_the_words_that_print_does():
    report, console = cudnnfuse.explain(Net(block), sample()), Console(width=400)
    with console.capture() as captured:
        console.print(report)
    assert sorted(captured.get().split()) == sorted(str(report).split())


def test_it_changes_nothing(device):
    net = Net(lambda n, x: block(n, F.dropout(x.mul_(2))), settings={"momentum": None}).to(device)
    x = sample(device=device)
    generator = torch.cuda if device == "cuda" else torch
    buffers, before = list(net.buffers()), copy.deepcopy([x, *net.buffers()])
    random_state = generator.get_rng_state()
    assert cudnnfuse.explain(net, x).fused == 2
    assert torch.equal(generator.get_rng_state(), random_state)
    assert all(map(torch.equal, [x, *net.buffers()], before))
    assert all(a is b for a, b in zip(net.buffers(), buffers, strict=True))
    with cudnnfuse.record() as plans:
        net(x)
    assert plans == []


def test_buffers_survive_a_failing_model():
    def failing(n, x):
        n.a(x)
        raise KeyError("from the model")

    net = Net(failing)
    before = copy.deepcopy(list(net.buffers()))
    with pytest.raises(KeyError, match="from the model"):
        cudnnfuse.explain(net, sample())
    assert all(map(torch.equal, net.buffers(), before))


def test_it_says_why_a_norm_is_left_alone():
    net = Net(lambda n, x: n.b(n.a(x.transpose(1, 2)).contiguous()), rank=3)
    report = cudnnfuse.explain(net, sample((3, 5, CHANNELS), channels_last=False))
    transposed, bare, unused = report.rows
    assert (report.fused, report.total, bare.pattern) == (1, 3, "bn")
    assert "transposed" in transposed.reason
    assert "not called" in unused.reason
    assert str(report).count("left alone") == 2
    assert "1 of 3 norms" in str(report)


def test_it_says_that_a_gpu_would_run_channels_last():
    report = cudnnfuse.explain(Net(block), sample(channels_last=False))
    assert "On a GPU, fuse runs large feature maps channels-last" in report.notes[0]
    assert report.notes[0] in str(report)


def test_blocks_that_share_a_graph_are_told_apart():
    def with_a_graph_break(n, x):
        torch._dynamo.graph_break()
        return n.c(block(n, x))

    model = cudnnfuse.fuse(nn.Sequential(Net(with_a_graph_break), Net(with_a_graph_break)))
    own = {"a": "bn+relu", "b": "bn+add+relu", "c": "bn"}
    expected = {f"{index}.{name}": own[name] for index in range(2) for name in own}
    assert patterns_by_name(cudnnfuse.explain(model, sample())) == expected


def test_norms_that_are_unusual_to_find():
    def body(n, x):
        x = checkpoint(n.a, x, use_reentrant=False)
        x = cudnnfuse.apply_bn(n.b, n.b(x).relu(), activation="silu")
        return F.batch_norm(n.c(x).relu(), None, None, n.conv.bias, training=True)

    net = Net(body, c=nn.BatchNorm2d(CHANNELS, affine=False, track_running_stats=False))
    expected = {"a": "bn", "b": "bn+relu, bn+silu", "c": "bn+relu", "conv (bias)": "bn"}
    assert patterns_by_name(cudnnfuse.explain(net, sample())) == expected


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="lazy"):
        cudnnfuse.explain(nn.Sequential(nn.LazyBatchNorm2d()), sample())


def changed_between(n, x):
    y = n.a(x)
    x.mul_(2)
    return y.relu()


def read_twice(n, x):
    y = n.a(x)
    return y.sin() * y


STOPS = {
    "`conv2d` follows": lambda n, x: n.conv(n.a(x).relu()),
    "leaves the region": lambda n, x: n.a(x),
    "has 2 readers": read_twice,
    "`mul_` comes before `relu`": changed_between,
    "same shape and dtype": lambda n, x: (n.a(x) + x[:1]).relu(),
    "backward of `silu`": lambda n, x: F.silu(n.a(x.sin()) + x),
    "the max-pool is dilated": lambda n, x: F.max_pool2d(n.a(x), 2, dilation=2),
    "not fused after an add": lambda n, x: F.max_pool2d(n.a(x) + x, 2),
    "`group_norm` follows": lambda n, x: F.group_norm(n.a(x).relu(), 2),
    "`instance_norm` follows": lambda n, x: F.instance_norm(n.a(x).relu()),
    "`conv2d` and `add` follow": lambda n, x: n.conv(y := (n.a(x) + x).relu()) + y,
}


@pytest.mark.parametrize("why", STOPS)
def test_it_says_why_a_pattern_ends(why):
    report = cudnnfuse.explain(Net(STOPS[why]), sample())
    assert why in report.stops["a"]
    assert "ends because" in str(report)


def test_it_shows_the_regions_and_counts_bare_norms():
    def looping(n, x):
        for bn in (n.c,):
            x = bn(x).relu()
            x.sum().item()
        return x

    def body(n, x):
        y = n.a(x).relu()
        assert y.mean() > 0
        return looping(n, n.b(y))

    report = cudnnfuse.explain(Net(body), sample())
    assert (report.total, report.fused, report.bare) == (3, 3, 2)
    assert "1 with other operations, 2 bare" in str(report)
    assert report.stops["c"] == "it lies in no region"
    found = [(region.name, region.norms) for region in report.regions]
    assert found == [("Net.forward", 0), ("Net.body", 1), ("Net.body", 1), ("Net.looping", 0)]
    assert all("test_explain.py:" in region.ending for region in report.regions)
    assert "branch on a tensor" in report.regions[1].ending
    assert "item" in report.regions[2].ending


def test_group_and_instance_norms_can_be_bare():
    net = nn.Sequential(nn.GroupNorm(2, 8), nn.InstanceNorm2d(8), nn.GroupNorm(2, 8), nn.ReLU())
    report = cudnnfuse.explain(net, torch.randn(2, 8, 4, 4))
    assert (report.fused, report.bare) == (3, 2)


def test_a_network_that_traces_whole_is_one_region():
    (region,) = cudnnfuse.explain(Net(block), sample()).regions
    assert region == ("Net.forward", 2, "", "its tensors are on cpu, not one NVIDIA GPU", ())


def test_a_batch_that_forward_writes_to():
    def body(n, batch):
        batch["features"] = block(n, batch["images"])

    batch = {"images": sample()}
    assert cudnnfuse.explain(Net(body), batch).fused == 2
    assert list(batch) == ["images"]
