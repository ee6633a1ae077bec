"""A norm with its add and its activation, stock and fused, and random inputs for it."""

import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from .workload import random_tensor


def preactivation(modules, input, residual=None):
    output = modules[0](input)
    return output if residual is None else output.add_(residual)


def eager(modules, input, residual=None):
    norm = modules[0]
    if isinstance(norm, nn.GroupNorm):
        return getattr(F, norm.activation)(norm(input), inplace=True)
    return preactivation(modules, input, residual).relu_()


def fused(modules, input, residual=None):
    norm = modules[0]
    if isinstance(norm, nn.GroupNorm):
        operands = norm.num_groups, norm.weight, norm.bias, norm.eps
        return cudnnfuse.group_norm_act(input, *operands, activation=norm.activation)
    return cudnnfuse.apply_bn(norm, input, residual=residual)


def layer_inputs(layer, device):
    return [
        random_tensor(layer.shape, torch.bfloat16, layer.channels_last, device).requires_grad_()
        for _ in range(1 + layer.add)
    ]
