"""Where the Gram route pays: an expanding 1x1 convolution and its norm, fused and apart.

A step is forward and backward in bf16, with the narrowing 1x1 convolution that follows in a
bottleneck. The tests check the values; this only times them.
"""

import argparse
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from cudnnfuse._api import routing
from cudnnfuse._api.conv_norm import convolve_and_normalize, convolve_as_consumer
from cudnnfuse._api.modules import read_norm
from cudnnfuse._api.resnet_unit import window_of
from cudnnfuse._ops import parse_activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm.passes import ConvNormConfig, Operands
from cudnnfuse._ops.conv_norm.problem import Branch

from . import report, timing
from .workload import random_tensor


class Layer(NamedTuple):
    batch: int
    channels: int
    filters: int
    side: int
    activation: str = "relu"
    is_bottleneck: bool = True

    def __str__(self):
        batch, channels, filters, side, activation, _ = self
        return f"{batch}x{channels}x{side}x{side} to {filters}, {activation}"


_EXPANSIONS = (16, 112), (24, 56), (32, 28), (64, 14), (112, 14), (160, 7)
LAYERS = [
    *(Layer(n, 64 << i, 256 << i, 56 >> i) for n in (256, 128, 32, 8) for i in range(4)),
    *(Layer(128, 128 << i, 256 << i, 56 >> i) for i in range(3)),
    *(
        Layer(128, c, 6 * c, side, name, False)
        for name in ("relu6", "silu")
        for c, side in _EXPANSIONS
    ),
]


def apart(modules, activation, input, residual):
    conv, bn, consumer = modules
    results = routing.normalize(conv(input), residual, (read_norm(bn),), activation, None, True)
    return results[:1] if residual is None else (results[0], consumer(results[1]))


def as_one_op(modules, activation, input, residual):
    conv, bn, consumer = modules
    config = ConvNormConfig(window_of(conv), input.dtype, activation, (input.dtype,))
    branches = (Branch(input, conv.weight, None, read_norm(bn)),)
    if residual is None:
        return convolve_and_normalize(config, Operands(branches))
    operands = Operands(branches, residual, consumer_weight=consumer.weight)
    output, consumed, proxy = convolve_and_normalize(config, operands)
    return output, convolve_as_consumer(proxy, consumed, consumer.weight, None)


def measure(layer, device, shows_kernels):
    batch, channels, filters, side, activation, is_bottleneck = layer
    convs = [
        nn.Conv2d(*sizes, 1, bias=False) for sizes in ((channels, filters), (filters, channels))
    ]
    convs = [conv.to(device, torch.bfloat16, memory_format=torch.channels_last) for conv in convs]
    modules = convs[0], nn.BatchNorm2d(filters, device=device), convs[1]
    parameters = [p for module in modules[: 2 + is_bottleneck] for p in module.parameters()]

    def images(count):
        return random_tensor((batch, count, side, side), torch.bfloat16, True, device)

    def step(forward, inputs, grads):
        outputs = forward(modules, parse_activation(activation), *[*inputs, None][:2])
        return torch.autograd.grad(outputs, [*inputs, *parameters], grads)[0]

    counts = (channels, filters)[: 1 + is_bottleneck], (filters, channels)[: 1 + is_bottleneck]
    copies = timing.copies_for_cold_cache(4 * batch * side * side * filters, device)
    operands = [
        ([images(count).requires_grad_() for count in counts[0]], list(map(images, counts[1])))
        for _ in range(min(copies, 8))
    ]
    times = []
    for forward in (apart, as_one_op):
        steps = [partial(step, forward, *each) for each in operands]
        steps[0]()
        times.append(timing.device_time(steps, device)[0])
        if shows_kernels:
            print_kernels(f"{layer}, {forward.__name__}", steps)
    return times


def print_kernels(title, steps):
    with profile(activities=[ProfilerActivity.CUDA]) as run:
        for step in steps:
            step()
        torch.cuda.synchronize()
    print(title)
    for event in run.key_averages():
        if microseconds := event.self_device_time_total / len(steps):
            print(f"{microseconds:9.1f} us {event.count // len(steps):2} x {event.key[:90]}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="also list each route's kernels")
    options = parser.parse_args(arguments)
    device = timing.default_device()
    print(report.describe_machine(device))
    lines = []
    for layer in LAYERS if device.type == "cuda" else [Layer(2, 8, 32, 4)]:
        with timing.capturable(device):
            times = measure(layer, device, options.kernels and device.type == "cuda")
        rows = layer.batch * layer.side**2
        pays = rules.gram_pays(device, rows, [layer.channels], layer.filters)
        figures = *map(report.number, times), report.number(times[0] / times[1], 2)
        lines.append([str(layer), *figures, "fused" if pays else "apart"])
    report.print_table("us a step", ["", "apart", "fused", "ratio", "the rule takes"], lines)


if __name__ == "__main__":
    main()
