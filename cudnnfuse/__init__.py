"""Fused batch norm + add + activation for PyTorch. Importing it touches no GPU."""

from ._api.functional import batch_norm_act
from ._api.modules import BatchNormAct, apply_bn
from ._api.plans import plan_for
from ._api.stages import BatchStats, Folded, bn_finalize, bn_stats, scale_bias_add_relu
from ._api.unit import resnet_unit
from ._planning import PlanInfo, cache_info, record, use_backend

__all__ = [
    "BatchNormAct",
    "BatchStats",
    "Folded",
    "PlanInfo",
    "apply_bn",
    "batch_norm_act",
    "bn_finalize",
    "bn_stats",
    "cache_info",
    "plan_for",
    "record",
    "resnet_unit",
    "scale_bias_add_relu",
    "use_backend",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in ("fuse", "unfuse", "explain"):
        return getattr(import_module("._rewrite", __name__), name)
    if name in ("warmup", "save_manifest"):
        return getattr(import_module("._warmup", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
