"""An add before a norm, as in a pre-activation ResNet: what is fused, and what not."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cudnnfuse
from cudnnfuse._warmup import manifest

from .test_patterns import ADDS, check
from .twins import CHANNELS, Net, Twins, assert_close, assert_same_state, patterns, sample


def preactivated(n, x):
    x = x + n.conv(x)
    y = F.relu(n.a(x))
    x = x + y * y.sin()
    x = x + F.silu(n.b(x)).sin()
    return n.c(x)


PREACTIVATED = {"add+bn+relu": 1, "add+bn+silu": 1, "add+bn": 1}


def test_every_spelling_of_the_add():
    check(lambda n, x: [n.a(add(x.sin(), x)) for add in ADDS], {"add+bn": len(ADDS)})


@pytest.mark.parametrize(("training", "channels_last"), [(True, True), (False, False)], ids=str)
def test_on_each_backend_as_the_sizes_change(target, training, channels_last):
    twins = Twins(Net(preactivated).train(training).to(target.device))
    for batch in (4, 5):
        x = sample((batch, CHANNELS, 6, 5), target.device, channels_last=channels_last)
        plans = twins.check(x)
        target.assert_ran(plans)
        assert patterns(plans) == PREACTIVATED
        assert patterns(plans, "backward") == {"add+bn+relu": 1, "add+bn+silu": 1, "bn": 1}


def addend_is_changed_between(n, x):
    total = (y := x + 1) + x
    y.mul_(2)
    return n.a(total), y


def added_into_what_is_returned(n, x):
    alias = (y := x + 1)[:, :2]
    y += x
    return n.a(y), alias


def normalised_without_gradients(n, x):
    total = x + x.sin()
    with torch.no_grad():
        y = n.a(total)
    return y, total.sin()


def test_the_norm_need_not_be_the_first_reader_of_the_sum():
    check(lambda n, x: ((y := x + x.sin()).cos(), n.a(y)), {"add+bn": 1})


def buffer_is_read_before_the_norm(n, x):
    total = x + x.sin()
    return total.cos(), n.a.running_mean * 1, n.a(total)


def weight_is_made_after_the_first_reader(n, x):
    total = x + x.sin()
    weight = total.cos().sum((0, 2, 3))
    return torch.nn.functional.batch_norm(total, None, None, weight, training=True)


@pytest.mark.parametrize(
    "body",
    [
        addend_is_changed_between,
        added_into_what_is_returned,
        normalised_without_gradients,
        pytest.param(lambda n, x: (y := x + x.sin(), n.a(y)), id="returned"),
        buffer_is_read_before_the_norm,
        weight_is_made_after_the_first_reader,
        pytest.param(lambda n, x: n.a(x + x[:1]), id="broadcast"),
        pytest.param(lambda n, x: n.a(x + x.contiguous()), id="mixed formats"),
        pytest.param(lambda n, x: (n.a(y := x.detach() + x.detach()), y * 2), id="no gradient"),
    ],
)
def test_other_sums_stay_apart(body):
    check(body, {"bn": 1})


def test_a_result_that_gets_no_gradient():
    twins, x = Twins(Net(lambda n, x: (n.a(y := n.conv(x) + x), y.sin()))), sample()
    for index in (1, 0):
        with cudnnfuse.record() as plans:
            twins.model(x)[index].sin().sum().backward()
        twins.stock(x.double())[index].sin().sum().backward()
        assert patterns(plans) == {"add+bn": 1}
        assert_same_state(*twins)


def test_second_derivatives_and_batched_gradients():
    twins, x, found = Twins(Net(preactivated).double()), sample(dtype=torch.float64), []
    seeds = torch.randn(2, *x.shape, dtype=torch.float64)
    with cudnnfuse.record() as plans:
        for net in twins:
            output = net(leaf := x.clone().requires_grad_())
            batched = torch.autograd.grad(output, leaf, seeds, True, is_grads_batched=True)
            (grad,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
            grad.square().sum().backward()
            found.append((*batched, grad, leaf.grad))
    assert patterns(plans) == PREACTIVATED
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)
    assert_same_state(*twins)


def test_a_recomputation_under_a_dispatch_mode_saves_the_same():
    twins, x = Twins(Net(preactivated)), sample()
    output = checkpoint(twins.model, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        output.sin().sum().backward()
    twins.stock(x.double()).sin().sum().backward()
    assert_same_state(*twins)


def test_explain_and_warmup(tmp_path):
    net, x, path = Net(preactivated), sample(), tmp_path / "manifest.toml"
    assert [row.pattern for row in cudnnfuse.explain(net, x).rows] == list(PREACTIVATED)
    plans = cudnnfuse.warmup(net, x)
    cudnnfuse.save_manifest(plans, path)
    assert set(manifest.read_manifest(path, x.device)) == {plan._problem for plan in plans}
