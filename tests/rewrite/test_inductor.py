"""`inductor=True` makes the same fusions, and gives Inductor the operations that are left."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse._rewrite import dynamo, inductor

from .blocks.networks import every_pattern, network
from .twins import CHANNELS, Net, Twins, assert_ran_on, patterns, sample

with_inductor = partial(cudnnfuse.fuse, inductor=True)


@pytest.fixture
def compiled(monkeypatch):
    """The names of the calls in each module that Inductor would get. They then run eagerly."""
    found = []

    def compiler(module):
        calls = [node.target for node in module.graph.nodes if node.op.startswith("call_")]
        found.append([getattr(target, "__name__", target) for target in calls])
        return module

    monkeypatch.setattr(dynamo, "inductor", lambda mode, options: compiler)
    return found


def test_the_plans_are_those_of_a_model_without_inductor(device, compiled):
    x = sample(device=device)
    plans = [
        Twins(network(every_pattern).to(device, memory_format=torch.channels_last), wrap).check(x)
        for wrap in (cudnnfuse.fuse, with_inductor)
    ]
    assert plans[0] == plans[1]
    assert {"dense_layer", "squeeze", "excite", "avg_pool"} <= {plan.op for plan in plans[1]}


def writes_inside_and_outside(n, x):
    y = n.conv(n.a(x))
    return y.mul_(2).sin().mul_(3).cos()


def changes_an_input_later(n, x):
    y = n.conv(n.a(x))
    z = (y + x).sin()
    return z, n.conv(z), y.mul_(2)


def switches_grad_mode(n, x):
    y = n.a(x).sin().cos()
    with torch.no_grad():
        z = y.sin().cos()
    return y * z


LEFTOVERS = {
    "between fused calls": (
        lambda n, x: n.b(n.conv(n.a(x).relu().sin() * x).cos()).relu(),
        [["sin", "mul"]],
    ),
    "views are no work": (lambda n, x: n.a(x).transpose(2, 3)[1:].sin(), []),
    "a random draw": (
        lambda n, x: F.dropout(n.a(x).sin().cos(), 0.5).cos().sin(),
        [["sin", "cos"], ["cos", "sin"]],
    ),
    "a random slope": (lambda n, x: F.rrelu(n.a(x).sin().cos(), training=True), [["sin", "cos"]]),
    "attention with dropout": (
        lambda n, x: F.scaled_dot_product_attention(n.a(x).sin().cos(), x, x, dropout_p=0.5),
        [["sin", "cos"]],
    ),
    "a write": (writes_inside_and_outside, [["sin", "mul_", "cos"]]),
    "a later write": (changes_an_input_later, []),
    "a switch of mode": (switches_grad_mode, [["sin", "cos"], ["sin", "cos"]]),
    "a checkpoint": (
        lambda n, x: checkpoint(lambda y: n.a(y).sin().cos(), x, use_reentrant=False),
        [],
    ),
}


@pytest.mark.parametrize("name", LEFTOVERS)
def test_what_inductor_gets(name, compiled):
    body, expected = LEFTOVERS[name]
    Twins(Net(body).double().eval(), with_inductor).check(sample(dtype=torch.float64))
    assert compiled == expected


def test_a_run_ends_once_its_parameters_fill_a_bucket(compiled, monkeypatch):
    monkeypatch.setattr(inductor, "MAX_PARAMETER_BYTES", 2 * 4 * 5 * 5)
    head = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(4)))
    Twins(Net(lambda n, x: n.head(n.a(x)), head=head), with_inductor).check(sample())
    assert compiled == [["linear", "linear"]] * 2


def test_compiled_code_runs_between_fused_calls(device):
    def body(n, x):
        y = n.a(x).relu()
        return n.b(n.conv(y).sin() * n.c.weight.view(CHANNELS, 1, 1) + y.cos()).relu()

    twins, x = Twins(Net(body).to(device), with_inductor), sample(device=device)
    twins.check(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        plans = twins.check(x)
    assert_ran_on(device, plans)
    assert patterns(plans) == {"bn+relu": 1, "add+bn+relu": 1}
    assert any("CompiledFunctionBackward" in event.name for event in profile.events())


@torch._dynamo.config.patch(recompile_limit=1)
def test_each_run_has_its_own_limit_of_compilations():
    net = with_inductor(Net(lambda n, x: (n.a(x).sin().cos(), n.b(x).cos().sin())))
    assert [x.grad_fn.name() for x in net(sample())] == ["CompiledFunctionBackward"] * 2


def test_a_capture_s_stand_ins_for_parameters_cause_no_new_compilation():
    function = inductor._on_plain_tensors(torch.compile(lambda x: x.sin(), backend="eager"))
    weight = nn.Parameter(torch.ones(3))
    function(weight)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(function(weight.data.requires_grad_()), weight.sin())


def test_one_result_can_be_differentiated_by_another():
    net = with_inductor(Net(lambda n, x: (features := n.a(x).sin().cos(), features.sin() * 2)))
    features, scores = net(sample())
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), features)[0], 2 * features.cos())


def test_a_head_that_the_loss_leaves_out_gets_no_gradient():
    """An optimiser would decay its weights if it got zeros."""

    def body(n, x):
        y = n.a(x)
        main, spare = n.main(y), n.spare(y)
        return main.sin(), spare.sin()

    net = with_inductor(Net(body, main=nn.Linear(5, 5), spare=nn.Linear(5, 5)))
    net(sample())[0].sum().backward()
    assert net.main.weight.grad is not None
    assert net.spare.weight.grad is None
