"""Reads the graph that autograd has recorded."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .._torch_private import is_plain_backward, saved_without_checks, will_reach

ignores_versions = ContextVar("ignores_versions", default=False)
"""True while replay's saved-tensor hooks must hand out even a tensor that has changed."""


def nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    return nodes_from(tensor.grad_fn for tensor in tensors)


def nodes_from(roots: Iterable[Any]) -> set[Any]:
    nodes: set[Any] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += (parent for parent, _ in node.next_functions)
    return nodes


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved") for name in vars(type(node))) or bool(
        getattr(node, "_raw_saved_tensors", ())
    )


def unrequested_inputs(ctx: Any) -> list[int]:
    """The positions of a Function's inputs that need a gradient, but not in the running backward.

    `needs_input_grad` is fixed in forward, so it ignores `backward(inputs=...)`.
    """
    if is_plain_backward():
        return []
    positions = [at for at, needs in enumerate(ctx.needs_input_grad) if needs]
    parents = [parent for parent, _ in ctx.next_functions if parent is not None]
    return [at for at, parent in zip(positions, parents, strict=True) if not will_reach(parent)]


def saved_at_any_version(ctx: Any) -> list[Tensor | None] | None:
    """A Function's saved tensors, even if they have changed. None if they have been freed."""
    token = ignores_versions.set(True)
    try:
        return saved_without_checks(ctx)
    except (AttributeError, RuntimeError):
        return None
    finally:
        ignores_versions.reset(token)


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]
