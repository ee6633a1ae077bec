"""From a problem to a plan: choose a backend, build once, and report what ran."""

from .cache import CacheInfo
from .planner import CachedPlan, Slot, cache_info, clear_plans, prepare
from .report import PlanInfo, record
from .settings import Settings, current_settings, use_backend

__all__ = [
    "CacheInfo",
    "CachedPlan",
    "PlanInfo",
    "Settings",
    "Slot",
    "cache_info",
    "clear_plans",
    "current_settings",
    "prepare",
    "record",
    "use_backend",
]
