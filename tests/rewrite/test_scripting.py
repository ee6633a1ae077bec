"""TorchScript compiles a fused model as the stock one, whatever its class's annotations are."""

import sys

import pytest
import torch
from torch import nn

import cudnnfuse

from .twins import CHANNELS, Twins, patterns, sample


def new_class():
    """Each test needs its own, since reading a class's annotations changes the class."""

    class Unit(nn.Module):
        def __init__(self):
            super().__init__()
            self.bn = nn.BatchNorm2d(CHANNELS)

        def forward(self, x):
            return self.bn(x).relu()

    return Unit


def fused_and_scripted(net):
    return torch.jit.script(cudnnfuse.fuse(net))


def test_several_models_of_one_class():
    kind = new_class()
    for _ in range(2):
        assert Twins(kind(), fused_and_scripted).check(sample()) == []


@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_class_with_empty_annotations(is_inherited):
    base = new_class()
    base.__annotations__ = {}

    class Derived(base):
        pass

    assert Twins((Derived if is_inherited else base)(), fused_and_scripted).check(sample()) == []


def test_a_class_s_own_annotations_still_count():
    class Scaled(new_class()):
        factors: list[float]

        def __init__(self):
            super().__init__()
            self.factors = []

        def forward(self, x):
            return self.bn(x) * sum(self.factors)

    assert Twins(Scaled(), fused_and_scripted).check(sample()) == []


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14 on")
def test_fuse_takes_a_class_whose_annotations_cannot_be_evaluated():
    class Annotated(new_class()):
        config: ImportedOnlyForTypeCheckers  # noqa: F821

    assert patterns(Twins(Annotated()).check(sample())) == {"bn+relu": 1}
