"""Networks of many families, with the calls that hold their norms in one forward pass."""

from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
import torchvision
from sklearn.datasets import load_digits
from torch import nn

RESNET = "1 bn+relu+maxpool, 32 bn+relu, 4 bn+bn+add+relu, 12 bn+add+relu"

_SETTINGS = {
    "torchvision/deeplabv3_resnet50": {"weights_backbone": None},
    "torchvision/googlenet": {"aux_logits": False, "init_weights": False},
    "timm/resnet50": {"drop_path_rate": 0.2},
    "timm/seresnet18": {"drop_path_rate": 0.2},
}


class Network(NamedTuple):
    name: str
    listed: str
    side: int = 64
    in_fp64: tuple = ()  # the counts that differ, since more parts end on a vector's boundary
    if_channels_first: tuple = ()  # and those that differ because `fuse` chooses every layout

    def calls(self, dtype=torch.float32, channels_last=True):
        entries = self.listed.split(",")
        if not channels_last:
            entries += self.if_channels_first
        if dtype == torch.float64:
            entries += self.in_fp64
        return {name: int(count) for count, name in map(str.split, entries)}

    def build(self):
        library, _, name = self.name.partition("/")
        create = timm.create_model if library == "timm" else torchvision.models.get_model
        model = create(name, num_classes=10, **_SETTINGS.get(self.name, {}))
        for norm in norms_of(model):
            if not norm.weight.any():  # it would hide every error in its branch
                nn.init.constant_(norm.weight, 0.25)
        return model.to(memory_format=torch.channels_last)


def norms_of(model):
    return [each for each in model.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d)]


QUICK = [
    Network("torchvision/resnet50", RESNET, 40),
    Network("torchvision/mobilenet_v2", "34 bn+relu6, 7 bn, 10 bn+add, 1 bn+relu6+mean", 40),
]
SLOW = [
    Network(
        "torchvision/deeplabv3_resnet50",
        # Stock's pooled branch is channels-first, so only the layout pass can fuse that `cat`.
        "1 bn+relu+maxpool, 39 bn+relu, 4 bn+bn+add+relu, 12 bn+add+relu",
        40,
        if_channels_first=("35 bn+relu", "4 bn+relu+cat"),
    ),
    Network("torchvision/densenet121", "1 bn+relu+maxpool, 62 cat+bn+relu, 58 bn+relu"),
    Network(
        "torchvision/efficientnet_b0",
        "16 bn+silu, 17 bn+silu+mean, 16 bn+silu+gate, 7 bn, 9 bn+mul+add",
    ),
    Network("torchvision/googlenet", "21 bn+relu, 36 bn+relu+cat"),
    Network("torchvision/mnasnet0_5", "34 bn+relu, 7 bn, 10 bn+add, 1 bn+relu+mean"),
    Network(
        "torchvision/mobilenet_v3_small",
        "9 bn+hardswish, 1 bn+relu+mean, 1 bn+relu+gate, 5 bn, 4 bn+relu, 6 bn+add, "
        "9 bn+hardswish+mean, 8 bn+hardswish+gate",
    ),
    Network(
        "torchvision/regnet_y_400mf",
        "17 bn+relu, 16 bn+relu+mean, 16 bn+relu+gate, 4 bn+bn+add+relu, 12 bn+add+relu",
    ),
    Network(
        "torchvision/shufflenet_v2_x1_0",
        "1 bn+relu+maxpool, 19 bn, 6 bn+relu+cat, 29 bn+relu, 1 bn+relu+mean",
        if_channels_first=("19 bn+relu+cat", "16 bn+relu"),
    ),
    Network(
        "timm/cs3darknet_focus_s",
        "17 bn+silu, 4 bn+silu+split, 4 bn+silu+add+cat, 5 bn+silu+add, 1 bn+silu+mean",
    ),
    Network(
        "timm/dla34",
        "14 bn+relu, 4 bn+relu+skip+maxpool, 4 bn+bn+add+relu+cat, 8 bn+add+relu+cat, "
        "2 bn+relu+cat, 1 bn+relu+mean",
    ),
    Network("timm/dpn48b", "1 bn+silu+maxpool, 52 bn+relu, 1 bn+silu+mean"),
    Network(
        "timm/ecaresnet26t",
        "18 bn+relu, 1 bn+relu+maxpool, 8 bn+mean, 4 bn+gate, 4 bn+add+relu, 4 bn+gate+add+relu",
    ),
    Network("timm/efficientnet_b0", "16 bn+silu, 17 bn+silu+mean, 16 bn+silu+gate, 7 bn, 9 bn+add"),
    Network("timm/efficientvit_b0", "10 bn+hardswish, 11 bn+add, 4 bn, 1 bn+hardswish+mean"),
    Network(
        "timm/ese_vovnet19b_slim_dw",
        "5 bn+relu, 13 bn+relu+cat, 4 bn+relu+mean, 4 bn+relu+gate",
    ),
    Network("timm/fasternet_t0", "4 bn, 13 bn+gelu"),
    Network(
        "timm/ghostnet_050",
        "1 bn+relu, 32 bn+relu+cat, 32 bn+cat, 12 bn, 2 bn+mean, 2 bn+gate, 1 bn+relu+mean",
    ),
    Network("timm/hgnetv2_b0", "30 bn+relu, 3 bn+cat, 9 bn"),
    Network(
        "timm/hrnet_w18_small",
        "39 bn+relu, 5 bn+bn+add+relu, 19 bn+add+relu, 10 bn, 3 bn+add, 3 bn+bn+add, "
        "3 bn+relu+add, 1 bn+relu+mean",
    ),
    Network("timm/legacy_xception", "23 bn+relu, 4 bn+maxpool, 12 bn+add, 1 bn+relu+mean"),
    Network(
        "timm/mixnet_s",
        "4 bn+relu, 2 bn+relu+split, 11 bn+add, 5 bn, 1 bn+silu, 12 bn+silu+split, "
        "13 bn+silu+mean, 13 bn+silu+gate, 1 bn+relu+mean",
    ),
    Network(
        "timm/mobilevit_xxs", "21 bn+silu, 3 bn+add, 1 bn, 3 bn+cat, 3 bn+silu+cat, 1 bn+silu+mean"
    ),
    Network("timm/repvgg_a0", "5 bn+bn+add+relu, 17 bn+bn+add, 17 bn+add+relu"),
    Network(
        "timm/res2net50_48w_2s",
        "1 bn+relu+maxpool, 16 bn+relu+split, 16 bn+relu+cat, 4 bn+bn+add+relu, 12 bn+add+relu",
    ),
    Network("timm/resnest14d", "14 bn+relu, 1 bn+relu+maxpool, 4 bn+bn+add+relu"),
    Network(
        "timm/resnet50",
        "1 bn+relu+maxpool, 32 bn+relu, 1 bn+bn+add+relu, 12 bn+mul+add+relu, 3 bn+mul+bn+add+relu",
    ),
    Network("timm/resnetv2_18", "9 bn+relu, 7 add+bn+relu, 1 bn+relu+mean"),
    Network(
        "timm/rexnet_100",
        "16 bn+silu, 3 bn+relu6, 14 bn, 2 bn+split, 13 bn+mean, 13 bn+relu, "
        "13 bn+gate+relu6, 1 bn+silu+mean",
        in_fp64=("5 bn", "11 bn+split"),
    ),
    Network(
        "timm/seresnet18",
        "1 bn+relu+maxpool, 8 bn+relu, 8 bn+mean, 5 bn+gate+add+relu, 3 bn+gate, 3 bn+add+relu",
    ),
    Network("timm/skresnet18", "1 bn+relu+maxpool, 24 bn+relu, 5 bn+add+relu, 3 bn+bn+add+relu"),
    Network("timm/starnet_s050", "1 bn+relu6, 16 bn, 1 bn+mean"),
]


def digits_accuracy(model, device, autocast, epochs=5):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images / 8 - 1).float()[order, None].expand(-1, 3, -1, -1)
    images = images.to(device).contiguous(memory_format=torch.channels_last)
    labels = torch.tensor(digits.target)[order].to(device)
    batches, held_out = 22, slice(22 * 64, None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, batches * epochs)
    for step in range(batches * epochs):
        batch = slice(step % batches * 64, (step % batches + 1) * 64)
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean().item()
