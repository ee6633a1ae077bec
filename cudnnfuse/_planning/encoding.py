"""A problem as plain values: the form that keys, manifests and tuned choices share.

The stored names do not change when `Problem`'s attributes do. A field at its default is left out,
so that adding one later changes no stored key. The device is left out too.
"""

import json
from typing import Any

from .._formats.migration import VERSION
from .._runtime import BuildOptions

Fields = dict[str, Any]


def launch_fields(problem: Fields, options: BuildOptions) -> Fields:
    """The problem, and the options that change how fast a plan for it runs."""
    fields = dict(problem)
    if options.spare_sms:
        fields["spare_sms"] = options.spare_sms
    if not options.cooperative:
        fields["cooperative"] = False
    return fields


def key_of(fields: Fields) -> str:
    return f"v{VERSION} {json.dumps(fields, sort_keys=True, separators=(',', ':'))}"
