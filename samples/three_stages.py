"""One batch norm + add + ReLU by hand: statistics, finalize, scale-bias-add-ReLU."""

import copy

import torch
from torch import nn

import cudnnfuse


def in_stages(bn, input, residual):
    stats = cudnnfuse.bn_stats(input)
    folded = cudnnfuse.bn_finalize(
        stats,
        bn.running_mean,
        bn.running_var,
        bn.weight,
        bn.bias,
        bn.momentum,
        bn.eps,
        num_batches_tracked=bn.num_batches_tracked,
    )
    return cudnnfuse.scale_bias_add_relu(input, folded.scale, folded.bias, residual=residual)


def in_stock_torch(bn, input, residual):
    return torch.relu(bn(input) + residual)


def step(layer, bn, input, residual):
    output = layer(bn, input, residual)
    input_grad, weight_grad = torch.autograd.grad(output.square().sum(), [input, bn.weight])
    return {
        "output": output.detach(),
        "input's gradient": input_grad,
        "weight's gradient": weight_grad,
        "running variance": bn.running_var,
    }


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bn = nn.BatchNorm2d(64, device=device)
    input, residual = (
        torch.randn(8, 64, 14, 14, device=device).to(memory_format=torch.channels_last)
        for _ in range(2)
    )
    input.requires_grad_()

    expected = step(in_stock_torch, copy.deepcopy(bn), input, residual)
    with cudnnfuse.record() as plans:
        results = step(in_stages, bn, input, residual)

    for plan in plans:
        print(f"{plan.op:20} {plan.direction:8} on the {plan.backend} backend: {plan.reason}")
    for name, result in results.items():
        error = (result - expected[name]).abs().max() / expected[name].abs().max()
        print(f"{name:20} differs from stock torch by {error:.1e} of its largest value")


if __name__ == "__main__":
    main()
