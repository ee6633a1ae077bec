"""Single layers in bf16, forward and backward back to back, beside the peers.

Most suites are of a norm with its add and its activation. The suites two-norms, synchronised and
gram each compare two ways to run one layer, so --peers, --pitched and --host do not apply to them.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import cudnnfuse

from . import expanding_layers, report, residual_layers, timing
from .norm_layers import eager, fused, layer_inputs, preactivation
from .suites import SUITES
from .workload import Peer, Workload, random_norm

NORM_FOR_RANK = {2: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


class SampleNorm(nn.GroupNorm):
    """Stock group or instance norm, with fp32 parameters and a result in the input's dtype."""

    def __init__(self, layer, channels):
        super().__init__(layer.groups, channels)
        self.activation = layer.activation

    def forward(self, input):
        if self.num_groups == self.num_channels:
            return F.instance_norm(input, weight=self.weight, bias=self.bias, eps=self.eps)
        return super().forward(input.float()).to(input.dtype)  # as autocast runs it


def on_backend(forward, name, **options):
    return Peer(forward, partial(cudnnfuse.use_backend, name, **options))


def compiled():
    torch.compiler.reset()  # or later rows would pass the recompile limit and run eagerly
    return Peer(torch.compile(eager, dynamic=False, fullgraph=True))


PEERS = {
    "eager": partial(Peer, eager),
    "compile": compiled,
    "cudnn": partial(on_backend, fused, "cudnn"),
    "cuda": partial(on_backend, fused, "cuda"),
    "auto": partial(on_backend, fused, "auto"),
    "untuned": partial(on_backend, fused, "auto", tuned=False),
}


# What measures a row of each suite that has two peers of its own, the baseline first.
PAIRED_SUITES = {
    "two-norms": residual_layers.measure_two_norms,
    "synchronised": residual_layers.measure_synchronised,
    "gram": expanding_layers.measure,
}


def as_slice(tensor):
    """The same values, as the second half of the channels of a channels-last tensor."""
    rows = tensor.detach().movedim(1, -1)
    wide = torch.cat([rows, rows], -1).contiguous().movedim(-1, 1)
    return wide[:, tensor.shape[1] :].requires_grad_(tensor.requires_grad)


def measure_layer(layer, options, device, host):
    kind = partial(SampleNorm, layer) if layer.groups else NORM_FOR_RANK[len(layer.shape)]
    norm, make_inputs = random_norm(kind, layer.shape[1]), partial(layer_inputs, layer, device)
    activation = getattr(F, layer.activation)
    make_workload = partial(Workload, [norm], make_inputs, preactivation, activation=activation)
    workload = make_workload(device)
    results = {
        name: workload.measure(PEERS[name](), prepare_only=options.prepare, host=host)
        for name in options.peers
    }
    if options.pitched:
        del workload
        results["pitched"] = make_workload(device, arrange=as_slice).measure(
            PEERS["cuda"](), prepare_only=options.prepare, host=host
        )
    return report.Row(str(layer), layer.repeats, results, layer.floor)


def smallest_of_each_kind(layers):
    by_size = sorted(layers, key=lambda layer: layer.floor, reverse=True)
    return {layer.add: layer for layer in by_size}.values()


def print_ratios(rows):
    # A row that the kernel took over says nothing about cuDNN.
    on_cudnn = [
        row for row in rows if "cudnn" in row.peers and {*row.peers["cudnn"].backends} == {"cudnn"}
    ]
    report.print_ratio(on_cudnn, "cudnn", "eager")
    for peer in ("cuda", "auto", "untuned"):
        report.print_ratio(rows, peer, "eager")
        report.print_ratio(rows, peer, "compile")
        report.print_ratio(on_cudnn, peer, "cudnn")
    report.print_ratio(rows, "pitched", "cuda")


def print_host_times(rows, peers):
    lines = [
        [row.label, *(f"{m.host_forward:.0f}/{m.host_both:.0f}" for m in row.peers.values())]
        for row in rows
        if not all(math.isnan(m.host_both) for m in row.peers.values())
    ]
    report.print_table("host us per call: forward/forward + backward", ["", *peers], lines)


def print_memory(rows, layers, peers):
    lines = [
        [
            row.label,
            *(
                report.number(8 * m.held_bytes / math.prod(layer.shape), 3)
                for m in row.peers.values()
            ),
        ]
        for row, layer in zip(rows, layers, strict=True)
    ]
    title = "held for backward beyond the inputs and the output: bits per element"
    report.print_table(title, ["", *peers], lines)


def print_pair(suite, rows, shows_memory):
    baseline, peer = rows[0].peers
    report.print_times(suite, rows, ran=(peer,))
    report.print_ratio(rows, peer, baseline)
    if shows_memory:
        lines = [
            [row.label, *(report.number(m.peak_bytes / 1e6) for m in row.peers.values())]
            for row in rows
        ]
        report.print_table("peak of memory beyond the inputs: MB", ["", baseline, peer], lines)


def _share(text):
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"expected I/N with 0 <= I < N, got {text!r}")
    return int(index), int(count)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["batch256"])
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=PEERS,
        default=["eager", "cudnn", "cuda", "auto"],
        help='"compile" is torch.compile, slow to start; "untuned" is auto with no tuned choices',
    )
    parser.add_argument(
        "--pitched",
        action="store_true",
        help='also run the kernels on slices of tensors twice as wide; compare it with "cuda"',
    )
    parser.add_argument("--host", action="store_true", help="also report host time per call")
    parser.add_argument(
        "--memory", action="store_true", help="also report the memory that each takes"
    )
    parser.add_argument("--batch", type=int, help="replace every row's batch size")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument(
        "--prepare", action="store_true", help="only build, compile and check: fills the caches"
    )
    parser.add_argument(
        "--share", type=_share, default=(0, 1), metavar="I/N", help="take rows I, I+N, I+2N..."
    )
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    device = timing.default_device()
    machine = report.describe_machine(device)
    torch.manual_seed(0)
    jobs = [
        (suite, layer.at_batch(options.batch))
        for suite in options.suites
        for layer in SUITES[suite]
    ]
    index, count = options.share
    jobs = jobs[index::count]
    if not options.prepare:
        print(machine)
    tables = {}
    for suite in options.suites:
        layers = [layer for name, layer in jobs if name == suite]
        with timing.capturable(device):
            if suite in PAIRED_SUITES:
                rows = [PAIRED_SUITES[suite](layer, device, options.prepare) for layer in layers]
            else:
                for_host = smallest_of_each_kind(layers) if options.host else ()
                rows = [measure_layer(each, options, device, each in for_host) for each in layers]
        tables[suite] = rows
        if options.prepare or not rows:
            continue
        if suite in PAIRED_SUITES:
            print_pair(suite, rows, options.memory)
            continue
        report.print_times(suite, rows, ran=("cudnn", "auto", "untuned"))
        print_ratios(rows)
        if options.host:
            print_host_times(rows, list(rows[0].peers))
        if options.memory:
            print_memory(rows, layers, list(rows[0].peers))
    report.conclude(tables, machine, options.json)


if __name__ == "__main__":
    main()
