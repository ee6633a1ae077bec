"""The training jobs that `benchmarks.jobs` measures."""

import random
from dataclasses import replace
from functools import partial

from torchvision import models
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from .networks import Detector, UNet
from .training import FeatureMaps, Job, Segmentation


def from_timm(name, **settings):
    import timm  # slow to import, and the other jobs run without it

    return timm.create_model(name, **settings)


drop_path_resnet50 = partial(from_timm, "resnet50", drop_path_rate=0.05, zero_init_last=False)


def frozen_fpn():
    return resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=FrozenBatchNorm2d, trainable_layers=3
    )


TEN_JOBS = {
    "resnet50-256": Job(models.resnet50, 256, (224,), searches_convolutions=True, peak_gb=12),
    "resnet50-32": Job(models.resnet50, 32, (224,), searches_convolutions=True, peak_gb=2.5),
    "drop-path": Job(drop_path_resnet50, 128, (224,), peak_gb=6.5),
    # Untrained frozen norms do not normalise, so a usual learning rate would end in NaN.
    "frozen-fpn": Job(frozen_fpn, 4, (800,), FeatureMaps(), learning_rate=1e-9, peak_gb=4),
    "detector-32": Job(Detector, 32, (640,), FeatureMaps(), peak_gb=5.5),
    "detector-8": Job(Detector, 8, (640,), FeatureMaps(), peak_gb=2),
    "unet": Job(partial(UNet, Segmentation.CLASSES), 8, (512,), Segmentation(), peak_gb=7),
    "efficientnet_b0": Job(models.efficientnet_b0, 128, (224,), peak_gb=4.5),
    "mobilenet_v2": Job(models.mobilenet_v2, 128, (224,), peak_gb=4),
    "densenet121": Job(models.densenet121, 128, (224,), peak_gb=9),
}
CHANGING_SIZES = tuple(random.Random(0).sample(range(144, 304, 4), 40))
UNTUNED_JOBS = {  # no kernel or rule was chosen by their times
    "regnet_y_800mf": Job(models.regnet_y_800mf, 128, (224,), peak_gb=4),
    "mobilenet_v3_large": Job(models.mobilenet_v3_large, 128, (224,), peak_gb=3),
    "cspdarknet53": Job(
        partial(from_timm, "cspdarknet53", zero_init_last=False), 64, (256,), peak_gb=5
    ),
    "repvgg_a2": Job(partial(from_timm, "repvgg_a2"), 128, (224,), peak_gb=3),
    "resnetv2_50": Job(
        partial(from_timm, "resnetv2_50", zero_init_last=False), 64, (224,), peak_gb=3.5
    ),
}
JOBS = {
    **TEN_JOBS,
    **UNTUNED_JOBS,
    "changing-sizes": Job(models.resnet50, 32, CHANGING_SIZES, peak_gb=6),
    "resnet50-inference": Job(models.resnet50, 256, (224,), trains=False, peak_gb=2),
}


def shrunk(job):
    """For a CPU, where a run only shows that the benchmark works."""
    sizes = (16,) if isinstance(job.task, Segmentation) else (32, 28, 24)
    return replace(job, batch=8, sizes=sizes[: len(job.sizes)])
