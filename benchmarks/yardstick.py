"""Checks a training step against the same step in fp32, beside eager's own error.

A job that itself runs in fp32 is checked against fp64.
"""

from collections import Counter
from dataclasses import replace

import torch
from torchvision.ops import FrozenBatchNorm2d

from .training import Trainer

OTHER_SEEDS = (1, 2, 3)
MARGIN = 1e-3
# The norms move together, so eager's error in them is one draw, and may be small by luck.
GRADIENT_NORMS_MARGIN = 0.1


def joined(tensors):
    return torch.cat([tensor.float().flatten() for tensor in tensors])


def random_state(device):
    return (torch.cuda if device.type == "cuda" else torch).get_rng_state()


class Yardstick:
    """Take `run_eager`, then `run_exact`; `values` may be called between the two.

    A peer that draws other dropout masks than eager is held to eager's error under other masks.
    Two kinds of value keep that check sharp: the statistics of the norms that run before the first
    mask, and the norm of each gradient, which masks and rounding hardly move.
    """

    def __init__(self, job, device):
        # Stock's checkpoints move the running statistics twice, and `fuse` promises once.
        self.job, self.device = replace(job, checkpoints=False), device
        self.precision = torch.float64 if job.precision == torch.float32 else torch.float32
        self.unmasked_buffers = []  # their names; none where nothing is random

    def run_eager(self):
        torch.backends.cudnn.benchmark = self.job.searches_convolutions
        trainer = Trainer(self.job, "eager", self.device)
        torch.manual_seed(0)
        seeded, unmasked = random_state(self.device), []

        def note_if_unmasked(module, _):
            if torch.equal(seeded, random_state(self.device)):
                unmasked.extend(map(id, module.buffers(recurse=False)))

        hooks = [m.register_forward_pre_hook(note_if_unmasked) for m in trainer.model.modules()]
        outputs = trainer.first_step()[2]
        # Peers start at this scale, so that they need not repeat their first step to find it.
        self.loss_scale = trainer.scaler.get_scale()
        for hook in hooks:
            hook.remove()
        is_random = not torch.equal(seeded, random_state(self.device))
        if is_random:
            buffers = trainer.model.named_buffers()
            self.unmasked_buffers = [name for name, buffer in buffers if id(buffer) in unmasked]
        self.eager_values = [self.values(trainer, outputs)]
        for seed in OTHER_SEEDS if is_random else ():
            self.eager_values.append(self.values(trainer, trainer.first_step(seed)[2]))

    def run_exact(self):
        trainer = Trainer(replace(self.job, precision=self.precision), "eager", self.device)
        cudnn = torch.backends.cudnn
        allowed_tf32 = cudnn.allow_tf32
        cudnn.benchmark = False  # not worth its seconds for one step
        # TF32 is finer than bf16, but it rounds as coarsely as fp16.
        cudnn.allow_tf32 = allowed_tf32 and self.job.precision == torch.bfloat16
        try:
            self.exact = self.values(trainer, trainer.first_step()[2])
        finally:
            cudnn.benchmark, cudnn.allow_tf32 = self.job.searches_convolutions, allowed_tf32
        self.eager_errors = [self.errors(values) for values in self.eager_values]
        del self.eager_values

    def values(self, trainer, outputs):
        """Copies of what the trainer's last step computed."""
        gradients = [p.grad for p in trainer.model.parameters() if p.grad is not None]
        buffers = {n: b for n, b in trainer.model.named_buffers() if b.is_floating_point()}
        if trainer.job.checkpoints and not trainer.peer.startswith("fused"):
            buffers = {}
        values = {
            "outputs": outputs,
            "gradients": gradients,
            "gradient norms": [gradient.norm() for gradient in gradients],
            "buffers": list(buffers.values()),
            "unmasked buffers": [buffers[n] for n in self.unmasked_buffers if n in buffers],
        }
        return {name: joined(tensors) for name, tensors in values.items() if tensors}

    def errors(self, values):
        exact = self.exact
        return {k: float((v - exact[k]).norm() / exact[k].norm()) for k, v in values.items()}

    def check(self, errors, has_eagers_masks):
        draws = self.eager_errors[:1] if has_eagers_masks else self.eager_errors
        for name, error in errors.items():
            margin = GRADIENT_NORMS_MARGIN if name == "gradient norms" else MARGIN
            allowed = 2 * max(draw[name] for draw in draws) + margin
            if not error < allowed:
                exact = f"fp{8 * self.precision.itemsize}"
                raise AssertionError(
                    f"{name} differ from {exact} by {error:.3g}; limit {allowed:.3g}"
                )


def check_plans(result, trainer, plans):
    """Every norm that the step called ran fused, and on a GPU not on torch."""
    result.backends = dict(Counter(plan.backend for plan in plans))
    counters = [b for n, b in trainer.model.named_buffers() if n.endswith("num_batches_tracked")]
    fixed = FrozenBatchNorm2d if trainer.trains else (FrozenBatchNorm2d, torch.nn.BatchNorm2d)
    frozen = [module for module in trainer.model.modules() if isinstance(module, fixed)]
    called = sum(map(int, counters)) + len(frozen)
    # An excitation names the norm that its squeeze has run.
    forward = [x for x in trainer.forward_plans if "gate" not in x.pattern.split("+")]
    fused = sum(plan.pattern.split("+").count("bn") for plan in forward)
    if (counters or frozen) and fused != (called if trainer.peer.startswith("fused") else 0):
        raise AssertionError(f"{fused} of {called} batch norms ran fused")
    kinds = torch.nn.GroupNorm, torch.nn.InstanceNorm3d
    others = sum(isinstance(module, kinds) for module in trainer.model.modules())
    fused = sum(word in ("gn", "in") for plan in forward for word in plan.pattern.split("+"))
    if fused != (others if trainer.peer.startswith("fused") else 0):
        raise AssertionError(f"{fused} of {others} group and instance norms ran fused")
    if trainer.device.type == "cuda" and "torch" in result.backends:
        raise AssertionError(f"plans ran on the torch backend: {result.backends}")
