"""An ordinary training loop at a small batch, where `fuse` replays the model as CUDA graphs."""

import time

import torch
import torch.nn.functional as F
import torchvision

import cudnnfuse

BATCH = 32
STEPS = 20


def milliseconds(step):
    """Of a step, once the first ones are over."""
    for _ in range(10):
        step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / STEPS


def main():
    if not torch.cuda.is_available():
        print("CUDA graphs need a GPU, and there is none.")
        return
    model = torchvision.models.resnet50().to("cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9, fused=True)
    images = torch.randn(BATCH, 3, 224, 224).to("cuda")
    labels = torch.randint(1000, (BATCH,), device="cuda")
    losses = []

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    stock = milliseconds(step)
    cudnnfuse.fuse(model)
    fused = milliseconds(step)
    with cudnnfuse.record() as plans:
        step()

    print(f"ResNet-50, batch {BATCH}: {stock:.1f} ms a step as it is, {fused:.1f} ms fused")
    print(f"{sum(plan.replayed for plan in plans)} of {len(plans)} fused calls were replayed")
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    print(f"steps counted by the first batch norm: {model.bn1.num_batches_tracked.item()}")


if __name__ == "__main__":
    main()
