"""A norm between views that only rename its axes fuses with its neighbours."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ..twins import CHANNELS, Net, patterns
from .channels_first import check


def flattened(n, norm, x):
    x = n.linear(x)
    return norm(x.flatten(0, 1)).reshape_as(x)


def transposed(n, norm, x):
    return norm(n.linear(x).transpose(1, 2)).transpose(1, 2)


def permuted(n, norm, x):
    return norm(n.linear(x).permute(0, 2, 1)).permute(0, 2, 1)


def plans_of(body, device):
    net = Net(body, 3, linear=nn.Linear(CHANNELS, CHANNELS))
    return check(net, device, torch.randn(4, 5, CHANNELS, device=device))


@pytest.mark.parametrize("layer", [flattened, transposed, permuted])
def test_an_activation_and_a_residual_are_fused(device, layer):
    def body(n, x):
        x = x + layer(n, n.b, F.hardswish(layer(n, n.a, x)))
        return n.linear((layer(n, n.c, x) + x).relu_())

    assert patterns(plans_of(body, device)) == {"bn+hardswish": 1, "bn+add": 1, "bn+add+relu": 1}


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("layer", [flattened, transposed])
def test_a_visible_result_does_not_become_a_view(device, layer):
    plans = plans_of(lambda n, x: layer(n, n.a, x).relu(), device)
    assert set(patterns(plans)) <= {"bn"}
