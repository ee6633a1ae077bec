"""Capture a whole fused training step in a CUDA graph, so that the host no longer limits it."""

import time

import torch
import torch.nn.functional as F
import torchvision

import cudnnfuse

BATCH = 32
STEPS = 20


def milliseconds(step):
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
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    cudnnfuse.fuse(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9, fused=True)
    # A graph reads fixed addresses: a real loop copies each new batch into these two.
    images = torch.randn(BATCH, 3, 224, 224).to("cuda", memory_format=torch.channels_last)
    labels = torch.randint(1000, (BATCH,), device="cuda")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    # The first steps trace the model and build its plans, which cannot happen during a capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        first_loss = step().item()
        step()
        launched = milliseconds(step)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    graph.replay()
    replayed = milliseconds(graph.replay)

    print(f"ResNet-50, batch {BATCH}: {launched:.1f} ms a step, {replayed:.1f} ms as a graph")
    print(f"loss: {first_loss:.3f} at first, {loss.item():.3f} at last")
    print(f"steps counted by the first batch norm: {model.bn1.num_batches_tracked.item()}")


if __name__ == "__main__":
    main()
