"""An fp32 residual in a high and a low part loses nothing, but for the last bit of a tie."""

import torch

import cudnnfuse
from cudnnfuse._api.conv_norm import convolve_and_normalize
from cudnnfuse._ops import IDENTITY, Norm
from cudnnfuse._ops.conv_norm.passes import ConvNormConfig, Operands
from cudnnfuse._ops.conv_norm.problem import POINTWISE, Branch
from cudnnfuse._ops.conv_norm.split import SplitResidual, low_part

TIE_ROUNDED_DOWN = 0x3F80_8000
EDGES = [0, 1, 0x8000 - 1, 0x3F81_8000, 0x3F80_8001, 0x3FFF_FFFF, 0x7F7F_FFFF, 0x7F80_0000]
NANS = [0x7F80_0001, 0x7FC0_0000, 0x7FFF_FFFF]


def every_kind_of_value():
    bits = torch.randint(2**31, (2, 9, 7, 16), generator=torch.Generator().manual_seed(0))
    chosen = torch.tensor([TIE_ROUNDED_DOWN, *EDGES, *NANS])
    bits[:, 0, 0, : len(chosen)] = chosen
    bits[1] -= 2**31  # the sign
    return bits.int().view(torch.float32).movedim(-1, 1)


def assert_holds(split, values):
    is_lossy = values.view(torch.int32) & 0x1_FFFF == TIE_ROUNDED_DOWN & 0x1_FFFF
    expected = torch.where(is_lossy, values.nextafter(torch.zeros(())), values)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(split.high.cpu(), values.bfloat16(), **exactly)
    torch.testing.assert_close(split.joined().cpu(), expected, **exactly)


def test_in_torch():
    values = every_kind_of_value()
    assert_holds(SplitResidual(values, values.bfloat16(), low_part(values)), values)


def test_through_two_calls_that_add_nothing(kernels, guards):
    values, device = every_kind_of_value(), kernels.device
    zeros = torch.zeros_like(values, dtype=torch.bfloat16, device=device)
    branch = Branch(zeros, zeros.new_zeros(16, 16, 1, 1), None, Norm("given"))
    window = POINTWISE._replace(filters=16)
    config = ConvNormConfig(
        window, torch.bfloat16, IDENTITY, (torch.bfloat16, torch.int16), is_float32=True
    )
    residual = values.to(device)
    with cudnnfuse.record() as plans:
        for _ in range(2):
            _, residual = convolve_and_normalize(config, Operands((branch,), residual))
            assert isinstance(residual, SplitResidual)
            assert_holds(residual, values)
    kernels.assert_ran(plans)
    assert [plan._problem.residual for plan in plans] == [torch.float32, torch.int16]
