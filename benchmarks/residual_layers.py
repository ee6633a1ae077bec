"""The suites for two norms that meet in one add, and for SyncBatchNorm."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import nn

import cudnnfuse

from . import report
from .norm_layers import eager, fused, layer_inputs, preactivation
from .workload import Peer, Workload, random_norm


def sum_of_norms(modules, input, residual):
    return modules[0](input) + modules[1](residual)


def apply_bn_twice(modules, input, residual):
    shortcut = cudnnfuse.apply_bn(modules[1], residual, activation=None)
    return cudnnfuse.apply_bn(modules[0], input, residual=shortcut)


def apply_bn_once(modules, input, residual):
    return cudnnfuse.apply_bn(modules[0], input, residual=residual, residual_bn=modules[1])


def measure_two_norms(layer, device, prepare_only):
    norms = [random_norm(nn.BatchNorm2d, layer.shape[1]) for _ in range(2)]
    workload = Workload(norms, partial(layer_inputs, layer, device), sum_of_norms, device)
    peers = {"twice": Peer(apply_bn_twice), "once": Peer(apply_bn_once)}
    return _measured(layer, workload, peers, prepare_only)


class TorchSynchronised(torch.autograd.Function):
    """The five kernels of torch's SyncBatchNorm, with nothing between them."""

    @staticmethod
    def forward(ctx, input, weight, bias, bn, counts):
        mean, invstd = torch.batch_norm_stats(input, bn.eps)
        running = bn.running_mean, bn.running_var, bn.momentum
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            input, mean[None], invstd[None], *running, bn.eps, counts[0]
        )
        ctx.save_for_backward(input, mean, invstd, weight, counts[1])
        return torch.batch_norm_elemt(input, weight, bias, mean, invstd, bn.eps)

    @staticmethod
    def backward(ctx, grad):
        *saved, count = ctx.saved_tensors
        *sums, d_weight, d_bias = torch.batch_norm_backward_reduce(grad, *saved, True, True, True)
        d_input = torch.batch_norm_backward_elemt(grad, *saved, *sums, count)
        return d_input, d_weight, d_bias, None, None


def torch_synchronised(counts, modules, input, residual=None):
    if not input.is_cuda:  # torch has these kernels for GPUs alone
        return eager(modules, input, residual)
    bn = modules[0]
    output = TorchSynchronised.apply(input, bn.weight, bn.bias, bn, counts)
    return (output if residual is None else output.add_(residual)).relu_()


@contextmanager
def collectives_left_out():
    """Take the synchronised path on one rank, whose own sums are then the batch's."""
    group = object()
    with (
        mock.patch("cudnnfuse._api.modules.process_group", lambda bn: group),
        mock.patch("cudnnfuse._ops.norm.collectives._all_gather", lambda sent, group: sent),
        mock.patch("torch.distributed.all_reduce", lambda tensor, group: None),
    ):
        yield


def measure_synchronised(layer, device, prepare_only):
    bn = random_norm(nn.SyncBatchNorm, layer.shape[1])
    workload = Workload([bn], partial(layer_inputs, layer, device), preactivation, device)
    count = layer.shape[0] * layer.shape[2] * layer.shape[3]
    counts = [torch.tensor([count], dtype=t, device=device) for t in (torch.float32, torch.int32)]
    peers = {
        "torch": Peer(partial(torch_synchronised, counts)),
        "auto": Peer(fused, collectives_left_out),
    }
    return _measured(layer, workload, peers, prepare_only)


def _measured(layer, workload, peers, prepare_only):
    results = {name: workload.measure(x, prepare_only=prepare_only) for name, x in peers.items()}
    return report.Row(str(layer), layer.repeats, results)
