"""Whole residual units at batch 256: two norms in one add, and SyncBatchNorm."""

import argparse
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import nn

import cudnnfuse

from . import layers, report, timing
from .layers import layer_inputs
from .suites import PROJECTION_SHORTCUTS, RESNET50
from .workload import Peer, Workload, random_norm


def sum_of_norms(modules, input, residual):
    return modules[0](input) + modules[1](residual)


def apply_bn_twice(modules, input, residual):
    shortcut = cudnnfuse.apply_bn(modules[1], residual, activation=None)
    return cudnnfuse.apply_bn(modules[0], input, residual=shortcut)


def apply_bn_once(modules, input, residual):
    return cudnnfuse.apply_bn(modules[0], input, residual=residual, residual_bn=modules[1])


def two_norms(layer, batch, device):
    layer = layer.at_batch(batch)
    norms = [random_norm(nn.BatchNorm2d, layer.shape[1]) for _ in range(2)]
    workload = Workload(norms, partial(layer_inputs, layer, device), sum_of_norms, device)
    return str(layer), workload, {"twice": Peer(apply_bn_twice), "once": Peer(apply_bn_once)}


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
        return layers.eager(modules, input, residual)
    bn = modules[0]
    output = TorchSynchronised.apply(input, bn.weight, bn.bias, bn, counts)
    return (output if residual is None else output.add_(residual)).relu_()


@contextmanager
def collectives_left_out():
    """Take the synchronised path on one rank, whose own sums are then the batch's."""
    group = object()
    with (
        mock.patch("cudnnfuse._api.modules.process_group", lambda bn: group),
        mock.patch("cudnnfuse._ops.norm.collectives._all_gather", lambda sent, group: sent[None]),
        mock.patch("torch.distributed.all_reduce", lambda tensor, group: None),
    ):
        yield


def synchronised(layer, batch, device):
    layer = layer.at_batch(batch)
    bn = random_norm(nn.SyncBatchNorm, layer.shape[1])
    workload = Workload([bn], partial(layer_inputs, layer, device), layers.preactivation, device)
    count = layer.shape[0] * layer.shape[2] * layer.shape[3]
    counts = [torch.tensor([count], dtype=t, device=device) for t in (torch.float32, torch.int32)]
    peers = {
        "torch": Peer(partial(torch_synchronised, counts)),
        "auto": Peer(layers.fused, collectives_left_out),
    }
    return str(layer), workload, peers


# For each comparison: what sets a row up, and the rows with their weights.
COMPARISONS = {
    "two-norms": (two_norms, dict.fromkeys(PROJECTION_SHORTCUTS, 1)),
    "synchronised": (synchronised, {layer: layer.repeats for layer in RESNET50}),
}


def measure_row(comparison, subject, options, device):
    set_up, repeats = COMPARISONS[comparison]
    label, workload, peers = set_up(subject, options.batch, device)
    results = {
        name: workload.measure(peer, prepare_only=options.prepare) for name, peer in peers.items()
    }
    return report.Row(label, repeats[subject], results)


def print_comparison(comparison, rows):
    report.print_times(comparison, rows, ran=("once", "auto"))
    baseline, *peers = rows[0].peers
    for peer in peers:
        report.print_ratio(rows, peer, baseline)
    if comparison == "two-norms":
        lines = [
            [row.label, *(report.number(m.peak_bytes / 1e6) for m in row.peers.values())]
            for row in rows
        ]
        report.print_table("peak of memory beyond the inputs: MB", ["", baseline, *peers], lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", nargs="+", choices=COMPARISONS, default=[*COMPARISONS])
    report.add_common_options(parser)
    options = parser.parse_args(arguments)
    device = timing.default_device()
    machine = report.describe_machine(device)
    torch.manual_seed(0)
    jobs = [(name, subject) for name in options.comparisons for subject in COMPARISONS[name][1]]
    jobs = report.share_of(jobs, options.share)
    if not options.prepare:
        print(machine)
    tables = {}
    for comparison in options.comparisons:
        subjects = [subject for name, subject in jobs if name == comparison]
        with timing.capturable(device):
            rows = [measure_row(comparison, subject, options, device) for subject in subjects]
        tables[comparison] = rows
        if rows and not options.prepare:
            print_comparison(comparison, rows)
    report.conclude(tables, machine, options.json)


if __name__ == "__main__":
    main()
