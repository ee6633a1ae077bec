"""Around and between regions, a program does what Python says that it does."""

import contextlib
import functools
import inspect
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn

import cudnnfuse

from .twins import (
    BLOCK,
    CHANNELS,
    Net,
    Twins,
    assert_close,
    assert_same_state,
    block,
    patterns,
    patterns_of,
    sample,
)

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused")


def modes():
    torch.autocast_increment_nesting()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")),
        torch.autocast_decrement_nesting(),
    )


def in_two_blocks(m):
    with torch.no_grad(), torch.autocast(m.device.type, torch.float16):
        return torch.linalg.cholesky(m)


def in_inference_mode(m):
    with torch.inference_mode():
        return torch.linalg.cholesky(m)


@pytest.mark.parametrize(
    "factor",
    [
        in_two_blocks,
        in_inference_mode,
        torch.no_grad()(lambda m: torch.linalg.cholesky(m)),
        torch.inference_mode()(lambda m: torch.linalg.cholesky(m)),
    ],
    ids=["blocks", "inference", "decorator", "inference decorator"],
)
def test_an_error_inside_a_block_leaves_its_modes(device, factor):
    net = cudnnfuse.fuse(Net(lambda n, x, m: (block(n, x), factor(m))).to(device))
    x, m, before = sample(device=device), torch.eye(3, device=device), modes()
    assert patterns_of(net, x, m) == BLOCK
    with pytest.raises(torch.linalg.LinAlgError):
        net(x, -m)
    assert modes() == before
    assert patterns_of(net, x, m) == BLOCK


def catching(m):
    try:
        return torch.linalg.cholesky(m)
    except torch.linalg.LinAlgError:
        return m * 2


def catching_around_a_block(m):
    try:
        with torch.no_grad():
            return torch.linalg.cholesky(m)
    except RuntimeError:
        return m * 2


def suppressing(m):
    with contextlib.suppress(RuntimeError):
        m = torch.linalg.cholesky(m)
    return m * 2


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except RuntimeError as error:
        del error


def in_a_generator_s_block(m):
    with forgiving():
        m = torch.linalg.cholesky(m)
    return m * 2


def catching_in_place(n, x, m):
    y = torch.relu(n.a(x))
    y = torch.relu(n.b(n.conv(y)) + x)
    try:
        m = torch.linalg.cholesky(m)
    except RuntimeError:
        m = m * 2
    return y, m


def then(handler):
    return pytest.param(lambda n, x, m: (block(n, x), handler(m)), id=handler.__name__)


@pytest.mark.parametrize(
    "body",
    [
        *map(then, (catching, catching_around_a_block, suppressing, in_a_generator_s_block)),
        catching_in_place,
    ],
)
def test_errors_are_caught_where_the_program_catches_them(device, body):
    twins, m = Twins(Net(body).to(device)), torch.eye(3, device=device)
    for matrix in (m, -m, m):
        assert patterns(twins.check(sample(device=device), matrix)) == BLOCK


def test_a_finally_block_runs():
    def body(n, x, m):
        y = block(n, x)
        try:
            return y, torch.linalg.cholesky(m)
        finally:
            n.tries += 1

    net = cudnnfuse.fuse(Net(body))
    net.tries = 0
    net(sample(), torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        net(sample(), -torch.eye(2))
    assert net.tries == 2


def asserts_first(n, x):
    assert x.isfinite().all(), "bad batch"
    return torch.relu(n.b(n.conv(torch.relu(n.a(x)))) + x)


def asserts_between(n, x):
    y = torch.relu(n.a(x))
    assert x.isfinite().all(), "bad batch"
    return torch.relu(n.b(n.conv(y)) + x)


@pytest.mark.parametrize("body", [asserts_first, asserts_between])
def test_an_assert_raises_on_the_host_and_the_loop_goes_on(device, body):
    # Compiled from source here, since pytest rewrites the asserts of a test module.
    scope = {"torch": torch}
    exec(inspect.getsource(body), scope)
    twins = Twins(Net(scope[body.__name__]).to(device))
    assert patterns(twins.check(sample(device=device))) == BLOCK
    for net in twins:
        with pytest.raises(AssertionError, match="bad batch"):
            net(sample(device=device).to(net.conv.weight.dtype) / 0)
        net.a.reset_running_stats()
    assert patterns(twins.check(sample(device=device))) == BLOCK


def shuffled():
    order = [0, 1, 2, 3]
    random.shuffle(order)
    return order[:2]


own_generator = random.Random()

CHOICES = {
    "sample": lambda: random.sample(range(4), 2),
    "choice": lambda: [random.choice([0, 1, 2, 3])],
    "choices": lambda: random.choices(range(4), k=2),
    "randint": lambda: [random.randint(0, 3)],
    "threshold": lambda: [at for at in range(4) if random.random() < 0.6] or [0],
    "shuffle": shuffled,
    "own generator": lambda: own_generator.sample(range(4), 2),
    "numpy": lambda: [int(at) for at in np.random.permutation(4)[:2]],
}


@pytest.mark.parametrize("choose", CHOICES)
def test_random_choices_are_python_s(choose):
    def body(n, x):
        for index in CHOICES[choose]():
            x = n.units[index](x)
        return x

    units = (nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU()) for _ in range(4))
    twins = Twins(Net(body, units=nn.ModuleList(units)))
    batches, outputs = [sample() for _ in range(6)], []
    for net in twins:
        random.seed(0), own_generator.seed(0), np.random.seed(0)
        with cudnnfuse.record() as plans:
            outputs.append([net(x.to(net.conv.weight.dtype)) for x in batches])
        assert set(patterns(plans)) == ({"bn+relu"} if net is twins.model else set())
    for ours, theirs in zip(*outputs, strict=True):
        assert_close(ours, theirs)
    assert_same_state(*twins)


def test_logging_happens_at_every_step_and_costs_no_pattern(caplog, capsys):
    def body(n, x):
        print("in", x.shape[0])
        y = torch.relu(n.a(x))
        logging.getLogger("net").warning("mean %.1f", y.mean().item())
        return torch.relu(n.b(n.conv(y)) + x)

    net = cudnnfuse.fuse(Net(body))
    assert [patterns_of(net, sample()) for _ in range(3)] == [BLOCK] * 3
    assert capsys.readouterr().out == "in 4\n" * 3
    assert sum(record.name == "net" for record in caplog.records) == 3


class ReversesByASetting(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -ReversesByASetting.strength * grad


def test_a_function_s_backward_runs_when_backward_does(monkeypatch):
    twins, x = Twins(Net(lambda n, x: ReversesByASetting.apply(block(n, x)))), sample()
    for net in twins:
        monkeypatch.setattr(ReversesByASetting, "strength", 1.0)
        loss = net(x.to(net.conv.weight.dtype)).sin().sum()
        monkeypatch.setattr(ReversesByASetting, "strength", 3.0)
        loss.backward()
    assert_same_state(*twins)
    assert patterns_of(twins.model, x) == BLOCK


class Enough(Exception):
    pass


def stop(module, inputs, output):
    raise Enough


@pytest.mark.parametrize("first_call", ["with the hook", "before it"])
@pytest.mark.parametrize("child", ["a", "conv", "b"])
def test_a_hook_that_stops_a_pass_costs_no_fusion_once_removed(first_call, child):
    twins, x = Twins(Net(block)), sample()
    if first_call == "before it":
        twins.check(x)
    for net in twins:
        with getattr(net, child).register_forward_hook(stop), pytest.raises(Enough):
            net(x.to(net.conv.weight.dtype))
    assert patterns(twins.check(x)) == BLOCK


def test_a_tensor_hook_runs_when_backward_does():
    def body(n, x):
        y = block(n, x)
        y.register_hook(lambda grad: -n.strength * grad)
        return y.sin()

    twins, x = Twins(Net(body)), sample()
    for net in twins:
        net.strength = 1.0
        loss = net(x.to(net.conv.weight.dtype)).sum()
        net.strength = 3.0
        loss.backward()
    assert_same_state(*twins)


def test_a_hook_can_append_to_its_default_argument():
    net, seen = cudnnfuse.fuse(Net(block)), []
    net.conv.register_forward_hook(lambda module, inputs, output, into=seen: into.append(output))
    assert patterns_of(net, sample())
    assert len(seen) == 1


def test_a_cached_function_is_called_once():
    projection = functools.lru_cache(lambda size: torch.randn(size))
    net, x = cudnnfuse.fuse(Net(lambda n, x: block(n, x) * projection(5))), sample()
    assert torch.equal(net(x), net(x))


def test_a_function_can_read_its_own_frame():
    def body(n, x):
        hidden = block(n, x)  # noqa: F841
        return eval("hidden * 2")

    assert patterns(Twins(Net(body)).check(sample())) == BLOCK


def test_lazy_modules_draw_their_own_weights():
    nets = [cudnnfuse.fuse(Net(block, conv=nn.LazyConv2d(CHANNELS, 1))) for _ in range(2)]
    x = sample()
    for net in nets:
        net(x)
    assert not torch.equal(*(net.conv.weight for net in nets))
    assert patterns_of(nets[0], x) == BLOCK


@pytest.mark.parametrize("query", ["is_compiling", "is_dynamo_compiling", "is_exporting"])
def test_a_model_that_asks_whether_it_is_traced_takes_its_eager_branch(query):
    is_traced = getattr(torch.compiler, query)
    twins = Twins(Net(lambda n, x: block(n, x) * (2 if is_traced() else 1)))
    assert patterns(twins.check(sample())) == BLOCK


def test_a_transformer_encoder_zeroes_its_padding_as_in_stock():
    def body(n, x, padding):
        return n.encoder(x.flatten(2).mT, src_key_padding_mask=padding), block(n, x)

    layer = nn.TransformerEncoderLayer(CHANNELS, 2, 16, batch_first=True)
    net, stock = Twins(Net(body, encoder=nn.TransformerEncoder(layer, 1)).eval())
    x, padding = sample(), (torch.arange(30) >= 20).repeat(4, 1)
    with torch.no_grad(), cudnnfuse.record() as plans:
        assert_close(net(x, padding)[0], stock(x.double(), padding)[0])
    assert patterns(plans) == BLOCK


def test_a_hook_with_always_call_runs_after_an_error():
    class Factor(nn.Module):
        def forward(self, m):
            return torch.linalg.cholesky(m)

    net = cudnnfuse.fuse(Net(lambda n, x, m: (n.factor(m), block(n, x)), factor=Factor()))
    seen = []
    net.factor.register_forward_hook(lambda *call: seen.append(call[-1]), always_call=True)
    assert patterns_of(net, sample(), torch.eye(2)) == BLOCK
    with pytest.raises(torch.linalg.LinAlgError):
        net(sample(), -torch.eye(2))
    assert [output is None for output in seen] == [False, True]


@pytest.mark.parametrize("choose", [min, max])
def test_min_and_max_of_an_int_and_a_float_keep_the_winner_s_type(choose):
    net = cudnnfuse.fuse(Net(lambda n, x, count, rate: (block(n, x), choose(count, rate))))
    for count, rate in [(2, 2.5), (3, 1.5), (4, 5.5), (5, 5.0), (True, 0.5), (True, 1.5)]:
        with cudnnfuse.record() as plans:
            _, chosen = net(sample(), count, rate)
        assert repr(chosen) == repr(choose(count, rate))
        assert patterns(plans) == BLOCK


@pytest.mark.parametrize("choose", [min, max])
def test_min_and_max_of_equal_tensors_send_the_gradient_to_the_first(choose):
    twins = Twins(Net(lambda n, x, p, q: choose(p, q) * block(n, x)))
    assert patterns(twins.check(sample(), torch.tensor(2.0), torch.tensor(2.0))) == BLOCK
