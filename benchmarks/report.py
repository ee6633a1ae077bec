"""Plain tables and JSON for measured rows."""

import json
import math
import sys
from dataclasses import asdict, is_dataclass
from typing import NamedTuple

import torch


class Row(NamedTuple):
    label: str
    repeats: int
    peers: dict  # name -> Measurement
    floor: float = math.nan


def describe_machine(device):
    if device.type != "cuda":
        return f"CPU, torch {torch.__version__}: these figures only show that the benchmark runs"
    name, cudnn = torch.cuda.get_device_name(device), torch.backends.cudnn.version()
    return f"{name}, torch {torch.__version__}, cuDNN {cudnn}"


def number(value, digits=0):
    return "-" if math.isnan(value) else f"{value:.{digits}f}"


def print_table(title, header, lines):
    lines = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for label, *cells in lines:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        print(label.ljust(widths[0]), *padded, flush=True)


def total(rows, peer):
    """Milliseconds over the rows, each as often as it occurs."""
    return sum(row.repeats * row.peers[peer].time for row in rows) / 1e3


def _time_cell(measurement):
    if measurement.error:
        return "FAILED"
    return number(measurement.time, 1) + ("*" if measurement.refusals else "")


def print_times(title, rows, ran=()):
    """Each row's times, the weighted totals, and the backends that served the peers in `ran`."""
    peers = list(rows[0].peers)
    ran = [peer for peer in ran if peer in peers]
    lines = [
        [
            row.label,
            str(row.repeats),
            number(row.floor),
            *(_time_cell(row.peers[peer]) for peer in peers),
            *("/".join(row.peers[peer].backends) for peer in ran),
        ]
        for row in rows
    ]
    floor = sum(row.repeats * row.floor for row in rows) / 1e3
    refused = {peer for row in rows for peer in peers if row.peers[peer].refusals}
    totals = [number(total(rows, peer), 2) + "*" * (peer in refused) for peer in peers]
    count = str(sum(row.repeats for row in rows))
    lines.append(["total, ms", count, number(floor, 2), *totals, *[""] * len(ran)])
    header = ["", "n", "floor", *peers, *(f"{peer}:ran" for peer in ran)]
    print_table(f"{title}: us, forward + backward", header, lines)
    reasons = {
        text[:130] for row in rows for result in row.peers.values() for text in result.refusals
    }
    for reason in sorted(reasons)[:4]:
        print(f"* {reason}")


def print_ratio(rows, peer, baseline):
    """How many times as fast the peer is, in sum and on its worst row."""
    if not rows or peer not in rows[0].peers or baseline not in rows[0].peers:
        return
    ratios = {row.label: row.peers[baseline].time / row.peers[peer].time for row in rows}
    worst = min(ratios, key=ratios.get)
    print(
        f"{peer} against {baseline}: {total(rows, baseline) / total(rows, peer):.3f}x over "
        f"{len(rows)} rows, worst {ratios[worst]:.3f}x at {worst}"
    )


def without_nan(pairs):
    """A `dict_factory` for `asdict`: JSON has no NaN."""
    return {key: _plain(value) for key, value in pairs}


def _plain(value):
    if isinstance(value, Row):
        value = value._asdict()
    elif is_dataclass(value):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def conclude(tables, machine, json_path):
    """Write the JSON file, and exit with an error if any peer failed or gave a wrong result."""
    if json_path:
        json_path.write_text(json.dumps(_plain({"machine": machine, "tables": tables}), indent=1))
    failures = [
        f"FAILED {name} {row.label} {peer}: {result.error[:200]}"
        for name, rows in tables.items()
        for row in rows
        for peer, result in row.peers.items()
        if result.error
    ]
    if failures:
        sys.exit("\n".join([*failures[:8], f"{len(failures)} failures in all"]))
