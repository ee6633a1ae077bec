"""Which chains of concatenations become a dense block, and that each gives stock's results."""

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from cudnnfuse._api import dense_layer
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import RELU

from ..twins import Twins, assert_close, patterns, sample
from .networks import check, dense_block, fused_patterns, layer, network

DENSE, PLAIN = "cat+bn+silu", "bn+silu"


def nested(n, x):
    for at in range(2):
        x = torch.concat((x, layer(n, at, x)), dim=-3)
    return layer(n, 2, x)


def in_front(n, x):
    for at in range(2):
        x = torch.cat([layer(n, at, x), x], axis=1)
    return layer(n, 2, x)


def after_a_norm(n, x):
    return dense_block(n, F.silu(n.a(x)))


def two_features_at_once(n, x):
    first = layer(n, 1, torch.cat([x, x], 1))
    return layer(n, 3, torch.cat([x, x, first, first.sin()], 1))


def on_both_sides(n, x):
    x = torch.cat([x, layer(n, 0, x)], 1)
    return layer(n, 2, torch.cat([layer(n, 1, x), x], 1))


def features_are_returned(n, x):
    first = layer(n, 0, x)
    second = layer(n, 1, torch.cat([x, first], 1))
    return first, second, layer(n, 2, torch.cat([x, first, second], 1))


def a_concatenation_has_another_reader(n, x):
    joined = torch.cat([x, layer(n, 0, x)], 1)
    return layer(n, 1, joined) + n.grow[1](joined)


def a_concatenation_is_returned(n, x):
    joined = torch.cat([x, layer(n, 0, x)], 1)
    return layer(n, 1, joined), joined


def a_concatenation_is_changed(n, x):
    joined = torch.cat([x, layer(n, 0, x)], 1)
    joined[:, :2] = 0.5
    return layer(n, 1, joined)


def a_feature_is_changed_between_layers(n, x):
    first = layer(n, 0, torch.cat([x], 1))
    second = layer(n, 1, torch.cat([x, first], 1))
    first[:, 2:].mul_(2)
    return layer(n, 2, torch.cat([x, first, second], 1))


def a_feature_is_changed_before_its_norm(n, x):
    first = layer(n, 0, x)
    joined = torch.cat([x, first], 1)
    first.mul_(2)
    return layer(n, 1, joined) + first


def a_layer_without_gradients(n, x):
    with torch.no_grad():
        first = layer(n, 0, x)
    return layer(n, 1, torch.cat([x, first], 1))


def unrelated_norms(n, x):
    return layer(n, 0, x), layer(n, 1, torch.cat([x, x.sin()], 1))


def along_the_width(n, x):
    return layer(n, 0, torch.cat([x, layer(n, 0, x)], 3))


def one_block_feeds_another(n, x):
    first = F.silu(n.norms[0](x))
    second = layer(n, 1, torch.cat([x, first.sin()], 1))
    return n.grow[1](F.silu(n.norms[1](torch.cat([second, layer(n, 0, second)], 1))))


def features_are_finished_in_place(n, x):
    first = F.silu(layer(n, 0, x), inplace=True)
    second = F.dropout(layer(n, 1, torch.cat([x, first], 1)), 0.2, training=False)
    return layer(n, 2, torch.cat([x, first, second], 1))


def a_feature_is_changed_through_an_older_view(n, x):
    first = layer(n, 0, x)
    view = first[:, 2:]
    second = layer(n, 1, torch.cat([x, first], 1))
    view.mul_(2)
    return layer(n, 2, torch.cat([x, first, second], 1))


def enlarged(small):
    return F.interpolate(small, scale_factor=(2, 1))


def begins_with_an_upsampling(n, x):
    small = x[:, :, ::2].sin()
    joined = torch.cat([enlarged(small), x], 1)
    small.mul_(2)
    return layer(n, 2, torch.cat([joined, layer(n, 1, joined)], 1))


def adds_an_upsampling(n, x):
    joined = torch.cat([x, enlarged(layer(n, 0, x)[:, :, ::2].sin())], 1)
    return layer(n, 1, joined) + n.grow[1](joined)


def a_norm_adds_late(n, x):
    joined = torch.cat([x, layer(n, 0, x)], 1)
    return F.silu(n.norms[1](joined)) + joined.sin()


def features_come_from_norms(n, x):
    features = [x]
    for at, norm in enumerate((n.a, n.b)):
        features.append(F.silu(norm(layer(n, at, torch.cat(features, 1)))))
    return torch.cat(features, 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (dense_block, {DENSE: 3}),
        (nested, {DENSE: 3}),
        (in_front, {DENSE: 3}),
        (after_a_norm, {PLAIN: 1, DENSE: 3}),
        (two_features_at_once, {DENSE: 2}),
        (on_both_sides, {DENSE: 2, PLAIN: 1}),
        (features_are_returned, {DENSE: 3}),
        (a_concatenation_has_another_reader, {DENSE: 2}),
        (one_block_feeds_another, {DENSE: 4}),
        (a_feature_is_changed_between_layers, {DENSE: 2, PLAIN: 1}),
        (features_are_finished_in_place, {DENSE: 3}),
        (a_feature_is_changed_through_an_older_view, {DENSE: 2, PLAIN: 1}),
        (a_concatenation_is_returned, {PLAIN: 2}),
        (a_concatenation_is_changed, {PLAIN: 2}),
        (a_feature_is_changed_before_its_norm, {PLAIN: 2}),
        (a_layer_without_gradients, {PLAIN: 2}),
        (unrelated_norms, {PLAIN: 2}),
        (along_the_width, {PLAIN: 2}),
        (begins_with_an_upsampling, {DENSE: 2, "upsample+cat": 1, "cat": 1}),
        (adds_an_upsampling, {PLAIN: 2, "upsample+cat": 1, "cat": 1}),
        (a_norm_adds_late, {PLAIN: 1, "bn+silu+add": 1}),
        (features_come_from_norms, {DENSE: 2, "bn+silu+cat": 2, "cat": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_is_fused(device, body, expected):
    check(body, device, expected)


def test_each_feature_is_measured_once(device):
    plans = check(dense_block, device, {DENSE: 3})
    assert [plan._problem.channels for plan in plans if plan.pattern == "stats"] == [8, 8, 8]
    assert patterns(plans, "backward") == {DENSE: 3}


def test_in_eval(device):
    assert "stats" not in patterns(check(dense_block, device, {DENSE: 3}, lambda net: net.eval()))


def test_one_norm_in_eval_ends_the_block(device):
    check(dense_block, device, {DENSE: 2, PLAIN: 1}, lambda net: (net.norms[2].eval(), net)[1])


def test_channels_first_is_left_alone():
    plans = Twins(network(dense_block)).check(sample(channels_last=False))
    assert patterns(plans) == {PLAIN: 3}


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("body", [dense_block, nested])
def test_no_concatenation_is_left(body):
    model = cudnnfuse.fuse(network(body).to(memory_format=torch.channels_last))
    model(sample())
    with torch.profiler.profile() as profile:
        model(sample())
    joins = [event for event in profile.events() if event.name == "aten::cat"]
    assert {event.cpu_parent and event.cpu_parent.name for event in joins} == {"aten::stack"}


def test_a_layer_is_not_tied_to_the_parameters_of_those_before():
    net = network(None)
    net.norms[1].requires_grad_(False)
    x = sample()
    _, block = dense_layer.add_layer(None, x, read_norm(net.norms[0]), RELU, 16, False)
    output, _ = dense_layer.add_layer(block, x, read_norm(net.norms[1]), RELU, 16, False)
    assert not output.requires_grad


@pytest.mark.parametrize("prepends", [False, True])
@pytest.mark.parametrize(
    "second",
    [{"channels_last": False}, {"dtype": torch.float64}],
    ids=["another format", "another dtype"],
)
def test_a_feature_that_the_graph_did_not_predict_is_concatenated(second, prepends):
    net, features = network(None), [sample(), sample(**second), sample()]
    block, joined = None, []
    for norm, feature in zip(net.norms, features, strict=False):
        with cudnnfuse.record() as plans:
            output, block = dense_layer.add_layer(
                block, feature, read_norm(norm), RELU, 24, prepends
            )
        joined.insert(0 if prepends else len(joined), feature)
    expected = net.norms[2].to(output.dtype)(torch.cat(joined, 1)).relu()
    assert fused_patterns(plans) == {"bn+relu": 1}
    assert_close(output, expected)
    assert (output.dtype, output.stride()) == (expected.dtype, expected.stride())
