"""The TorchDynamo backend: rewrite the captured graph, then run it as it is or through Inductor."""

import inspect
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from .._api import routing
from .._autograd import registered
from .._torch_private import BatchNorm, group_named
from . import calls, checkpoints, dynamo, patterns

Annotate = Callable[[GraphModule, dict[Node, str]], None]
"""Sees each rewritten graph, and the norms left alone in it, before its calls are lowered."""


class _Activity(threading.local):
    fused_graphs_run = 0


activity = _Activity()


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="cudnnfuse")`.

    With `options={"inductor": True}`, Inductor compiles the rewritten graph, and gets the mode and
    the other options.
    """
    others = dict(options or {})
    inductor = others.pop("inductor", False)
    if not inductor and (mode or others):
        raise ValueError(
            "the cudnnfuse backend takes a mode or further options only with "
            f"options={{'inductor': True}}, got mode={mode!r} and options={options!r}"
        )
    if dynamo.file_of_graph_break(module) == inspect.getfile(BatchNorm):
        warnings.warn(
            "TorchDynamo cannot trace a batch norm with momentum=None or a SyncBatchNorm across "
            "ranks, so it runs unfused. cudnnfuse.fuse(model) fuses both.",
            stacklevel=1,
        )
    return compile_graph(module, example_inputs, inductor, mode, others)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    inductor: bool,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    has_calls = rewrite(module, eager=not inductor)
    compiled = (
        dynamo.compile_with_inductor(module, example_inputs, mode, options or {})
        if inductor
        else None
    )

    def run(*inputs: Any) -> Any:
        activity.fused_graphs_run += has_calls
        return (compiled or module.forward)(*inputs)  # forward is generated on its first use

    return run


def rewrite(module: GraphModule, *, eager: bool, annotate: Annotate | None = None) -> bool:
    """Rewrite the graph and its checkpointed blocks. True if it now holds a fused call."""
    graph = module.graph
    left_alone = patterns.fuse_patterns(graph)
    fused = [node for node in graph.nodes if calls.is_call(node)]
    has_calls = bool(fused)
    blocks = {node: checkpoints.body_of(node) for node in graph.nodes if dynamo.is_checkpoint(node)}
    if eager:
        for node, body in blocks.items():
            checkpoints.make_real(node, checkpoints.saved_operands(body))
    for body in dict.fromkeys(blocks.values()):
        has_calls |= rewrite(body, eager=eager, annotate=annotate)
    if annotate:
        annotate(module, left_alone)
    if eager:
        for node in fused:
            _lower(node)
    graph.lint()
    module.recompile()
    return has_calls


def _lower(node: Node) -> None:
    """Call past the dispatcher and the argument checks, which the rewrite has made already."""
    call, graph = calls.read(node), node.graph
    with graph.inserting_before(node):
        norms: Any = tuple(
            norm._replace(group=graph.call_function(group_named, (norm.group.group_name,)))  # type: ignore[arg-type]
            if norm.group
            else norm
            for norm in call.norms
        )
    arguments: Any = (*call._replace(norms=norms), node.target is registered.FUSED_NORM_TWICE)
    node.args = arguments
    node.target = routing.normalize
