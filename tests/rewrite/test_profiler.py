"""Regions and fused ops have readable names in torch's profiler."""

import pytest
from torch.profiler import ProfilerActivity, profile

import cudnnfuse

from .twins import Net, block, sample


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_names(device):
    net, x = cudnnfuse.fuse(Net(block).to(device), replay=False), sample(device=device)
    net(x).sum().backward()
    with profile(activities=[ProfilerActivity.CPU]) as run, cudnnfuse.record() as plans:
        net(x).sum().backward()
    region, *events = [each for each in run.events() if each.name.startswith("cudnnfuse::")]
    assert region.name == "cudnnfuse::Net.forward"
    assert [each.name for each in events] == [
        f"cudnnfuse::{plan.pattern} {plan.direction}" for plan in plans
    ]
    assert {"cudnnfuse::bn+add+relu forward", "cudnnfuse::bn+relu backward"} <= {
        each.name for each in events
    }
    inside = [each.time_range.end <= region.time_range.end for each in events]
    assert inside == [plan.direction == "forward" for plan in plans]
