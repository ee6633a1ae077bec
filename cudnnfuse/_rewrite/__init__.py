"""Fuses whole models, by rewriting the graphs that TorchDynamo captures.

Importing this package imports Dynamo, which takes a second, so `cudnnfuse` does it on first use.
"""

from typing import TYPE_CHECKING

from .._torch_private import LACKS, missing

__all__ = ["compile_graph", "explain", "fuse", "fused_for_now", "status", "unfuse"]

try:
    from . import dynamo
    from .backend import backend as compile_graph
    from .capture import frames, guards, metadata, shape_propagation, tracer
    from .inspection import status
    from .model import fuse, fused_for_now, unfuse
    from .trial import explain
except (ImportError, AttributeError) as error:
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] != "torch":
        raise  # another package is missing, which is no fault of this torch
    _lack = str(error)
else:
    _parts = dynamo, frames, guards, metadata, shape_propagation, tracer
    _lack = ", ".join(missing(path for part in _parts for path in part.NEEDS))

if not TYPE_CHECKING and (_lack := LACKS["plans"] or LACKS["fuse"] or _lack):
    from .unfused import Unfused

    compile_graph, explain, fuse, fused_for_now, status, unfuse = (
        getattr(Unfused(_lack), name) for name in __all__
    )
else:
    dynamo.register_backend("cudnnfuse", compile_graph)
