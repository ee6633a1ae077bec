"""The kernels of squeeze and excite against stock torch in fp64."""

import pytest
import torch

import cudnnfuse
from cudnnfuse._api import squeeze_excite
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import RELU, parse_activation
from tests.support.backends import CUDA
from tests.support.oracle import assert_rounded_once, away_from_kinks, stock_activation

from .compare import (
    assert_channels_last,
    assert_same_norm,
    assert_within,
    gain_of,
    maps,
    twin_norms,
    widened,
)

slow = pytest.mark.slow


def check_gate(
    target,
    shape=(3, 16, 5, 7),
    dtype=torch.bfloat16,
    inner="silu",
    adds=False,
    outer=None,
    training=True,
    uses=("means", "output"),
    settings=None,
    twin=False,
    **data,
):
    device = target.device
    norm, stock = twin_norms(shape[1], device, training, **settings or {})
    tensors = [maps(shape, dtype, device, **data), maps((*shape[:2], 1, 1), dtype, device, 0, 1)]
    tensors += [maps(shape, dtype, device, **data)] * adds
    wide = [widened(tensor.requires_grad_()) for tensor in tensors]

    value = stock(wide[0])
    assert away_from_kinks(value, inner, 1e-5).all()
    activated = stock_activation(value, inner)
    total = activated * wide[1] + sum(wide[2:])
    expected = {"means": activated.mean((2, 3)), "output": stock_activation(total, outer)}
    grad = maps(shape, dtype, device, gap=data.get("gap", 0))
    grads = {
        "means": torch.randn(shape[:2]).mul(shape[2] * shape[3]).to(device, dtype),
        "output": grad.mul_(away_from_kinks(total, outer).to(device)),
    }
    if twin:
        grads["twin"] = maps(shape, dtype, device, gap=8).mul_(grad != 0)
        expected["twin"], uses = expected["output"], (*uses, "twin")
    value.retain_grad()
    torch.autograd.backward([expected[n] for n in uses], [grads[n].double().cpu() for n in uses])

    with cudnnfuse.record() as plans:
        means, squeezed = squeeze_excite.squeeze(
            tensors[0], read_norm(norm), parse_activation(inner), "flat"
        )
        residual = tensors[2] if adds else None
        output = squeeze_excite.excite(
            squeezed, tensors[1], residual, parse_activation(outer), twin
        )
        output, other = output if twin else (output, None)
        actual = {"means": means, "output": output, "twin": other}
        torch.autograd.backward([actual[n] for n in uses], [grads[n] for n in uses])
    target.assert_ran(plans)
    backward = ["excite"] * ("output" in uses) + ["squeeze"]
    assert [plan.op for plan in plans] == ["bn_stats"] * training + ["squeeze", "excite", *backward]

    assert_channels_last(output)
    size = float(value.detach().abs().max() + 1)
    assert_rounded_once(means, expected["means"], "means", scale=size)
    assert_rounded_once(output, expected["output"], "output", scale=3 * size)
    term = gain_of(stock, wide[0]) * float(value.grad.abs().max())
    is_rounded_between = twin or outer not in (None, "relu")
    assert_within(tensors[0].grad, wide[0].grad, "input", 2 * is_rounded_between, term)
    assert_same_norm(norm, stock, value.grad)
    for name, tensor, other in zip(("gate", "residual"), tensors[1:], wide[1:], strict=False):
        if "output" in uses:
            assert_rounded_once(tensor.grad, other.grad, name)
        else:
            assert tensor.grad is None


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"training": False},
        {"uses": ("means",)},
        {"uses": ("output",)},
        {"shape": (1, 8, 67, 65)},
        {"shape": (19, 288, 2, 3)},
        {"shape": (2, 144, 9, 9)},
        {"gap": 8},
        {"offset": 1},
        {"mean": 5, "deviation": 0.1},
        {"settings": {"momentum": None}},
        {"settings": {"affine": False, "track_running_stats": False}},
        {"adds": True, "outer": "relu"},
        {"adds": True, "outer": "relu", "twin": True},
        pytest.param({"adds": True, "inner": None, "dtype": torch.float32}, marks=slow),
        pytest.param({"inner": "relu", "outer": "hardswish", "dtype": torch.float16}, marks=slow),
        pytest.param({"shape": (3, 58, 4, 5), "adds": True, "outer": "leaky_relu"}, marks=slow),
        pytest.param({"shape": (3, 3, 4, 5), "inner": "hardswish"}, marks=slow),
    ],
    ids=str,
)
def test_against_fp64(kernels, case):
    check_gate(kernels, **case)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 32, 112, 112), (128, 1152, 7, 7)], ids=str)
def test_layers_of_efficientnet(shape):
    check_gate(CUDA, shape)


@slow
def test_a_closed_map_stops_an_infinite_gradient(kernels):
    norm = twin_norms(8, kernels.device)[0]
    norm.bias.data[2] = -100
    input = maps((3, 8, 5, 7), torch.bfloat16, kernels.device).requires_grad_()
    means, _ = squeeze_excite.squeeze(input, read_norm(norm), RELU, "flat")
    grad = torch.ones_like(means)
    grad[:, 2] = torch.inf
    means.backward(grad)
    assert not input.grad[:, 2].any()
    assert norm.bias.grad[2] == norm.weight.grad[2] == 0
