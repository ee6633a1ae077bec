"""Building a model's or a manifest's plans ahead of a job."""

from .manifest import save_manifest
from .warm import warmup

__all__ = ["save_manifest", "warmup"]
