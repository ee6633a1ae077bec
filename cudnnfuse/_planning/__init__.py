"""From a problem to a plan: choose a backend, build once, and report what ran. It names no op."""

from .cache import CacheInfo
from .planner import CachedPlan, cache_info, clear_plans, prepare, prepare_if_allowed
from .problem import Problem
from .report import PlanInfo, record
from .settings import Settings, current_settings, use_backend, with_changing_sizes

__all__ = [
    "CacheInfo",
    "CachedPlan",
    "PlanInfo",
    "Problem",
    "Settings",
    "cache_info",
    "clear_plans",
    "current_settings",
    "prepare",
    "prepare_if_allowed",
    "record",
    "use_backend",
    "with_changing_sizes",
]
