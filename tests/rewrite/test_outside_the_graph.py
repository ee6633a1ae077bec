"""What a caller may do with a stock model's tensors, it may do with a fused model's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from tests.support.oracle import assert_rounded_once


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.bn, self.body = nn.BatchNorm2d(4, dtype=torch.float64), body

    def forward(self, x, z):
        return self.body(self.bn, x, z)


def changed_after_a_break(bn, x, z):
    shortcut = z * 2
    y = F.silu(bn(x) + shortcut)
    torch._dynamo.graph_break()
    shortcut += y
    return shortcut


BODIES = {
    "a saved output": lambda bn, x, z: F.leaky_relu(bn(x) + z),
    "a saved input": lambda bn, x, z: F.silu(bn(x) + z),
    "a saved residual, after a break": changed_after_a_break,
    "a transposed left operand": lambda bn, x, z: F.silu(z.transpose(2, 3) + bn(x)),
    "channels fastest, but transposed": lambda bn, x, z: F.silu(bn(x.transpose(1, 3))),
}


@pytest.mark.parametrize("body", BODIES)
def test_strides_are_the_same_and_tensors_may_be_changed_in_place(body):
    stock = Net(BODIES[body])
    x = torch.randn(3, 4, 4, 4, dtype=torch.float64, requires_grad=True)

    def outcome(model):
        z = x.flip(0)
        output = model(x, z)
        z.mul_(3)
        return output, *torch.autograd.grad(output.mul_(2).sin().sum(), [x, *model.parameters()])

    fused = cudnnfuse.fuse(copy.deepcopy(stock))
    for actual, expected in zip(outcome(fused), outcome(stock), strict=True):
        assert_rounded_once(actual, expected, noise=1e-12)
    assert outcome(fused)[0].stride() == outcome(stock)[0].stride()
