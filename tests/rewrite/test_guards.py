"""A capture is used again only while everything that it assumed still holds."""

import collections
import dataclasses
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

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


def in_fp64(body):
    return Twins(Net(body).double())


def sample64():
    return sample(dtype=torch.float64)


def computes_before_a_break(n, x, lam):
    rest = 1 - lam
    y = block(n, x)
    if not y.isfinite().all():
        raise ValueError("bad batch")
    return y * rest


def packs_before_a_break(n, x, lam):
    pair = lam, 2
    y = block(n, x)
    print(end="")
    return y * pair[0] * pair[1]


def returns_a_tuple_of_constants(n, x, lam):
    return block(n, x), (lam, (lam, None))


def returns_a_result(n, x, lam):
    return block(n, x), 1 - lam


def stores_a_result(n, x, lam):
    n.stored = 1 - lam, (lam,)
    y = block(n, x)
    print(end="")
    return y, n.stored


def slices_before_a_break(n, x, lam):
    window = slice(lam, None)
    y = block(n, x)
    print(end="")
    return y, window.start


def closes_over_a_result(n, x, lam):
    rest = 1 - lam
    y, scaled = block(n, x), lambda tensor: tensor * rest
    print(end="")
    return scaled(y)


@pytest.mark.parametrize(
    "body",
    [
        computes_before_a_break,
        packs_before_a_break,
        returns_a_tuple_of_constants,
        returns_a_result,
        stores_a_result,
        slices_before_a_break,
        closes_over_a_result,
    ],
)
def test_a_number_that_leaves_a_region_is_this_call_s(body):
    (net, stock), x = in_fp64(body), sample64()
    for lam in (0.25, 0.5, 0.75, 2, 3, 4, True, False):
        with cudnnfuse.record() as plans:
            actual, expected = net(x, lam), stock(x, lam)
        assert patterns(plans) == BLOCK
        if isinstance(expected, tuple):
            assert repr(actual[1]) == repr(expected[1])
        else:
            assert_close(actual, expected)


def test_an_unread_argument_may_change_from_none_to_a_tensor():
    def body(n, x, mask):
        masks = (mask,)
        y = block(n, x)
        print(end="")
        return y if masks[0] is None else y * masks[0]

    (net, stock), x = in_fp64(body), sample64()
    for mask in (None, sample64(), None):
        assert_close(net(x, mask), stock(x, mask))


def test_an_item_that_was_there_at_first_may_be_missing():
    def body(n, x, batch):
        try:
            weight = batch["weight"]
        except KeyError:
            weight = 1.0
        y = block(n, x)
        print(end="")
        return y * weight

    (net, stock), x = in_fp64(body), sample64()
    for batch in ({"weight": sample64()}, {}):
        assert_close(net(x, batch), stock(x, batch))


Pair = collections.namedtuple("Pair", "images boxes")


@dataclasses.dataclass
class Batch:
    images: torch.Tensor
    boxes: list


@torch.compiler.disable
def loss(maps, *rest, **more):
    return maps, rest, more


PASSED_ON = {
    "item": (dict, lambda n, b: loss(block(n, b["images"]), b["boxes"])),
    "whole dict": (dict, lambda n, b: loss(block(n, b["images"]), b)),
    "keyword": (dict, lambda n, b: loss(block(n, b["images"]), **{"boxes": b["boxes"]})),
    "new list": (dict, lambda n, b: loss(block(n, b["images"]), [(b["boxes"], 1)])),
    "returned": (dict, lambda n, b: (block(n, b["images"]), b["boxes"])),
    "named tuple": (Pair, lambda n, b: loss(block(n, b.images), b)),
    "attribute": (Batch, lambda n, b: loss(block(n, b.images), b.boxes)),
    "whole object": (Batch, lambda n, b: loss(block(n, b.images), b)),
}


@pytest.mark.parametrize("way", PASSED_ON)
def test_what_is_only_passed_on_costs_no_capture(way, traces):
    kind, body = PASSED_ON[way]
    (net, stock), x = in_fp64(body), sample64()
    for step, count in enumerate([2, 5, 0, 3]):
        batch = kind(images=x, boxes=[torch.ones(at + count, 4) for at in range(count)] + [count])
        with cudnnfuse.record() as plans:
            actual, expected = net(batch), stock(batch)
        assert patterns(plans) == BLOCK
        assert_close(actual[0], expected[0])
        assert repr(actual[1:]) == repr(expected[1:])
        assert not (step and traces), traces
        traces.clear()


def test_layers_that_come_to_share_a_tensor():
    def body(n, x):
        return block(n, x) * (2 if n.a.weight is n.b.weight else 1)

    twins = Twins(Net(body))
    twins.check(sample())
    for net in twins:
        net.b.weight = net.a.weight
    assert patterns(twins.check(sample())) == BLOCK


def test_a_function_that_gets_other_defaults():
    def scaled(x, factor=2):
        return x * factor

    twins = Twins(Net(lambda n, x: scaled(block(n, x))))
    for factor in (2, 3):
        scaled.__defaults__ = (factor,)
        assert patterns(twins.check(sample())) == BLOCK


def test_a_hook_that_is_registered_again_with_keywords():
    def hook(module, *arguments):
        return arguments[-1] * len(arguments)

    twins = Twins(Net(block))
    for with_kwargs in (False, True, False):
        handles = [net.conv.register_forward_hook(hook, with_kwargs=with_kwargs) for net in twins]
        twins.check(sample())
        for handle in handles:
            handle.remove()


def test_a_hook_that_is_registered_again_with_always_call():
    class Factor(nn.Module):
        def forward(self, m):
            return torch.linalg.cholesky(m)

    def hook(module, inputs, output):
        outputs.append(output)

    net = cudnnfuse.fuse(Net(lambda n, x, m: (n.factor(m), block(n, x)), factor=Factor()))
    for always_call in (False, True):
        outputs = []
        with net.factor.register_forward_hook(hook, always_call=always_call):
            net(sample(), torch.eye(2))
            outputs.clear()
            with pytest.raises(torch.linalg.LinAlgError):
                net(sample(), -torch.eye(2))
        assert outputs == [None] * always_call


def shifts_convolutions(module, inputs, output):
    return output.sin() if isinstance(module, nn.Conv2d) else None


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_a_global_hook_that_forward_registers(order):
    handles = []

    @torch.compiler.disable
    def set_up(n):
        if n.is_hooked:
            handles.append(register_module_forward_hook(shifts_convolutions))

    def body(n, x):
        set_up(n)
        return n.conv(n.a(x).relu())

    twins, x = in_fp64(body), sample64()
    warnings.filterwarnings("ignore", ".*runs unfused")
    for is_hooked in order:
        outputs = []
        for net in twins:
            net.is_hooked = is_hooked
            try:
                outputs.append(net(x))
            finally:
                while handles:
                    handles.pop().remove()
        assert_close(*outputs)


def test_a_reentrant_checkpoint_recomputes_with_the_global_hooks():
    twins, x = in_fp64(block), sample64()
    twins.check(x)
    warnings.filterwarnings("ignore", ".*runs unfused")
    leaves = [x.clone().requires_grad_() for _ in twins]
    twins.model(leaves[0])  # so that a capture fits the recomputation
    with register_module_forward_hook(shifts_convolutions):
        for net, leaf in zip(twins, leaves, strict=True):
            checkpoint(net, leaf, use_reentrant=True).square().sum().backward()
    assert_close(*(leaf.grad for leaf in leaves))


def test_a_reentrant_checkpoint_s_backward_under_a_flop_counter():
    twins, flops = in_fp64(block), []
    batches = int(twins.model.a.num_batches_tracked)
    for net in twins:
        output = checkpoint(net, sample64().requires_grad_(), use_reentrant=True)
        with FlopCounterMode(display=False) as counter:
            output.sum().backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
    assert twins.model.a.num_batches_tracked == batches + 1


def test_a_dispatch_mode_that_forward_enters_sees_code_outside_the_regions():
    class NotesOps(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def helper(n, x):
        y = block(n, x)
        print(end="")
        return y.sin()

    def body(n, x):
        for _ in range(1):
            print(end="")
        y = helper(n, x)
        with NotesOps():
            return helper(n, y)

    seen = []
    warnings.filterwarnings("ignore", ".*runs unfused")
    cudnnfuse.fuse(Net(body))(sample())
    assert torch.ops.aten.sin.default in seen


class Residual(Net):
    """The norms are called by its own forward, so there is no callee to become a region."""

    def forward(self, x):
        y = self.a(x)
        y = torch.relu(y)
        y = self.conv(y)
        y = self.b(y)
        return torch.relu(y + x)


def raises(module, inputs, output):
    raise ArithmeticError("bad batch")


def prints(module, *arguments):
    print(end="")


@pytest.mark.parametrize("hook", [raises, prints])
@pytest.mark.parametrize("child", ["a", "conv", "b"])
def test_a_hook_that_ends_a_region_costs_no_pattern_once_removed(hook, child):
    net, x = cudnnfuse.fuse(Residual(None)), sample()
    with getattr(net, child).register_forward_hook(hook):
        for _ in range(2):
            if hook is raises:
                with pytest.raises(ArithmeticError):
                    net(x)
            else:
                net(x)
    assert patterns_of(net, x) == BLOCK


@pytest.mark.parametrize("register", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_backward_hook_costs_no_pattern_once_removed(register):
    net = cudnnfuse.fuse(nn.Sequential(nn.BatchNorm2d(CHANNELS), nn.ReLU()))
    x = sample().requires_grad_()
    with getattr(net[0], f"register_{register}")(prints):
        net(x).sum().backward()
    assert patterns_of(net, x) == {"bn+relu": 1}


def test_a_hook_that_comes_and_goes_is_captured_once_each_way(traces):
    net, x = cudnnfuse.fuse(Residual(None)), sample()
    for step in range(3):
        with net.b.register_forward_hook(prints):
            net(x)
        assert patterns_of(net, x) == BLOCK
        assert not (step and traces), traces
        traces.clear()


def test_a_hook_that_is_removed_before_a_checkpoint_recomputes():
    twins, x = Twins(Residual(None).double().eval()), sample64()
    for net in twins:
        with net.b.register_forward_hook(prints):
            output = checkpoint(net, x, use_reentrant=False)
        output.square().sum().backward()
    assert_same_state(*twins)
