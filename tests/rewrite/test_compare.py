"""`compare` passes a right model, catches a wrong one, and leaves no trace."""

import copy
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._cli import main
from cudnnfuse._compare import Comparison, steps
from cudnnfuse._compare.errors import errors_of
from cudnnfuse._ops.norm.passes import NormOp

from .twins import CHANNELS, Net, block, sample


def with_draws(n, x):
    y = F.dropout(block(n, x), 0.5) + torch.randn_like(x) * random.random()
    return {"maps": F.dropout2d(n.c(y), 0.3), "count": (y > 1e9).sum()}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16], ids=str)
def test_a_right_model_with_dropout_is_right_and_untouched(device, autocast):
    net, x = Net(with_draws).to(device), sample((16, CHANNELS, 8, 8), device).requires_grad_()
    net.conv.weight.grad = torch.ones_like(net.conv.weight)
    before, generators = copy.deepcopy(net.state_dict()), (torch.get_rng_state(), random.getstate())
    with torch.autocast(device, autocast, enabled=bool(autocast)):
        found = cudnnfuse.compare(net, x)
    assert found.is_right, found
    assert found.reference == ("fp32" if autocast else "fp64")
    assert max(each.stock for each in found.errors["outputs"]) < (0.02 if autocast else 1e-5)
    assert "the gradient of input 0" in {each.name for each in found.errors["gradients"]}
    assert (found.speedup is None) == ("Nothing was timed" in str(found)) == (device == "cpu")
    assert all(figure > 0 for timing in found.timings.values() for figure in timing)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert x.grad is net.a.weight.grad is None and (net.conv.weight.grad == 1).all()
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


@pytest.mark.parametrize("factor", [1.1, float("nan"), None])
def test_a_planted_wrong_gradient_is_caught(device, monkeypatch, factor):
    def gradients(self, results, grads, real=NormOp.gradients):
        found = list(real(self, results, grads))
        if self.problem.pattern == "bn+add+relu":
            found[2] = factor and found[2] * factor
        return found

    monkeypatch.setattr(NormOp, "gradients", gradients)
    net, x = Net(block).to(device), sample(device=device)
    found = cudnnfuse.compare(net, x, loss=lambda y: y.square().mean())
    assert found.is_right is False
    assert found.verdict.startswith("WRONG: the gradient of b.weight has a relative error")
    assert json.loads(json.dumps(found.as_data(), allow_nan=False))["is_right"] is False


def judged(**gradients):
    """Each gradient is given as its values in stock, fused and the reference."""
    runs = [{"gradients": {k: x[at] for k, x in gradients.items()}} for at in range(3)]
    return Comparison({}, errors_of(*runs), "fp32")


def off_by(stock, fused, value=1.0, size=1):
    return [torch.full((size,), value + error) for error in (stock, fused, 0)]


def test_a_tiny_tensor_is_judged_by_stock_s_errors_in_all_of_its_kind():
    others = {"a": off_by(0.01, 0.01, size=64), "b": off_by(0.02, 0.02, size=64)}
    assert judged(**others, lucky=off_by(1e-6, 0.02, value=0.01)).is_right
    assert not judged(**others, large=off_by(1e-6, 0.02, value=0.01, size=64)).is_right
    # A gradient that should be zero has a huge relative error, which must excuse no other.
    found = judged(**others, zero=off_by(0.02, 0.02, value=0.0), wrong=off_by(0.01, 0.1))
    assert found.verdict.startswith(
        "WRONG: wrong has a relative error of 0.1, where stock has 0.01"
    )


@pytest.mark.parametrize(("fused", "start"), [(1, "Right"), (9, "WRONG")])
def test_either_verdict_has_the_limit_and_says_if_stock_is_far_off(fused, start):
    verdict = judged(a=off_by(1, fused, size=64)).verdict
    assert verdict.startswith(start) and "the limit is 3." in verdict
    assert "stock's own gradients are too far off" in verdict


@pytest.mark.parametrize(("autocast", "factor"), [(False, 1.1), (True, 2)])
def test_a_planted_wrong_gradient_of_one_element_is_caught(monkeypatch, autocast, factor):
    def fuse(model):
        model.act.weight.register_hook(lambda grad: grad * factor)
        return cudnnfuse.fuse(model)

    monkeypatch.setattr("cudnnfuse._compare.comparing.fuse", fuse)
    net = Net(lambda n, x: n.act(n.b(n.conv(block(n, x)))), act=nn.PReLU())
    with torch.autocast("cpu", enabled=autocast):
        found = cudnnfuse.compare(net, sample(), loss=lambda y: y.square().mean())
    assert found.verdict.startswith("WRONG: the gradient of act.weight has a relative error")


@pytest.mark.parametrize(("input", "is_right"), [(1 + 2**-23, True), (1.0001, False)])
def test_a_relu_may_flip_only_where_rounding_decides_its_sign(monkeypatch, input, is_right):
    def flipping(model):
        model[0].register_forward_hook(lambda _, args, y: torch.where(y < 1e-3, -y, y))
        return model

    monkeypatch.setattr("cudnnfuse._compare.comparing.fuse", flipping)
    net = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Dropout(0.1))
    nn.init.ones_(net[0].weight), nn.init.constant_(net[0].bias, -1)
    x = torch.tensor([input, 2, 3] * 4)[:, None]
    found = cudnnfuse.compare(net, x, loss=torch.sum)
    assert all(each.fused > 0.05 and each.stock < 1e-6 for each in found.errors["gradients"])
    assert found.is_right is is_right
    assert ("The limits were raised" in str(found)) is is_right


def warms_up(n, x):
    n.calls = getattr(n, "calls", 0) + 1
    return block(n, x) * n.calls


def adds_a_parameter(n, x):
    if not hasattr(n, "gain"):
        n.gain = nn.Parameter(x.new_ones(()))
    return block(n, x) * n.gain


@pytest.mark.parametrize(
    "body", [warms_up, adds_a_parameter, lambda n, x: n.conv(n.a(x)).max(1)[0]]
)
def test_neither_python_state_nor_a_tie_excuses_a_wrong_gradient(monkeypatch, body):
    def doubling(model):
        model.conv.weight.register_hook(lambda grad: grad * 2)
        return model

    monkeypatch.setattr("cudnnfuse._compare.comparing.fuse", doubling)
    net = Net(body)
    nn.init.constant_(net.conv.weight, 0.1), nn.init.zeros_(net.conv.bias)
    found = cudnnfuse.compare(net, sample())
    assert found.verdict.startswith("WRONG: the gradient of conv.weight")
    assert found.worst.limit < 0.011


def test_the_model_s_own_to_is_not_called():
    class Guarded(nn.Sequential):
        def to(self, *args, **kwargs):
            raise ValueError("this model must not be cast")

    assert cudnnfuse.compare(Guarded(nn.BatchNorm2d(CHANNELS)), sample()).is_right


def test_inference_with_keywords_on_a_fused_model(device):
    class Scaled(nn.Sequential):
        def forward(self, x, *, scale):
            return super().forward(x.mul_(scale))

    net = cudnnfuse.fuse(Scaled(nn.BatchNorm2d(CHANNELS), nn.ReLU()).to(device).eval())
    x = sample(device=device)
    kept = x.clone()
    with torch.no_grad():
        found = cudnnfuse.compare(net, x, scale=2.0)
    assert found.is_right and torch.equal(x, kept)
    assert list(found.errors) == ["outputs", "buffers"]


def test_a_reference_that_does_not_fit_gives_no_verdict(monkeypatch):
    def step(self, real=steps.Stepper.step):
        if self.model.conv.weight.dtype == torch.float64:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self)

    monkeypatch.setattr(steps.Stepper, "step", step)
    found = cudnnfuse.compare(Net(block), sample())
    assert found.is_right is None
    assert "The fp64 reference does not fit in memory" in str(found)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="loss must be a function"):
        cudnnfuse.compare(Net(block), sample(), loss=torch.ones(()))
    with pytest.raises(ValueError, match="lazy modules"):
        cudnnfuse.compare(nn.LazyBatchNorm2d(), sample())


def test_the_command(capsys):
    model = ["compare", "--model", "tests.warmup.networks:Tiny", "--dtype", "fp32"]
    assert main([*model, "--input-size", "3x8x8", "--batch-size", "6", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["is_right"] is True
    for flags, message in (
        (["--input-size", "5x8x8"], "a step with --input-size 5x8x8 raised"),
        (["--batch-size", "2,4"], "one --batch-size"),
        (["--batch-size", "2", "4"], "unexpected argument '4'"),
        (["--model", "nets/mynet.py:Net"], "write 'mynet:Net', and run the command in"),
        (["--with-compil"], "did you mean '--with-compile'"),
    ):
        assert main([*model, *flags]) == 2
        assert message in capsys.readouterr().err


def test_the_command_says_once_what_is_wrong_and_what_it_left_out(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Comparison, "is_right", False)
    flags = ["--input-size", "3x8x8", "--batch-size", "6", "--dtype", "fp32", "--with-compile"]
    assert main(["compare", "--model", "tests.warmup.networks:Tiny", *flags]) == 1
    printed = "".join(capsys.readouterr())
    assert printed.count("WRONG") == 1 and "torch.compile was not run" in printed
