"""A capture that fails or is interrupted leaves no trace, and later ones work."""

import copy

import pytest
import torch
import torch.nn.functional as F

from cudnnfuse._autograd import casts
from cudnnfuse._rewrite.replay import graphs, saved
from cudnnfuse._runtime import side_stream

from ..twins import assert_same_state
from .loops import STEPS, always, batch, compare_loop, gradients, loss_of, network, plain_step
from .test_side_stream import stack


def on_first_call(monkeypatch, owner, name, action):
    """Returns a list that is emptied once the action has run."""
    real, pending = getattr(owner, name), [action]

    def patched(*arguments):
        if pending:
            pending.pop()()
        return real(*arguments)

    monkeypatch.setattr(owner, name, patched)
    return pending


def raising(kind):
    def action():
        raise kind("planted")

    return action


def assert_all_works(device, launches):
    assert graphs.current.capture is None
    assert F.dropout(torch.ones(64, device=device)).sum() > 0
    assert compare_loop(network(device), plain_step, launches)[-1] == 2


@pytest.mark.parametrize("where", ["_pack", "_unpack"])  # in forward, and in backward
@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_an_error_is_not_seen(device, where, error, launches, monkeypatch):
    pending = on_first_call(monkeypatch, saved.SavedTensors, where, raising(error))
    assert compare_loop(network(device), plain_step, launches) == [0] * STEPS
    assert not pending
    assert_all_works(device, launches)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["_pack", "_unpack"])
def test_a_call_that_invalidates_the_capture_is_not_seen(where, launches, monkeypatch):
    def synchronize():
        torch.cuda.current_stream().synchronize()

    on_first_call(monkeypatch, saved.SavedTensors, where, synchronize)
    assert compare_loop(network("cuda"), plain_step, launches) == [0] * STEPS
    assert_all_works("cuda", launches)


@pytest.mark.parametrize(
    ("owner", "name"), [(casts, "_casts"), (side_stream.SideStream, "_await_oldest")]
)
def test_an_error_while_the_side_stream_is_forked(device, owner, name, launches, monkeypatch):
    def train(net):
        for _ in range(STEPS):
            with torch.autocast(device, torch.bfloat16):
                loss_of(net(x)).backward()
        return gradients(net)

    net, x = stack(7).to(device), batch(network(device))
    twin = copy.deepcopy(net)
    pending = on_first_call(monkeypatch, owner, name, raising(RuntimeError))
    found = train(always(net))
    assert not (pending or launches)
    torch.testing.assert_close(train(always(twin)), found, rtol=0, atol=0)
    assert launches


@pytest.mark.parametrize("where", ["_pack", "_unpack"])
def test_an_interrupted_call_changes_nothing(device, where, launches, monkeypatch):
    net = network(device)
    stock, interrupted = copy.deepcopy(net).double(), []
    always(net)
    on_first_call(monkeypatch, saved.SavedTensors, where, raising(KeyboardInterrupt))
    for index in range(2 * STEPS):
        try:
            torch.manual_seed(index), plain_step(net)
        except KeyboardInterrupt:
            interrupted.append(index)
        else:
            torch.manual_seed(index), plain_step(stock)
    assert interrupted == [4]
    assert launches
    assert_same_state(net, stock)
    assert_all_works(device, launches)


def test_memory_that_something_else_keeps_is_never_replayed(device, launches, monkeypatch):
    """A library may keep what it allocates, and free it at any time."""
    kept = []
    on_first_call(
        monkeypatch, saved.SavedTensors, "_pack", lambda: kept.append(torch.ones(9, device=device))
    )
    counts = compare_loop(network(device), plain_step, launches, 2 * STEPS)
    assert (counts[4], counts[-1], len(kept)) == (0, 2, 1)
