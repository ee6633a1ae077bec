"""Faster training of normalised convolutional networks in PyTorch. Importing it touches no GPU."""

import typing as _typing
from importlib import import_module as _import_module

from ._api.functional import batch_norm_act, group_norm_act, instance_norm_act
from ._api.modules import BatchNormAct, apply_bn
from ._api.plans import plan_for
from ._api.resnet_unit import resnet_unit
from ._api.stages import BatchStats, Folded, bn_finalize, bn_stats, scale_bias_add_relu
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
    "compare",
    "explain",
    "fuse",
    "group_norm_act",
    "instance_norm_act",
    "plan_for",
    "record",
    "resnet_unit",
    "save_manifest",
    "scale_bias_add_relu",
    "status",
    "unfuse",
    "use_backend",
    "warmup",
]

# These load on first use, because they bring in TorchDynamo, which takes a second.
_LAZY = {
    "compare": "._compare",
    "explain": "._rewrite",
    "fuse": "._rewrite",
    "status": "._rewrite",
    "unfuse": "._rewrite",
    "save_manifest": "._warmup",
    "warmup": "._warmup",
}

if _typing.TYPE_CHECKING:
    from ._compare import compare
    from ._rewrite import explain, fuse, status, unfuse
    from ._warmup import save_manifest, warmup
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
