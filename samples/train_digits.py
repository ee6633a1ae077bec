"""Train a small residual network on scikit-learn's digits, stock and fused, from one seed."""

import argparse
import copy
import time
from collections import Counter

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from torch import nn

import cudnnfuse

BATCH = 128
TRAINING_IMAGES = 11 * BATCH


def stock_bn(bn, input, *, residual=None, residual_bn=None):
    """What `cudnnfuse.apply_bn` computes, in separate passes."""
    output = bn(input)
    if residual is not None:
        output = output + (residual if residual_bn is None else residual_bn(residual))
    return F.relu(output)


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(filters)
        projects = stride > 1
        self.shortcut = nn.Conv2d(channels, filters, 1, stride) if projects else nn.Identity()
        self.shortcut_bn = nn.BatchNorm2d(filters) if projects else None

    def forward(self, input, apply_bn):
        hidden = self.conv2(apply_bn(self.bn1, self.conv1(input)))
        shortcut = self.shortcut(input)
        return apply_bn(self.bn2, hidden, residual=shortcut, residual_bn=self.shortcut_bn)


class ResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3, 1, 1, bias=False)
        self.bn = nn.BatchNorm2d(width)
        self.blocks = nn.ModuleList([Block(width, width, 1), Block(width, 2 * width, 2)])
        self.head = nn.Linear(2 * width, 10)

    def forward(self, images, apply_bn):
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            hidden = apply_bn(self.bn, self.conv(images))
            for block in self.blocks:
                hidden = block(hidden, apply_bn)
            return self.head(hidden.mean((2, 3))).float()


def load_data(device):
    """Training and test sets, each as (images, labels)."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device) / 8 - 1
    labels = torch.tensor(digits.target)[order].to(device)
    parts = slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None)
    return [(images[part], labels[part]) for part in parts]


def train(model, apply_bn, images, labels, batches):
    """Returns the last batch's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in batches:
        loss = F.cross_entropy(model(images[batch], apply_bn), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def accuracy(model, apply_bn, images, labels):
    return (model.eval()(images, apply_bn).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = max(parser.parse_args().epochs, 1)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training_set, test_set = load_data(device)
    order = torch.cat([torch.randperm(TRAINING_IMAGES) for _ in range(epochs)])
    batches = order.to(device).split(BATCH)
    untrained = ResNet().to(device, memory_format=torch.channels_last)

    table = Table("batch norm", "last loss", "test accuracy", "seconds")
    for name, apply_bn in (("stock", stock_bn), ("cudnnfuse", cudnnfuse.apply_bn)):
        with cudnnfuse.record() as plans:  # one step on a copy, so that no compiling is timed
            train(copy.deepcopy(untrained), apply_bn, *training_set, batches[:1])
        model = copy.deepcopy(untrained)
        start = time.perf_counter()
        loss = train(model, apply_bn, *training_set, track(batches, f"{name:9}"))
        seconds = time.perf_counter() - start
        score = accuracy(model, apply_bn, *test_set)
        table.add_row(name, f"{loss:.4f}", f"{score:.1%}", f"{seconds:.2f}")

    Console().print(table)
    print(f"Each fused step on {device} ran:")
    ran = Counter((plan.pattern, plan.direction, plan.backend, plan.reason) for plan in plans)
    for (pattern, direction, backend, reason), count in ran.items():
        print(f"  {count} x {pattern} {direction} on the {backend} backend: {reason}")
    if device == "cpu":
        print("A CPU gains nothing: there cudnnfuse runs plain torch operations, and is slower.")
    else:
        print("A network this small is bound by the host. For speed: python -m benchmarks.jobs")


if __name__ == "__main__":
    main()
