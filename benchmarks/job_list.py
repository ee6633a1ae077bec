"""The training jobs that `benchmarks.jobs` measures."""

import random
from dataclasses import replace
from functools import partial

import torch
from torchvision import models
from torchvision.models.detection.backbone_utils import BackboneWithFPN, resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from . import tasks
from .networks import ECAPA, Autoencoder, Detector, DiffusionUNet, PlainConvUNet, UNet
from .training import Job


def from_timm(name, **settings):
    import timm  # slow to import, and the other jobs run without it

    return timm.create_model(name, **settings)


drop_path_resnet50 = partial(from_timm, "resnet50", drop_path_rate=0.05, zero_init_last=False)
cspdarknet53 = partial(from_timm, "cspdarknet53", zero_init_last=False)
deeplabv3 = partial(models.segmentation.deeplabv3_resnet50, weights=None, weights_backbone=None)


def shallow_r2plus1d():
    model = models.video.r2plus1d_18()
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(64, 400)
    return model


def frozen_fpn():
    return resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d, trainable_layers=3
    )


def faster_rcnn(backbone=frozen_fpn, **settings):
    model = models.detection.FasterRCNN(backbone(), num_classes=91, **settings)
    # Untrained frozen norms do not normalise. Damped blocks keep the features in fp16's range.
    for name, module in model.named_modules():
        if name.endswith(".bn3"):
            module.weight.fill_(0.25)
    return model


def small_frozen_fpn():
    body = models.ResNet(
        models.resnet.Bottleneck, [1] * 4, width_per_group=8, norm_layer=FrozenBatchNorm2d
    )
    levels = {f"layer{level + 1}": str(level) for level in range(4)}
    return BackboneWithFPN(body, levels, [256, 512, 1024, 2048], out_channels=8)


TEN_JOBS = {
    "resnet50-256": Job(models.resnet50, 256, (224,), searches_convolutions=True, peak_gb=12),
    "resnet50-32": Job(models.resnet50, 32, (224,), searches_convolutions=True, peak_gb=2.5),
    "drop-path": Job(drop_path_resnet50, 128, (224,), peak_gb=6.5),
    # Untrained frozen norms do not normalise, so a usual learning rate would end in NaN.
    "frozen-fpn": Job(frozen_fpn, 4, (800,), tasks.FeatureMaps(), learning_rate=1e-9, peak_gb=4),
    "detector-32": Job(Detector, 32, (640,), tasks.FeatureMaps(), peak_gb=5.5),
    "detector-8": Job(Detector, 8, (640,), tasks.FeatureMaps(), peak_gb=2),
    "unet": Job(
        partial(UNet, 2), 8, (512,), tasks.Segmentation(2), peak_gb=7, on_cpu={"sizes": (16,)}
    ),
    "efficientnet_b0": Job(models.efficientnet_b0, 128, (224,), peak_gb=4.5),
    "mobilenet_v2": Job(models.mobilenet_v2, 128, (224,), peak_gb=4),
    "densenet121": Job(models.densenet121, 128, (224,), peak_gb=9),
}
# Training scripts leave a model channels-first by default, and most of them use fp16.
as_written = partial(Job, channels_last=False, precision=torch.float16)
AS_WRITTEN_JOBS = {
    "resnet50-fp16": as_written(
        models.resnet50,
        128,
        (224,),
        peak_gb=6.5,
        on_cpu={
            "model": partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, width_per_group=8)
        },
    ),
    "resnet50-fp32": as_written(models.resnet50, 64, (224,), precision=torch.float32, peak_gb=6.5),
    "mobilenet_v2-fp16": as_written(
        models.mobilenet_v2,
        128,
        (224,),
        peak_gb=5,
        # A CPU may run an fp16 depthwise convolution one channel at a time.
        on_cpu={
            "model": partial(
                models.mobilenet_v2, inverted_residual_setting=[[1, 16, 1, 2], [2, 24, 2, 2]]
            )
        },
    ),
    "unet-fp16": replace(
        TEN_JOBS["unet"],
        **as_written.keywords,
        peak_gb=8,
        on_cpu={"model": partial(UNet, 2, (8, 16, 32)), "sizes": (16,)},
    ),
    "r2plus1d": as_written(
        models.video.r2plus1d_18,
        16,
        (112,),
        tasks.VideoClassification(400),
        peak_gb=6,
        on_cpu={
            "model": shallow_r2plus1d,
            "batch": 4,
            "sizes": (16,),
            "task": tasks.VideoClassification(400, frames=2),
        },
    ),
    "ecapa": as_written(
        ECAPA,
        128,
        (200,),
        tasks.SpeakerClassification(7205),
        fuse_options={"inductor": True},
        peak_gb=6,
        on_cpu={"model": partial(ECAPA, 64)},
    ),
}
GROUP_NORM_JOBS = {
    "nnunet": as_written(
        PlainConvUNet,
        2,
        (128,),
        tasks.VolumeSegmentation(),
        peak_gb=6,
        on_cpu={
            "model": partial(PlainConvUNet, widths=(8, 16, 16)),
            "batch": 2,
            "sizes": (8,),
            "task": tasks.VolumeSegmentation(scales=2),
        },
    ),
    # These two are usually trained with Adam, and a small rate keeps SGD from diverging.
    "diffusion-unet": as_written(
        DiffusionUNet,
        64,
        (64,),
        tasks.Denoising(),
        learning_rate=1e-4,
        precision=torch.bfloat16,
        peak_gb=9,
        on_cpu={"model": partial(DiffusionUNet, (32, 64), (1,)), "batch": 2, "sizes": (8,)},
    ),
    "autoencoder": as_written(
        Autoencoder,
        4,
        (256,),
        tasks.Autoencoding(),
        learning_rate=1e-4,
        precision=torch.bfloat16,
        peak_gb=8.5,
        on_cpu={
            "model": partial(Autoencoder, (32, 64)),
            "batch": 2,
            "sizes": (8,),
            "task": tasks.Autoencoding(stride=2),
        },
    ),
}
CHANGING_SIZES = tuple(random.Random(0).sample(range(144, 304, 4), 40))
PHOTOGRAPHS = (  # The detector resizes and pads them to ten different shapes.
    *((height, 640) for height in (480, 427, 360, 512, 640, 400)),
    *((640, width) for width in (480, 427, 360, 512)),
)
SIZE_JOBS = {
    "multi-scale": Job(
        Detector,
        16,
        tuple(range(448, 737, 32)),
        tasks.FeatureMaps(),
        precision=torch.float16,
        timed_steps=range(70, 90),
        peak_gb=6,
        on_cpu={"batch": 2, "sizes": (64, 96), "precision": torch.bfloat16},
    ),
    "faster-rcnn": as_written(
        faster_rcnn,
        2,
        PHOTOGRAPHS,
        tasks.Detection(),
        learning_rate=1e-4,
        timed_steps=range(70, 90),
        samples_by_value=True,
        peak_gb=5,
        on_cpu={
            "model": partial(
                faster_rcnn, small_frozen_fpn, min_size=64, box_batch_size_per_image=16
            ),
            "batch": 2,
            "sizes": ((48, 64), (64, 40)),
        },
    ),
    # No size recurs, so every step also makes new plans, in cuDNN and in cudnnfuse.
    "changing-sizes": Job(
        models.resnet50,
        32,
        CHANGING_SIZES,
        timed_steps=range(20, len(CHANGING_SIZES)),
        peak_gb=6,
        on_cpu={"model": models.resnet18, "sizes": tuple(range(40, 52, 2))},
    ),
    # The same sizes go round, so all plans are cached, and the launches alone are timed.
    "cached-sizes": Job(
        models.resnet50, 32, CHANGING_SIZES, fuse_options={"replay": False}, peak_gb=6
    ),
}
UNTUNED_JOBS = {  # no kernel or rule was chosen by their times
    "regnet_y_800mf": Job(models.regnet_y_800mf, 128, (224,), peak_gb=4),
    "mobilenet_v3_large": Job(models.mobilenet_v3_large, 128, (224,), peak_gb=3),
    "mnasnet1_0": Job(models.mnasnet1_0, 128, (224,), peak_gb=3),
    "shufflenet_v2_x1_0": Job(models.shufflenet_v2_x1_0, 128, (224,), peak_gb=2),
    "resnext50_32x4d": Job(models.resnext50_32x4d, 64, (224,), peak_gb=4),
    "cspdarknet53-256": Job(cspdarknet53, 64, (256,), peak_gb=5),
    "repvgg_a2": Job(partial(from_timm, "repvgg_a2"), 128, (224,), peak_gb=3),
    "resnetv2_50": Job(
        partial(from_timm, "resnetv2_50", zero_init_last=False), 64, (224,), peak_gb=3.5
    ),
}
JOBS = {
    **TEN_JOBS,
    **AS_WRITTEN_JOBS,
    **GROUP_NORM_JOBS,
    **SIZE_JOBS,
    **UNTUNED_JOBS,
    "deeplabv3": Job(
        deeplabv3, 8, (480,), tasks.Segmentation(21), peak_gb=6, on_cpu={"sizes": (16,)}
    ),
    "regnet_y_1_6gf": Job(models.regnet_y_1_6gf, 128, (224,), peak_gb=6.5),
    "cspdarknet53": Job(cspdarknet53, 64, (224,), peak_gb=4),
    "checkpointed": Job(
        drop_path_resnet50,
        32,
        (224,),
        checkpoints=True,
        peak_gb=2,
        on_cpu={"model": partial(from_timm, "resnet10t")},
    ),
    "resnet50-inference": Job(models.resnet50, 256, (224,), trains=False, peak_gb=2),
}
GROUPS = {
    "ten": TEN_JOBS,
    "as-written": AS_WRITTEN_JOBS,
    "group-norm": GROUP_NORM_JOBS,
    "sizes": SIZE_JOBS,
    "untuned": UNTUNED_JOBS,
}


def shrunk(job):
    """For a CPU, where a run only shows that the benchmark works."""
    sizes, timed_steps = (32, 28, 24)[: len(job.sizes)], job.timed_steps and range(4, 6)
    return replace(job, **{"batch": 8, "sizes": sizes, "timed_steps": timed_steps, **job.on_cpu})
