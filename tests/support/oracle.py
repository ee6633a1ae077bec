"""Runs one fused call and its backward beside stock torch in fp64, and compares every element."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._api.modules import read_norm
from cudnnfuse._ops import Window, parse_activation

ACTIVATIONS = [
    None,
    "relu",
    "relu6",
    "leaky_relu",
    "silu",
    "hardswish",
    "gelu",
    "gelu_tanh",
    "mish",
    "sigmoid",
    "tanh",
    "elu",
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]

_KINKS = {"relu": (0,), "leaky_relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3), "elu": (0,)}
_NORMS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}

# What fp32 arithmetic may add to the one rounding, as a share of the terms that make up a result.
FP32_NOISE = 1e-5


def assert_rounded_once(actual, expected, name="result", *, scale=None, noise=FP32_NOISE):
    """`actual` is the fp64 `expected` rounded to its dtype, give or take fp32 noise.

    `scale` is the size of the terms behind each element; by default, the largest expected value.
    """
    assert actual.shape == expected.shape, name
    kind = torch.finfo(actual.dtype)
    actual, expected = actual.detach().double(), expected.detach().to(actual.device)
    finite = expected.isfinite()
    if scale is None:
        scale = expected[finite].abs().max() if finite.any() else 0.0
    allowed = kind.eps / 2 * expected.abs().clamp(min=kind.smallest_normal) + noise * scale
    same_special = (actual == expected) | (actual.isnan() & expected.isnan())
    wrong = ~torch.where(finite, (actual - expected).abs() <= allowed, same_special)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} of {wrong.numel()} elements are wrong, the first at {at}: "
            f"{actual[at].item()} instead of {expected[at].item()}"
        )


def laid_out(values, channels_last, offset=0, gap=0):
    """A copy that starts `offset` elements into its buffer, among `gap` more channels of NaN."""
    if gap:
        others = values.new_full((len(values), gap, *values.shape[2:]), torch.nan)
        return laid_out(torch.cat([values, others], 1), channels_last, offset)[:, :-gap]
    ordered = values.movedim(1, -1) if channels_last else values
    buffer = values.new_empty(values.numel() + offset)
    placed = buffer[offset:].view(ordered.shape).copy_(ordered)
    return placed.movedim(-1, 1) if channels_last else placed


def random_norm(rank, channels, device, training=True, **settings):
    """A stock batch norm whose parameters and buffers are all far from their defaults."""
    bn = _NORMS[rank](channels, **settings).train(training)
    with torch.no_grad():
        if bn.affine:
            bn.weight.uniform_(0.5, 3).mul_(torch.randn(channels).sign())
            bn.bias.normal_()
        if bn.track_running_stats:
            bn.running_mean.normal_()
            bn.running_var.uniform_(0.5, 4)
            bn.num_batches_tracked.fill_(3)
    return bn.to(device)


def stock_activation(value, activation):
    if isinstance(activation, nn.Module):
        return activation(value)
    if activation == "gelu_tanh":
        return F.gelu(value, approximate="tanh")
    return value if activation is None else getattr(F, activation)(value)


def away_from_kinks(value, activation, margin=1e-3):
    """False where fp32 and fp64 may fairly disagree on the activation's slope."""
    safe = torch.ones_like(value, dtype=torch.bool)
    for kink in _KINKS.get(parse_activation(activation).name, ()):
        safe &= (value.detach() - kink).abs() > margin
    return safe


@dataclass(frozen=True)
class Case:
    shape: tuple = (4, 16, 5, 3)
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    activation: object = "relu"
    training: bool = True
    residual: str | None = None  # "plain", or its own norm's mode: "training" or "eval"
    offset: int = 0  # elements by which every operand starts into its buffer
    gap: int = 0  # the first operand is a slice of a tensor with so many more channels, and so on
    mean: float = 0.5
    deviation: float = 2.0
    pool: Window | None = None
    twin: bool = False

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return ",".join(changed).replace(" ", "").replace("torch.", "") or "default"

    def sample(self, device, shape=None, gaps=1):
        values = torch.randn(shape or self.shape, device=device) * self.deviation + self.mean
        return laid_out(values.to(self.dtype), self.channels_last, self.offset, self.gap * gaps)


def check_case(case, target):
    """Assert the output, every gradient, the buffers and the backend. Returns the plans run."""
    device, rank, channels = target.device, len(case.shape), case.shape[1]
    modules = [random_norm(rank, channels, device, case.training)]
    if case.residual in ("training", "eval"):
        training = case.residual == "training"
        modules.append(random_norm(rank, channels, device, training, eps=1e-3, momentum=0.3))
    tensors = [
        case.sample(device, gaps=1 + i).requires_grad_() for i in range(1 + bool(case.residual))
    ]

    references = [copy.deepcopy(module).double() for module in modules]
    wide = [tensor.detach().double().contiguous().requires_grad_() for tensor in tensors]
    value = sum(bn(x) for bn, x in zip([*references, nn.Identity()], wide, strict=False))
    expected = stock_activation(value, case.activation)
    safe = away_from_kinks(value, case.activation)
    if case.pool:
        expected, index = F.max_pool2d(expected, *case.pool[:3], return_indices=True)
        safe = safe.flatten(2).gather(2, index.flatten(2)).view(index.shape)
    grads = [case.sample(device, expected.shape, 3 + i).mul_(safe) for i in range(1 + case.twin)]
    total_grad = sum(grads).double()  # added in their own dtype, as autograd would
    expected.backward(total_grad)

    with cudnnfuse.record() as plans:
        outputs = _run(case, modules, tensors)
        torch.autograd.backward(outputs, grads)
    target.assert_ran(plans)
    assert [plan.direction for plan in plans] == ["forward", "backward"]
    assert [plan._problem.pitched for plan in plans] == [case.gap > 0] * 2

    output = outputs[0]
    assert output.dtype == case.dtype
    assert (output.movedim(1, -1) if case.channels_last else output).is_contiguous()
    assert_rounded_once(output, expected, "output", scale=value.detach().abs().max() + 1)
    _check_gradients(modules, references, tensors, wide, total_grad)
    for module, reference in zip(modules, references, strict=True):
        assert_rounded_once(module.running_mean, reference.running_mean, "running_mean", scale=1)
        assert_rounded_once(module.running_var, reference.running_var, "running_var")
        assert module.num_batches_tracked == reference.num_batches_tracked
    return plans


def _run(case, modules, tensors):
    input, residual = [*tensors, None][:2]
    if case.pool or case.twin:  # fusions that only `fuse` asks for
        norms = tuple(map(read_norm, modules))
        activation = parse_activation(case.activation)
        result = routing.normalize(input, residual, norms, activation, case.pool, case.twin)
        return list(result) if case.twin else [result]
    bn, residual_bn = [*modules, None][:2]
    options = {"residual": residual, "residual_bn": residual_bn, "activation": case.activation}
    return [cudnnfuse.apply_bn(bn, input, **options)]


def _check_gradients(modules, references, tensors, wide, total_grad):
    """Gradients are differences and sums that may cancel, so they are judged by their terms."""
    largest = total_grad.abs().max()
    axes = [0, *range(2, total_grad.dim())]
    sum_scale = total_grad.square().sum(axes).sqrt() + total_grad.sum(axes).abs() + largest
    for index, (tensor, reference) in enumerate(zip(tensors, wide, strict=True)):
        gain = 1.0
        if index < len(references):
            bn = references[index]
            var = reference.detach().var(axes, correction=0) if bn.training else bn.running_var
            gain = (bn.weight.detach().abs() * (var + bn.eps).rsqrt()).max()
        assert tensor.grad.dtype == tensor.dtype
        assert_rounded_once(tensor.grad, reference.grad, f"gradient {index}", scale=largest * gain)
    for module, reference in zip(modules, references, strict=True):
        for name in ("weight", "bias"):
            actual, expected = getattr(module, name).grad, getattr(reference, name).grad
            assert_rounded_once(actual, expected, f"{name}.grad", scale=sum_scale + expected.abs())
