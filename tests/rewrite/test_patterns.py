"""Which graphs the rewrite fuses, and which it must leave apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from .twins import BLOCK, CHANNELS, Net, Twins, block, patterns, sample


def check(body, expected, *inputs, **options):
    plans = Twins(Net(body, **options)).check(*inputs or [sample()])
    assert patterns(plans) == expected
    return plans


def statement_relu(y):
    y.relu_()
    return y


ACTIVATIONS = {
    "relu": [
        *(nn.ReLU(), nn.ReLU(inplace=True), F.relu, F.relu_, torch.relu, torch.relu_),
        *(lambda y: y.relu(), lambda y: y.relu_(), statement_relu, lambda y: torch.relu(input=y)),
    ],
    "relu6": [nn.ReLU6(), nn.ReLU6(inplace=True), F.relu6, lambda y: F.hardtanh_(y, 0, 6)],
    "leaky_relu": [nn.LeakyReLU(0.2), nn.LeakyReLU(0.3, True), F.leaky_relu, F.leaky_relu_],
    "silu": [nn.SiLU(), nn.SiLU(inplace=True), F.silu],
    "hardswish": [nn.Hardswish(), nn.Hardswish(inplace=True), F.hardswish],
    "gelu": [nn.GELU(), F.gelu],
    "gelu_tanh": [nn.GELU("tanh"), lambda y: F.gelu(y, approximate="tanh")],
    "mish": [nn.Mish(), nn.Mish(inplace=True), F.mish],
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_spelling_of_an_activation(name):
    spellings = ACTIVATIONS[name]
    check(lambda n, x: [act(n.a(x)) for act in spellings], {f"bn+{name}": len(spellings)})


def plus_equals(left, right):
    left += right
    return left


def statement_add(left, right):
    left.add_(right)
    return left


ADDS = [lambda a, b: a + b, torch.add, lambda a, b: a.add(other=b), plus_equals, statement_add]


@pytest.mark.parametrize(
    ("wiring", "pattern"),
    [
        (lambda n, x, add: add(n.a(x), x), "bn+add+relu"),
        (lambda n, x, add: add(n.conv(x), n.a(x)), "bn+add+relu"),
        (lambda n, x, add: add(n.a(x), n.b(n.conv(x))), "bn+bn+add+relu"),
    ],
    ids=["norm first", "norm second", "two norms"],
)
def test_every_spelling_of_an_add(wiring, pattern):
    check(lambda n, x: [wiring(n, x, add).relu() for add in ADDS], {pattern: len(ADDS)})


def test_functional_spellings():
    def body(n, x):
        a, b = n.a, n.b
        return (
            F.batch_norm(x, a.running_mean, a.running_var, a.weight, a.bias, True, 0.3).relu(),
            F.batch_norm(x, running_var=b.running_var, running_mean=b.running_mean).relu(),
            F.batch_norm(x, None, None, training=True, eps=1e-2).relu(),
            torch.batch_norm(
                x, b.weight, None, a.running_mean, a.running_var, True, 0.2, 1e-3, True
            ),
        )

    check(body, {"bn+relu": 3, "bn": 1})


def stem_and_blocks(n, x):
    x = F.max_pool2d(F.relu(n.stem(x)), 3, 2, 1)
    x = F.relu(n.a(n.conv(x)) + n.b(x))
    return F.relu(n.c(n.conv(x)) + x)


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])
def test_a_small_resnet_on_each_backend(target, channels_last, training):
    net = Net(stem_and_blocks, stem=nn.BatchNorm2d(CHANNELS)).train(training).to(target.device)
    plans = Twins(net).check(
        sample((4, CHANNELS, 9, 8), target.device, channels_last=channels_last)
    )
    target.assert_ran(plans)
    stem = "bn+relu+maxpool" if channels_last else "bn+relu"
    expected = {stem: 1, "bn+bn+add+relu": 1, "bn+add+relu": 1}
    assert patterns(plans) == patterns(plans, "backward") == expected
    assert added_in_backward(plans) == 1 + channels_last


@pytest.mark.parametrize(
    "shape", [(9, CHANNELS), (3, CHANNELS, 7), (2, CHANNELS, 3, 2, 4)], ids=str
)
def test_ranks(shape):
    x = sample(shape, channels_last=False)
    check(lambda n, x: F.silu(n.a(x) + x.sin()), {"bn+add+silu": 1}, x, rank=len(shape))


@pytest.mark.parametrize("settings", [{"affine": False}, {"track_running_stats": False}], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_absent_parameters_and_buffers(settings, training):
    assert patterns(Twins(Net(block, settings=settings).train(training)).check(sample())) == BLOCK


def test_calls_of_the_api_are_extended():
    def body(n, x):
        bare = cudnnfuse.apply_bn(n.a, x, activation=None)
        return F.relu(bare + n.b(x)), F.max_pool2d(cudnnfuse.apply_bn(n.c, x), 2)

    check(body, {"bn+bn+add+relu": 1, "bn+relu+maxpool": 1})


def value_used_twice(n, x):
    y = n.a(x)
    return y.relu(), y


def input_changed_between(n, x):
    y = n.a(x)
    x.mul_(2)
    return y.relu(), x


def input_changed_through_a_view(n, x):
    row = x[0]
    y = n.a(x)
    row[0] = 1.0
    return y.relu(), x


def buffer_read_between(n, x):
    y = n.a(x)
    updated = n.a.running_mean * 1
    return y.relu(), updated


def grad_mode_changed_between(n, x):
    with torch.no_grad():
        y = n.a(x)
    return y + x


def added_into_the_input(n, x):
    x += n.a(x * 2)
    return x


def added_into_a_shared_value(n, x):
    whole = x * 2
    part = whole[:]
    part += n.a(x)
    return whole * 1


def added_to_itself(n, x):
    y = n.a(x)
    return y + y


APART = [
    value_used_twice,
    buffer_read_between,
    grad_mode_changed_between,
    added_into_the_input,
    added_into_a_shared_value,
    added_to_itself,
    pytest.param(lambda n, x: n.a(x) + x[:1], id="broadcast residual"),
    pytest.param(lambda n, x: n.a(x[:1]) + x, id="broadcast norm"),
    pytest.param(lambda n, x: n.a(x) + 1.5, id="scalar"),
    pytest.param(lambda n, x: torch.add(n.a(x), x, alpha=2), id="alpha"),
    pytest.param(lambda n, x: (x.contiguous() + n.a(x)).view(-1), id="format of the left operand"),
    pytest.param(lambda n, x: n.a(x).sin(), id="sin"),
]


@pytest.mark.parametrize("body", APART)
def test_the_norm_stays_bare(body):
    check(body, {"bn": 1})


@pytest.mark.parametrize("body", [input_changed_between, input_changed_through_a_view])
def test_a_norm_is_not_moved_past_a_change_to_its_input(body):
    with torch.no_grad():
        check(body, {"bn": 1})


def residual_changed_later(n, x):
    return F.silu(n.a(x * 2) + x), x.mul_(3)


def output_changed_later(n, x):
    return F.leaky_relu(n.a(x) + x).mul_(3)


@pytest.mark.parametrize("body", [residual_changed_later, output_changed_later])
def test_backward_needs_nothing_that_the_model_changes_later(body):
    check(body, {"bn+add": 1}, sample(channels_last=False))


def test_a_promoting_add_keeps_its_dtype():
    net = cudnnfuse.fuse(Net(lambda n, x, wide: (n.a(x) + wide, plus_equals(n.b(x), wide))))
    with cudnnfuse.record() as plans:
        promoted, in_place = net(sample(dtype=torch.bfloat16), sample())
    assert (promoted.dtype, in_place.dtype) == (torch.float32, torch.bfloat16)
    assert patterns(plans) == {"bn": 2}


def test_one_norm_on_both_branches_updates_in_order():
    def body(n, x):
        first, second = n.a(x), n.a(n.conv(x))
        return (second + first).relu()

    check(body, {"bn": 1, "bn+add+relu": 1})


def test_one_norm_in_eval_beside_one_in_training():
    net = Net(lambda n, x: (n.a(x) + n.b(n.conv(x))).relu())
    net.b.eval()
    assert patterns(Twins(net).check(sample())) == {"bn+bn+add+relu": 1}


def test_a_transposed_sequence_is_left_alone():
    def body(n, x):
        return n.a(x.transpose(1, 2)).relu(), n.b(x.transpose(1, 2).contiguous()).relu()

    check(body, {"bn+relu": 1}, sample((3, 5, CHANNELS), channels_last=False), rank=3)


@pytest.mark.parametrize(
    ("pool", "pattern"),
    [
        (nn.MaxPool2d(2), "bn+relu+maxpool"),
        (nn.MaxPool2d((3, 2), (1, 2), (1, 0)), "bn+relu+maxpool"),
        (lambda y: torch.max_pool2d(y, [3], padding=[1]), "bn+relu+maxpool"),
        (nn.MaxPool2d(2, ceil_mode=True), "bn+relu, maxpool"),
        (nn.MaxPool2d(2, dilation=2), "bn+relu"),
        (lambda y: F.max_pool2d(y, 2, return_indices=True)[0], "bn+relu"),
    ],
    ids=["square", "uneven", "lists", "ceil_mode", "dilation", "indices"],
)
def test_max_pool(pool, pattern):
    check(lambda n, x: pool(n.a(x).relu()), dict.fromkeys(pattern.split(", "), 1))


def added_in_backward(plans):
    problems = [x._problem for x in plans if x.direction == "backward" and x.op != "convolution"]
    return sum(problem.two_gradients + problem.extra_outputs for problem in problems)


def changed_after_a_use(n, x):
    y = n.a(x)
    doubled = y * 2
    return doubled + y.mul_(3)


def changed_through_a_view(n, x):
    y = n.a(x)
    doubled = y * 2
    y[0].zero_()
    return doubled + y


def uses(*functions):
    def body(n, x):
        y = n.a(x).relu()
        return [function(y) for function in functions]

    return body


@pytest.mark.parametrize(
    ("body", "count"),
    [
        pytest.param(uses(torch.sin, torch.cos), 1, id="two uses"),
        pytest.param(uses(torch.sin, torch.cos, torch.tanh), 2, id="three uses"),
        pytest.param(uses(torch.sin, torch.cos, torch.tanh, torch.atan), 2, id="four uses"),
        pytest.param(uses(torch.argmax, torch.cos), 0, id="one use has no gradient"),
        pytest.param(uses(lambda y: y * y), 0, id="one use"),
        pytest.param(uses(torch.sin, torch.cos, lambda y: y), 0, id="also an output"),
        pytest.param(uses(torch.sin, torch.cos, lambda y: y[1:]), 0, id="a view is an output"),
        (changed_after_a_use, 0),
        (changed_through_a_view, 0),
    ],
)
def test_gradients_are_added_in_backward_only_where_no_one_can_tell(body, count):
    plans = Twins(Net(body)).check(sample())
    assert len(plans) == 2
    assert added_in_backward(plans) == count


def test_a_tensor_hook_sees_the_whole_gradient():
    def body(n, x):
        y = n.a(x).relu()
        y.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        return y.sin() + y.cos()

    check(body, {"bn+relu": 1})
