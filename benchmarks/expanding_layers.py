"""The suite that shows where the Gram route pays: an expanding 1x1 convolution and its norm.

A step is forward and backward in bf16, with the narrowing 1x1 convolution that follows in a
bottleneck. The tests check the values; this only times them.
"""

from functools import partial

import torch
from torch import nn

import cudnnfuse
from cudnnfuse._api import routing
from cudnnfuse._api.conv_norm import convolve_and_normalize, convolve_as_consumer
from cudnnfuse._api.modules import read_norm
from cudnnfuse._api.resnet_unit import window_of
from cudnnfuse._ops import parse_activation
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm.passes import ConvNormConfig, Operands
from cudnnfuse._ops.conv_norm.problem import Branch

from . import report, timing
from .workload import Measurement, random_tensor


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


def measure(layer, device, prepare_only):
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
    results = {}
    for name, forward in (("apart", apart), ("fused", as_one_op)):
        steps = [partial(step, forward, *each) for each in operands]
        with cudnnfuse.record() as plans:
            steps[0]()
        results[name] = Measurement(backends=[plan.backend for plan in plans])
        if not prepare_only:
            results[name].peak_bytes = timing.peak_bytes(steps[0], device)
            results[name].time = timing.device_time(steps, device)[0]
    pays = rules.gram_pays(device, batch * side**2, [channels], filters)
    return report.Row(f"{layer} (the rule takes {'fused' if pays else 'apart'})", 1, results)
