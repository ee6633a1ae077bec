"""cuDNN refuses 58 channels in bf16, ShuffleNet's width, and the CUDA kernel takes over."""

import torch
from torch import nn

import cudnnfuse


def run_layer(channels, device):
    bn = nn.BatchNorm2d(channels, device=device)
    input = torch.randn(32, channels, 28, 28, device=device)
    input = input.to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
    with cudnnfuse.use_backend("cudnn"), cudnnfuse.record() as plans:
        cudnnfuse.apply_bn(bn, input).sum().backward()

    print(f"{channels} channels, batches counted: {bn.num_batches_tracked.item()}")
    for plan in plans:
        print(f"  {plan.direction:8} on the {plan.backend} backend: {plan.reason}")


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for channels in (64, 58):
        run_layer(channels, device)

    builds = cudnnfuse.cache_info().builds
    run_layer(58, device)
    print(f"Plans built for the repeated call: {cudnnfuse.cache_info().builds - builds}")
    if device == "cpu":
        print(
            "There is no GPU here, so cuDNN was never asked and the torch backend ran every call.\n"
            "On a GPU, cuDNN runs 64 channels and refuses 58. The kernel then takes over, the\n"
            "reason quotes cuDNN, and the refusal is cached."
        )


if __name__ == "__main__":
    main()
