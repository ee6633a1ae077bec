"""The versions that Dynamo gives dicts. Names here are private.

A dict that changes takes the next number from one counter. Up to Python 3.11 that is the
interpreter's, and every dict draws from it. From 3.12 on it is Dynamo's, and a dict draws from it
only once its version has been asked for. That counter stands still through most training steps.
"""

import threading
from functools import cache

from torch import nn
from torch._C._dynamo.guards import dict_version as version_of

__all__ = ["are_reliable", "count_changes", "version_of"]

_probe, _lock = {"reads": 0}, threading.Lock()


def count_changes() -> int:
    """A number that stays the same only while no dict that has a version changes."""
    with _lock:
        _probe["reads"] += 1  # This draws the next number, so the count leaves it out.
        return version_of(_probe) - _probe["reads"]


@cache
def are_reliable() -> bool:
    """Some releases of Python 3.13 set an attribute without telling its dict's watchers."""
    module, versions, counts = nn.Module(), set(), set()
    for _ in range(3):
        module.training = not module.training
        versions.add(version_of(vars(module)))
        counts.add(count_changes())
    return len(versions) == len(counts) == 3
