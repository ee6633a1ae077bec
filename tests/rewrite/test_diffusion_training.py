"""A small diffusion model learns as well through the fused group norms as its stock twin does."""

import statistics

import pytest
import torch
import torch.nn.functional as F

import cudnnfuse
from benchmarks.networks import DiffusionUNet

STEPS, SEEDS, TIMESTEPS, SIDE = 150, 3, 1000, 32


def noisy_waves(count, generator):
    """Plane waves of random direction and phase, their timesteps, and the noise that was added."""
    kind = {"generator": generator, "device": "cuda"}
    axis = torch.arange(SIDE, device="cuda") / 4
    down, across, phase = torch.randn(3, count, 3, 1, 1, **kind)
    images = (down * axis[:, None] + across * axis + 3 * phase).sin()
    timesteps, noise = torch.randint(TIMESTEPS, (count,), **kind), torch.randn(images.shape, **kind)
    angle = (timesteps / TIMESTEPS * torch.pi / 2)[:, None, None, None]
    return angle.cos() * images + angle.sin() * noise, timesteps, noise


def network():
    return DiffusionUNet((32, 64), ()).cuda()


def losses_of(model, seed):
    torch.manual_seed(seed)
    model.load_state_dict(network().state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    generator, losses = torch.Generator("cuda").manual_seed(seed), []
    for _ in range(STEPS):
        images, timesteps, noise = noisy_waves(64, generator)
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.mse_loss(model(images, timesteps).float(), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return float(losses[0]), float(torch.stack(losses[-STEPS // 5 :]).mean())


@pytest.mark.gpu
@pytest.mark.slow
def test_it_reaches_stock_s_loss():
    model = cudnnfuse.fuse(network())  # One model serves all seeds, so it is traced only once.
    with cudnnfuse.record() as plans:
        fused = [losses_of(model, seed) for seed in range(SEEDS)]
    stock = [losses_of(network(), seed) for seed in range(SEEDS)]
    print("first and last losses, fused:", fused, "stock:", stock)
    assert {plan.backend for plan in plans if plan.op == "group_norm_act"} == {"cuda"}
    assert all(last < first / 5 for first, last in fused)
    ours, theirs = (statistics.mean(last for _, last in runs) for runs in (fused, stock))
    assert ours == pytest.approx(theirs, rel=0.05)
