"""The disk store: one checksummed file for each compiled plan, refusal or tuned choice."""

from .entry import Stamp
from .folder import cache_folder, size_limit
from .misses import CacheMiss, check_may_build
from .store import failed_writes, keys, load, save, withholding
from .upkeep import TUNED, Inspection, clear, inspect

__all__ = [
    "TUNED",
    "CacheMiss",
    "Inspection",
    "Stamp",
    "cache_folder",
    "check_may_build",
    "clear",
    "failed_writes",
    "inspect",
    "keys",
    "load",
    "save",
    "size_limit",
    "withholding",
]
