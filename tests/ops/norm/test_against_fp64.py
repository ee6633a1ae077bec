"""The fused op on every backend: output, gradients and buffers against stock torch in fp64."""

import pytest
import torch

from cudnnfuse._ir.activations import ROWS
from cudnnfuse._ops import Window
from tests.support.oracle import ACTIVATIONS, DTYPES, Case, check_case

formats = pytest.mark.parametrize("channels_last", [True, False], ids=["last", "first"])
residuals = pytest.mark.parametrize("residual", [None, "plain"])
modes = pytest.mark.parametrize("training", [True, False], ids=["training", "frozen"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@formats
@residuals
@modes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(target, activation, training, residual, channels_last):
    case = Case(
        activation=activation, training=training, residual=residual, channels_last=channels_last
    )
    check_case(case, target)


@formats
@residuals
@modes
@dtypes
def test_dtypes(target, dtype, training, residual, channels_last):
    check_case(Case((6, 40, 9, 8), dtype, channels_last, "relu", training, residual), target)


@formats
@pytest.mark.parametrize("shape", [(37, 24), (5, 8, 33), (3, 16, 2, 5, 4)], ids=str)
def test_ranks(target, shape, channels_last):
    check_case(Case(shape, channels_last=channels_last, residual="plain"), target)


@formats
@pytest.mark.parametrize("sides", [(3, 1, 1), (3, 7, 7), (8, 14, 14), (2, 65, 67)], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 35, 58])
def test_odd_channel_counts(target, channels, sides, channels_last):
    shape = (sides[0], channels, *sides[1:])
    check_case(Case(shape, channels_last=channels_last, residual="plain"), target)


@formats
@residuals
@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, 1), (torch.float32, 2)], ids=str)
def test_misaligned_operands(target, dtype, offset, residual, channels_last):
    for start in (0, offset):  # the aligned plan is cached first
        case = Case(dtype=dtype, channels_last=channels_last, residual=residual, offset=start)
        check_case(case, target)


@formats
@residuals
@pytest.mark.parametrize("slope", [0.2, -0.5])
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.slope_name])
def test_an_activation_takes_the_modules_parameter(target, name, slope, residual, channels_last):
    case = Case(activation=ROWS[name].module(slope), residual=residual, channels_last=channels_last)
    check_case(case, target)


@formats
@modes
@pytest.mark.parametrize("residual", ["training", "eval"])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_two_norms(target, activation, residual, training, channels_last):
    case = Case(
        activation=activation, training=training, residual=residual, channels_last=channels_last
    )
    check_case(case, target)


@formats
@pytest.mark.parametrize("residual", [None, "plain", "training"])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_two_incoming_gradients(target, activation, residual, channels_last):
    case = Case(activation=activation, residual=residual, channels_last=channels_last, twin=True)
    check_case(case, target)


@modes
@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize(
    ("shape", "pool"),
    [
        ((3, 16, 12, 12), Window((3, 3), (2, 2), (1, 1))),
        ((2, 6, 11, 9), Window((2, 3), (2, 1), (0, 1))),
        ((2, 8, 9, 10), Window((2, 2), (3, 3), (0, 0))),
    ],
    ids=["stem", "uneven", "gaps"],
)
def test_max_pool(target, shape, pool, twin, training):
    plans = check_case(Case(shape, training=training, pool=pool, twin=twin), target)
    assert plans[0].pattern == "bn+relu+maxpool"


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("residual", [None, "plain", "training"])
@pytest.mark.parametrize(
    "shape", [(96, 64, 56, 56), (48, 512, 28, 28), (96, 1024, 14, 14), (192, 2048, 7, 7)], ids=str
)
def test_layers_larger_than_the_chip(target, shape, residual, channels_last):
    check_case(
        Case(shape, channels_last=channels_last, residual=residual), target._replace(device="cuda")
    )
