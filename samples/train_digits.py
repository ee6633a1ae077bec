"""Train a small residual network on scikit-learn's digits, stock and fused, and compare them."""

import argparse
import copy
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


class Block(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(filters)
        self.conv2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(filters)
        self.shortcut = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(channels, filters, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(filters))

    def forward(self, input):
        hidden = self.conv2(F.relu(self.bn1(self.conv1(input))))
        return F.relu(self.bn2(hidden) + self.shortcut(input))


class ResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.conv = nn.Conv2d(1, width, 3, 1, 1, bias=False)
        self.bn = nn.BatchNorm2d(width)
        self.blocks = nn.Sequential(Block(width, width, 1), Block(width, 2 * width, 2))
        self.head = nn.Linear(2 * width, 10)

    def forward(self, images):
        hidden = self.blocks(F.relu(self.bn(self.conv(images))))
        return self.head(hidden.mean((2, 3)))


def mixed_precision(images):
    return torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda)


def load_data(device):
    """Training and test sets, each as (images, labels)."""
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device) / 8 - 1
    labels = torch.tensor(digits.target)[order].to(device)
    parts = slice(TRAINING_IMAGES), slice(TRAINING_IMAGES, None)
    return [(images[part], labels[part]) for part in parts]


def train(model, images, labels, batches):
    """Returns the last batch's loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in batches:
        with mixed_precision(images):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


@torch.no_grad()
def accuracy(model, images, labels):
    with mixed_precision(images):
        return (model.eval()(images).argmax(1) == labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = max(parser.parse_args().epochs, 1)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training_set, test_set = load_data(device)
    order = torch.cat([torch.randperm(TRAINING_IMAGES) for _ in range(epochs)])
    batches = order.to(device).split(BATCH)
    untrained = ResNet().to(device)

    table = Table("model", "last loss", "test accuracy")
    stock, fused = copy.deepcopy(untrained), cudnnfuse.fuse(copy.deepcopy(untrained))
    for name, model in (("stock", stock), ("cudnnfuse", fused)):
        with cudnnfuse.record() as plans:
            loss = train(model, *training_set, track(batches, f"{name:9}"))
        table.add_row(name, f"{loss:.4f}", f"{accuracy(model, *test_set):.1%}")
    Console().print(table)

    print(f"The {len(batches)} fused steps on {device} ran:")
    ran = Counter((plan.pattern, plan.direction, plan.backend) for plan in plans)
    for (pattern, direction, backend), count in ran.items():
        print(f"  {count} x {pattern} {direction} on the {backend} backend")

    print("\ncudnnfuse.compare, on one batch:")
    images, labels = (tensor[:BATCH] for tensor in training_set)
    with mixed_precision(images):
        print(cudnnfuse.compare(untrained, images, loss=lambda x: F.cross_entropy(x, labels)))


if __name__ == "__main__":
    main()
