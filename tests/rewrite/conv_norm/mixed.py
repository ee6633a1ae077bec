"""Runs a fused model under autocast beside its stock twin, which also runs in fp64."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.models.resnet import Bottleneck

import cudnnfuse
from tests.rewrite.twins import assert_ran_on, patterns


def randomised(model):
    """Norms far from their defaults, but with most gates open, as few can then flip."""
    for name, vector in model.state_dict().items():
        if vector.dim() == 1 and "conv" not in name:
            is_gain = name.endswith(("weight", "running_var"))
            vector.copy_(
                torch.rand_like(vector) + 0.5 if is_gain else torch.randn_like(vector) * 0.3
            )
    return model


def stage(channels, width, stride=1, norm=nn.BatchNorm2d, blocks=2):
    projection = nn.Sequential(
        nn.Conv2d(channels, 4 * width, 1, stride, bias=False), norm(4 * width)
    )
    first = Bottleneck(channels, width, stride, projection, norm_layer=norm)
    return [first, *(Bottleneck(4 * width, width, norm_layer=norm) for _ in range(blocks - 1))]


def bottlenecks(norm=nn.BatchNorm2d):
    return randomised(nn.Sequential(*stage(8, 8, 1, norm), *stage(32, 16, 2, norm)))


def step(model, input, call=None, dtype=torch.bfloat16):
    """Everything that one forward and backward pass computes, by name."""
    input = input.detach().clone().requires_grad_(input.requires_grad)
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(input.device.type, dtype, enabled=input.dtype != torch.float64):
        outputs = tree_leaves((call or model)(input))
    generator = torch.Generator().manual_seed(2)
    grads = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    if wanted := [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]:
        torch.autograd.backward(*zip(*wanted, strict=True))
    return {
        **{f"output {at}": output.detach() for at, output in enumerate(outputs)},
        **{f"{name}.grad": x.grad for name, x in (("input", input), *model.named_parameters())},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def assert_as_exact(actual, stock, exact):
    """The root mean square of each tensor's errors, since one flipped gate decides the largest.

    In a small tensor even that is one draw, so each kind of tensor is judged together, and each
    alone against stock's worst of its kind.
    """
    errors = {}
    for name, value in actual.items():
        assert (value is None) == (stock[name] is None), name
        if value is not None:
            assert (value.shape, value.dtype) == (stock[name].shape, stock[name].dtype), name
            size = exact[name].double().norm().clamp(min=1e-2 * value.numel() ** 0.5)
            pair = [float((x - exact[name]).double().norm() / size) for x in (value, stock[name])]
            kind = name.rpartition(".")[2].split()[0]
            errors.setdefault(kind, {})[name] = pair
    for kind, pairs in errors.items():
        own, stocks = (torch.tensor(column) for column in zip(*pairs.values(), strict=True))
        assert own.norm() <= 2 * stocks.norm() + 1e-6, (kind, pairs)
        assert own.max() <= 2 * stocks.max() + 1e-6, (kind, pairs)


def images(device, shape=(8, 8, 12, 12), requires_grad=True):
    input = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    return input.requires_grad_(requires_grad)


def check(model, input, call=lambda model: model, steps=1, dtype=torch.bfloat16, **options):
    """Returns the last step's plans."""
    is_last = options.pop("channels_last", True)
    model = model.to(
        input.device, memory_format=torch.channels_last if is_last else torch.contiguous_format
    )
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    cudnnfuse.fuse(model, **options)
    for _ in range(steps):
        with cudnnfuse.record() as plans:
            actual = step(model, input, call(model), dtype)
        expected = step(stock, input, call(stock), dtype)
        assert_as_exact(actual, expected, step(exact, input.double(), call(exact)))
        for name in filter(lambda name: name.startswith("output"), actual):
            assert actual[name].stride() == expected[name].stride(), name
    assert_ran_on(input.device.type, plans)
    return plans


def check_second_derivative(model, input, wanted, compares=lambda name: True):
    """Penalises the gradient of `wanted(model, input)`, and returns the plans that ran."""

    def penalty(model, input):
        with torch.autocast(input.device.type, torch.bfloat16, input.dtype != torch.float64):
            loss = model(input).sin().sum()
        (grad,) = torch.autograd.grad(loss, wanted(model, input), create_graph=True)
        grad.square().sum().backward()
        return {f"{name}.grad": x.grad for name, x in model.named_parameters() if compares(name)}

    model = model.to(input.device, memory_format=torch.channels_last)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    with cudnnfuse.record() as plans:
        actual = penalty(cudnnfuse.fuse(model), input)
    assert_as_exact(actual, penalty(stock, input), penalty(exact, input.double()))
    return plans


def units(plans, direction="forward"):
    return patterns([plan for plan in plans if plan.op == "conv_norm_act"], direction)
