"""Fuse a torchvision model with one line, see what became of its batch norms, and train a step."""

import argparse
import copy
from collections import Counter

import rich
import torch
import torch.nn.functional as F
import torchvision

import cudnnfuse


def loss_and_backward(model, images, labels):
    on_gpu = images.is_cuda
    torch.manual_seed(0)  # the same dropout for both models
    with torch.autocast(images.device.type, torch.bfloat16, enabled=on_gpu):
        output = model(images)
        logits = output[0] if isinstance(output, tuple) else output  # auxiliary heads
        loss = F.cross_entropy(logits, labels)
    loss.backward()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    classifiers = torchvision.models.list_models(torchvision.models)
    parser.add_argument(
        "model", nargs="?", default="resnet18", choices=classifiers, metavar="MODEL"
    )
    name = parser.parse_args().model

    device, batch, side = ("cuda", 32, 224) if torch.cuda.is_available() else ("cpu", 4, 64)
    stock = torchvision.models.get_model(name).to(device)
    images = torch.randn(batch, 3, side, side).to(device)
    labels = torch.randint(1000, (batch,), device=device)

    model = cudnnfuse.fuse(copy.deepcopy(stock))  # the one line

    rich.print(cudnnfuse.explain(model, images))
    with cudnnfuse.record() as plans:
        loss = loss_and_backward(model, images, labels)
    print(f"\nloss: {loss:.4f} fused, {loss_and_backward(stock, images, labels):.4f} stock")
    for (direction, pattern, backend), count in Counter(
        (plan.direction, plan.pattern, plan.backend) for plan in plans
    ).items():
        print(f"{count:3} x {pattern} {direction} on {backend}")


if __name__ == "__main__":
    main()
