"""`group_norm_act` and `instance_norm_act`, against their stock namesakes in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cudnnfuse
from cudnnfuse import group_norm_act, instance_norm_act
from cudnnfuse._warmup.manifest import read_manifest
from cudnnfuse._warmup.rows import problems_of
from tests.support.backends import TORCH
from tests.support.oracle import assert_rounded_once, away_from_kinks, laid_out, stock_activation

FORMATS = [True, False]


def data(shape, device, dtype=torch.bfloat16, channels_last=True, offset=0):
    values = torch.randn(shape, device=device) * 2 + 0.5
    return laid_out(values.to(dtype), channels_last, offset)


def compare(target, input, groups, residual=None, activation="silu", grad=None, dtype=None):
    """`groups=None` is an instance norm. Asserts the output, the gradients and the backend."""
    vectors = torch.randn(2, input.shape[1], device=input.device).to(dtype or torch.float32)
    leaves = [x.detach().requires_grad_() for x in (input, *vectors, residual) if x is not None]
    wide = [x.detach().double().contiguous().requires_grad_() for x in leaves]
    value = torch.group_norm(wide[0], groups or input.shape[1], *wide[1:3]) + sum(wide[3:])
    expected = stock_activation(value, activation)
    if grad is None:
        grad = torch.randn_like(input) * away_from_kinks(value, activation)
    options = {"residual": leaves[3] if leaves[3:] else None, "activation": activation}
    with cudnnfuse.record() as plans:
        if groups:
            output = group_norm_act(leaves[0], groups, *leaves[1:3], **options)
        else:
            output = instance_norm_act(leaves[0], None, None, *leaves[1:3], **options)
        results = torch.autograd.grad(output, leaves, grad)
    target.assert_ran(plans)
    assert output.dtype == input.dtype
    assert_rounded_once(output, expected, "output", scale=value.detach().abs().max() + 1)
    wanted = torch.autograd.grad(expected, wide, grad.double())
    for at, (leaf, result, exact) in enumerate(zip(leaves, results, wanted, strict=True)):
        terms = (input.numel() / leaf.numel()) ** 0.5 * max(grad.abs().max(), wanted[0].abs().max())
        assert result.dtype == leaf.dtype
        assert_rounded_once(result, exact, f"gradient {at}", scale=terms + exact.abs().max())
    return output, plans


@pytest.mark.parametrize("channels_last", FORMATS)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((6, 24), 2),
        ((3, 35, 9), 5),
        ((1, 58, 5, 3), 1),
        ((4, 30, 1, 1), 3),
        ((2, 1, 8, 8), 1),
        ((2, 3, 7, 5), None),
        ((2, 16, 3, 4, 2), None),
    ],
    ids=str,
)
def test_ranks_and_widths(target, shape, groups, channels_last):
    input = data(shape, target.device, channels_last=channels_last)
    output, _ = compare(target, input, groups)
    assert (output.movedim(1, -1) if channels_last else output).is_contiguous()


@pytest.mark.parametrize("channels_last", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("adds", [False, True])
def test_the_instance_norms_that_cudnn_may_take(target, adds, activation, dtype, channels_last):
    input, residual = (data((2, 16, 8, 8), target.device, dtype, channels_last) for _ in range(2))
    _, plans = compare(target, input, None, residual if adds else None, activation)
    assert {plan.op for plan in plans} == {"instance_norm_act"}
    assert plans[0].pattern == "in" + "+add" * adds + "+relu" * bool(activation)


@pytest.mark.parametrize("channels_last", FORMATS)
def test_odd_operands(target, channels_last):
    shape, device = (2, 8, 3, 3), target.device
    input = data(shape, device, channels_last=channels_last)
    _, plans = compare(target, input, 2, data(shape, device, channels_last=not channels_last))
    assert [plan.pattern for plan in plans] == ["gn+add+silu"] * 2
    compare(target, input, 2, grad=input.new_ones(()).expand(shape))
    compare(target, input, 2, dtype=torch.bfloat16)
    compare(target, data(shape, device, channels_last=channels_last, offset=1), 2)
    compare(target, data((2, 16, 3, 6), device, channels_last=channels_last)[:, 8:, :, ::2], 2)


@pytest.mark.parametrize("channels_last", FORMATS)
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("kind", ["offset", "outlier", "constant", "nan"])
def test_hard_values(kernels, kind, groups, channels_last):
    input = data((2, 8, 32, 32), kernels.device, torch.float32, channels_last)
    bias = torch.randn(8, device=kernels.device)
    if kind == "offset":
        input += 1e4
    elif kind == "constant":
        input.fill_(3e37)
    else:
        input[0, 0, 0, 0] = 1e4 if kind == "outlier" else torch.nan
    with cudnnfuse.record() as plans:
        output, again = (
            group_norm_act(input, groups, None, bias, activation=None) for _ in range(2)
        )
    kernels.assert_ran(plans)
    assert torch.equal(output.view(torch.int32), again.view(torch.int32))
    grouped = input.double().reshape(2, groups, -1)
    var, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    expected = ((grouped - mean) / (var + 1e-5).sqrt()).view(input.shape) + bias.view(8, 1, 1)
    # At 1e4, a mean in fp32 is good to a thousandth of the deviation.
    scale = 100 if kind == "offset" else 1 + expected.abs().nan_to_num()
    assert_rounded_once(output, expected, scale=scale)


def check_running_statistics(target, run):
    input = data((3, 16, 4, 6), target.device).requires_grad_()
    buffers = [torch.rand(16, device=target.device) + 0.5 for _ in range(2)]
    wide = [buffer.double() for buffer in buffers]
    with cudnnfuse.record() as plans:
        run(lambda x: instance_norm_act(x, *buffers, momentum=0.3, activation="silu"), input)
    target.assert_ran(plans)
    F.instance_norm(input.detach().double(), *wide, momentum=0.3)
    for buffer, expected in zip(buffers, wide, strict=True):
        assert_rounded_once(buffer, expected)
    return input.detach(), buffers, wide


WAYS = {
    "eager": lambda function, x: function(x).sum().backward(),
    "checkpoint": lambda function, x: checkpoint(function, x, use_reentrant=False).sum().backward(),
    "compile": lambda function, x: torch.compile(function, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_running_statistics_move_once_and_serve_eval_mode(target, way):
    input, buffers, wide = check_running_statistics(target, WAYS[way])
    output = instance_norm_act(input, *buffers, use_input_stats=False)
    assert_rounded_once(
        output, F.instance_norm(input.double(), *wide, use_input_stats=False).relu()
    )


def test_the_kernel_reports_each_samples_statistics(kernels):
    check_running_statistics(kernels, WAYS["eager"])


def test_an_empty_batch(target):
    input = data((0, 8, 3, 3), target.device).requires_grad_()
    weight, mean, var = torch.ones(3, 8, device=target.device)
    weight = weight.clone().requires_grad_()
    outputs = group_norm_act(input, 2, weight), instance_norm_act(input, mean, var, weight)
    sum(outputs).sum().backward()
    assert input.grad.shape == outputs[0].shape == input.shape
    assert (weight.grad == 0).all() and (mean == 1).all() and (var == 1).all()


def test_autocast_keeps_the_dtype_and_saves_nothing_wider(target):
    input = data((2, 16, 8, 8), target.device).requires_grad_()
    with torch.autocast(target.device, torch.bfloat16):
        output = group_norm_act(input, 4, torch.ones(16, device=target.device), activation="silu")
    assert output.dtype == torch.bfloat16
    saved = [x for x in output.grad_fn.saved_tensors if x is not None and x.nbytes >= input.nbytes]
    assert [x.data_ptr() for x in saved] == [input.data_ptr()]


def test_transforms_and_export():
    input, weight = (
        torch.randn(3, 2, 8, 5, dtype=torch.float64),
        torch.randn(8, dtype=torch.float64),
    )

    class Norms(torch.nn.Module):
        def forward(self, x):
            return instance_norm_act(
                group_norm_act(x, 2, weight, activation="silu"), activation=None
            )

    expected = torch.stack([F.instance_norm(F.silu(F.group_norm(x, 2, weight))) for x in input])
    torch.testing.assert_close(torch.vmap(Norms())(input), expected)
    exported = torch.export.export(Norms(), (input[0],))
    assert not any("cudnnfuse" in str(node.target) for node in exported.graph.nodes)
    torch.testing.assert_close(exported.module()(input[1]), expected[1])


X, VECTOR = torch.zeros(2, 8, 3), torch.ones(8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: group_norm_act(X, 3), ValueError, "divide the 8 channels of input, got 3"),
        (lambda: group_norm_act(X, 0), ValueError, "num_groups must be positive"),
        (lambda: group_norm_act(X, 2.0), TypeError, "num_groups must be an integer"),
        (lambda: group_norm_act(X.long(), 2), TypeError, "input must be"),
        (lambda: group_norm_act(VECTOR, 2), ValueError, "2 to 5 dimensions"),
        (lambda: group_norm_act(X, 2, VECTOR[1:]), ValueError, r"weight has shape \(7,\)"),
        (lambda: group_norm_act(X, 2, None, VECTOR.to("meta")), ValueError, "bias is on meta"),
        (lambda: group_norm_act(X, 2, eps=-1), ValueError, "eps must be positive"),
        (lambda: group_norm_act(X, 2, residual=X[1:]), ValueError, "residual has shape"),
        (lambda: group_norm_act(X, 2, activation="rleu"), ValueError, "rleu"),
        (lambda: instance_norm_act(X[..., :1]), ValueError, "more than 1 spatial element"),
        (lambda: instance_norm_act(X, VECTOR), ValueError, "got only running_mean"),
        (lambda: instance_norm_act(X, use_input_stats=False), ValueError, "needed in eval mode"),
        (lambda: instance_norm_act(X, momentum=None), TypeError, "momentum must be a number"),
        (lambda: cudnnfuse.plan_for(X, op="group_norm_act"), TypeError, "num_groups must be"),
        (lambda: cudnnfuse.plan_for(X, num_groups=2), ValueError, "num_groups goes with"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_plan_for_names_the_plans_that_run(target):
    input = data((2, 16, 4, 4), target.device)
    for groups, op in ((4, "group_norm_act"), (None, "instance_norm_act")):
        for plan in compare(target, input, groups)[1]:
            keys = {"direction": plan.direction, "activation": "silu", "num_groups": groups}
            assert cudnnfuse.plan_for(input, op=op, **keys) == plan


def test_recorded_plans_make_a_manifest(tmp_path):
    input = data((2, 16, 4, 4), "cpu")
    plans = [plan for groups in (4, None) for plan in compare(TORCH, input, groups)[1]]
    cudnnfuse.save_manifest(plans, tmp_path / "norms.toml")
    assert read_manifest(tmp_path / "norms.toml", input.device) == [x._problem for x in plans]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "num_groups is missing"),
        ({"num_groups": 3}, "must divide the 8 channels"),
        ({"num_groups": 2, "stage": "apply"}, "stage does not apply"),
        ({"num_groups": 2, "residual": "running"}, "unknown residual"),
        ({"num_groups": 2, "shifts": [{"axes": "c"}] * 3}, "up to 2 tables"),
        ({"num_groups": 2, "shifts": [{"axes": "c", "dtype": "fp16"}]}, "that of the data"),
        ({"num_groups": 2, "op": "batch_norm_act"}, "num_groups does not apply"),
    ],
    ids=str,
)
def test_bad_manifest_rows(keys, message):
    row = {"op": "group_norm_act", "shape": [2, 8], "dtype": "bfloat16", **keys}
    with pytest.raises(ValueError, match=message):
        problems_of(row, torch.device("cpu"))
