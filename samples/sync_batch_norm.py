"""A fused SyncBatchNorm under DistributedDataParallel, with another batch size on each rank.

    torchrun --standalone --nproc-per-node 2 samples/sync_batch_norm.py

Ranks talk over NCCL if each has a GPU of its own, and over gloo if they share one or have none.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.nn  # if torch loads this later, it pins the group, and exit may abort
import torch.nn.functional as F
from torch import nn

import cudnnfuse


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = cudnnfuse.BatchNormAct(nn.BatchNorm2d(channels))

    def forward(self, input):
        return self.norm(self.conv(input), residual=input)


def join_ranks():
    """Start the process group and return this rank's device."""
    gpus = torch.cuda.device_count()
    device = torch.device("cpu")
    if gpus:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def average_gradients(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def main():
    if "LOCAL_RANK" not in os.environ:
        sys.exit(__doc__)
    device = join_ranks()
    rank = dist.get_rank()

    torch.manual_seed(0)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(Block(16), Block(16)))
    model.to(device, memory_format=torch.channels_last)
    # DDP refuses a SyncBatchNorm on the CPU, so there the gradients are averaged by hand.
    parallel = nn.parallel.DistributedDataParallel(model) if device.type == "cuda" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    torch.manual_seed(rank)
    images = torch.randn(4 + 2 * rank, 16, 8, 8, device=device)
    images = images.to(memory_format=torch.channels_last)

    for step in range(5):
        with cudnnfuse.record() as plans:
            loss = F.mse_loss(parallel(images), images.relu())
            optimizer.zero_grad()
            loss.backward()
        if parallel is model:
            average_gradients(model)
        optimizer.step()
        if rank == 0:
            sys.stdout.write(f"step {step}: loss {loss.item():.4f}\n")

    backends = " and ".join(sorted({plan.backend for plan in plans}))
    variance = model[0].norm.bn.running_var.mean().item()
    sys.stdout.write(  # in one piece, so that the ranks' lines do not mix
        f"rank {rank}: {len(images)} images on the {backends} backend over {dist.get_backend()}, "
        f"running variance {variance:.6f}\n"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
