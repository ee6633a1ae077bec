"""Draws the figures of `benchmarks.jobs --json` or `benchmarks.layers --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from .job_list import AS_WRITTEN_JOBS, GROUP_NORM_JOBS

PEERS = {
    "eager": ("eager", "#b8b8b8"),
    "compile": ("torch.compile", "#e69f00"),
    "cudnn": ("cuDNN", "#56b4e9"),
    "auto": ("cudnnfuse", "#00694f"),
}


def draw_layers(figures, suite):
    rows = figures["tables"][suite]
    peers = [peer for peer in PEERS if peer in rows[0]["peers"]]

    _, axes = plt.subplots(figsize=(10, 4.2), layout="constrained")
    width = 0.8 / len(peers)
    for index, peer in enumerate(peers):
        label, colour = PEERS[peer]
        centres = [at - 0.4 + (index + 0.5) * width for at in range(len(rows))]
        ratios = [row["peers"][peer]["time"] / row["floor"] for row in rows]
        axes.bar(centres, ratios, width, label=label, color=colour)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="floor")
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows], rotation=30, ha="right")
    axes.set_ylabel("time over the floor (lower is better)")
    axes.set_title(f"Forward + backward: {figures['machine']}", fontsize=10)
    axes.set_ylim(top=axes.get_ylim()[1] * 1.1)
    axes.legend(ncols=len(peers) + 1, loc="upper center", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def draw_jobs(figures, jobs):
    """torch.compile is credited with a perfect CUDA graph: only its GPU time counts."""
    results = {(each["job"], each["peer"]): each for each in figures["results"]}
    bars = {
        ("compile", "gpu_ms"): ("torch.compile, its GPU time alone", PEERS["compile"][1]),
        ("fused", "clock_ms"): ("cudnnfuse, by the clock", PEERS["auto"][1]),
    }
    _, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    width = 0.8 / len(bars)
    for index, ((peer, figure), (label, colour)) in enumerate(bars.items()):
        centres = [at - 0.4 + (index + 0.5) * width for at in range(len(jobs))]
        times = [results[job, peer][figure] for job in jobs]
        drawn = axes.bar(centres, times, width, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(jobs)), jobs, rotation=20, ha="right")
    axes.set_ylabel("ms for a step (lower is better)")
    axes.set_title(f"Training jobs as people write them: {figures['machine']}", fontsize=10)
    axes.set_ylim(top=axes.get_ylim()[1] * 1.15)
    axes.legend(ncols=len(bars), loc="upper center", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file")
    parser.add_argument("picture", type=Path)
    parser.add_argument("--suite", default="batch256", help="of the layers")
    options = parser.parse_args()
    figures = json.loads(options.figures.read_text())
    if "tables" in figures:
        draw_layers(figures, options.suite)
    else:
        draw_jobs(figures, [*AS_WRITTEN_JOBS, *GROUP_NORM_JOBS])
    plt.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
