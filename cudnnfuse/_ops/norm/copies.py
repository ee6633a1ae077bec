"""Serves a pitched problem with the dense one's plan, on copies."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from torch import Tensor

from ..._kernels.layout import P, as_dense
from ..._planning.problem import VECTOR_BYTES
from ..._runtime.plan import BuildOptions, Plan, Run
from ..._runtime.store import CacheMiss
from .problem import NormProblem, Saved

Build = Callable[[P, BuildOptions], Plan[Run]]


def unpitched(problem: P) -> P:
    return problem.replace(pitched=False, alignment=VECTOR_BYTES) if problem.pitched else problem


def _packed(operand: Any) -> Any:
    if isinstance(operand, Saved):
        return Saved._make(map(_packed, operand))
    if type(operand) is tuple:
        return tuple(map(_packed, operand))
    if not isinstance(operand, Tensor) or operand.dim() < 2:
        return operand
    dense = as_dense(operand, channels_last=True)
    return dense.clone() if dense.data_ptr() % VECTOR_BYTES else dense


def copying_slices(build: Build[P, Run]) -> Build[P, Run]:
    """For a backend that takes only dense tensors. `out` receives a plan's first result."""

    @wraps(build)
    def build_dense(problem: P, options: BuildOptions) -> Plan[Run]:
        dense = build(unpitched(problem), options)

        def run(*operands: Any, out: Tensor | None = None) -> Any:
            results: Any = dense.run(*_packed(operands))
            return results if out is None else [out.copy_(results[0]), *results[1:]]

        return dense._replace(run=cast(Run, run)) if problem.pitched else dense

    return build_dense


def copying_slices_on_a_miss(build: Build[P, Run]) -> Build[P, Run]:
    """A job that may build nothing can then run on a manifest that lists only the dense problem."""

    @wraps(build)
    def build_either(problem: P, options: BuildOptions) -> Plan[Run]:
        try:
            return build(problem, options)
        except CacheMiss:
            if isinstance(problem, NormProblem) and problem.has_extras:  # those are never copied
                raise
            return copying_slices(build)(problem, options)

    return build_either
