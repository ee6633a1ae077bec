"""The TorchDynamo backend: rewrite the captured graph, then run it as it is or through Inductor."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, GraphModule

from .._torch_private import LACKS, BatchNorm, has_saved_tensor_hooks, step_aside
from . import dynamo, fallback, replay
from .match import calls, frozen, patterns, spellings
from .passes import (
    biases,
    blocks,
    casts,
    checkpoints,
    leftover_convolutions,
    lowering,
    modes,
    observers,
    stems,
    units,
)
from .replay import Replayers


class Options(NamedTuple):
    """What `fuse` and the backend both let a user choose."""

    inductor: bool = False
    group_casts: bool = True
    replay: bool | None = None

    def replayers(self) -> Replayers | None:
        if not replay.is_allowed() or self.replay is False:
            return None
        if LACKS["replay"]:
            step_aside(LACKS["replay"], "nothing is replayed as a CUDA graph")
            return None
        return Replayers(always=bool(self.replay))


class _Activity(threading.local):
    fused_runs = 0  # graphs with a fused call, and norms outside any
    hidden_modes: Sequence[Any] = ()


activity = _Activity()


@contextmanager
def modes_in_graphs_alone() -> Iterator[None]:
    """Hide the dispatch modes from Dynamo's guards, which would find no graph that fits."""
    earlier = activity.hidden_modes
    with dynamo.without_dispatch_modes() as activity.hidden_modes:
        try:
            yield
        finally:
            activity.hidden_modes = earlier


@contextmanager
def _hidden_from_checkpoints() -> Iterator[None]:
    """Passes compute on example values. A checkpoint around the call would count what they save."""
    own_hooks = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with own_hooks if has_saved_tensor_hooks() else nullcontext():
        yield


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="cudnnfuse")`.

    With `options={"inductor": True}`, Inductor compiles the rewritten graph, and gets the mode and
    the other options. `"group_casts"` and `"replay"` are as in `fuse`, but replay is off
    unless it is asked for.
    """
    others = {"replay": False, **(options or {})}
    own = Options(**{name: others.pop(name) for name in Options._fields if name in others})
    if not own.inductor and (mode or others):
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
    match(module, own)
    return finish(module, example_inputs, own, own.replayers(), mode, others)


def with_blocks(module: GraphModule) -> list[GraphModule]:
    """The graph and its checkpointed blocks."""
    bodies = [
        checkpoints.body_of(node) for node in module.graph.nodes if dynamo.is_checkpoint(node)
    ]
    return [module, *(each for body in dict.fromkeys(bodies) for each in with_blocks(body))]


@_hidden_from_checkpoints()
def match(module: GraphModule, options: Options) -> bool:
    """Turn patterns into fused calls. True if the graph holds a norm, fused or not."""
    modules = with_blocks(module)
    fallback.keep_copies(modules)
    with fallback.on_error(module):
        for each in modules:
            if not options.inductor:  # which fuses such arithmetic with its neighbours by itself
                frozen.spell_as_batch_norms(each.graph)
            patterns.fuse_patterns(each.graph)
            each.graph.lint()
    if options.inductor:  # No further pass of ours will change the graph.
        fallback.drop_copies(module)
    return any(spellings.is_norm(node) for each in modules for node in each.graph.nodes)


def finish(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    replayers: Replayers | None,
    mode: str | None = None,
    inductor_options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What runs a matched graph."""
    function = rewritten(module, example_inputs, options, replayers, mode, inductor_options)
    return function or as_captured(module)


def rewritten(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    replayers: Replayers | None,
    mode: str | None = None,
    inductor_options: dict[str, Any] | None = None,
) -> Callable[..., Any] | None:
    """None if a pass has raised, now or in `match`. The graph is then as it was captured."""
    if fallback.failure(module):
        return None
    modules = with_blocks(module)
    has_calls = any(calls.is_call(node) for each in modules for node in each.graph.nodes)
    if replayers and replay.obstacle(module.graph):
        replayers = None
    if options.inductor:
        for each in modules:
            each.recompile()
        settings = mode, inductor_options or {}
        function = dynamo.compile_with_inductor(module, example_inputs, *settings)
        if replayers:
            function = _replayed_whole(function, module.graph, replayers)
    else:
        with fallback.on_error(module):
            function = _eager(modules, options, replayers)
    fallback.drop_copies(module)
    return None if fallback.failure(module) else _counted(function, has_calls)


def as_captured(module: GraphModule) -> Callable[..., Any]:
    """What runs a graph on which a pass has raised."""
    modules, failure = with_blocks(module), fallback.failure(module)
    for each in modules:
        _make_checkpoints_real(each.graph)
        observers.insert_calls(each.graph)
    for each in modules:
        each.recompile()
        for node in each.graph.nodes:
            node.meta.clear()  # Dynamo releases the example inputs only from its own graph.
    function = modes.restoring_on_error(_forward(module))

    def run(*inputs: Any) -> Any:
        # Dynamo may wrap or suppress what a backend raises, so the warning waits for the call.
        fallback.warn_once(failure)
        return function(*inputs)

    return _counted(run, True)  # A second warning, that nothing was fused, would add nothing.


def _counted(function: Callable[..., Any], is_fused: bool) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        activity.fused_runs += is_fused
        if activity.hidden_modes:
            with dynamo.under_dispatch_modes(activity.hidden_modes):
                return function(*inputs)
        return function(*inputs)

    return run


def _replayed_whole(
    function: Callable[..., Any], graph: Graph, replayers: Replayers
) -> Callable[..., Any]:
    """Inductor's code cannot be cut, so all of its graph must be fit for a capture."""
    if replay.eager_nodes(graph) or any(map(dynamo.is_wrapped_number, graph.nodes)):
        return function
    return replayers.wrap(
        replay.outside_graphs(function) if replay.has_draws(graph) else function, graph
    )


def _eager(
    modules: list[GraphModule], options: Options, replayers: Replayers | None
) -> Callable[..., Any]:
    module = modules[0]
    if replayers:
        replay.mark_segments(module.graph)
    for each in modules:
        _run_passes(each, options, bool(replayers))
    switches_modes = any(map(modes.switches_modes, modules))
    if replayers:
        module = replay.in_segments(
            module, lambda segment: replayers.wrap(_forward(segment), segment.graph)
        )
    return modes.restoring_on_error(_forward(module)) if switches_modes else _forward(module)


def _forward(module: GraphModule) -> Callable[..., Any]:
    return lambda *inputs: module.forward(*inputs)  # it is generated on its first use


def _make_checkpoints_real(graph: Graph) -> None:
    for node in filter(dynamo.is_checkpoint, graph.nodes):
        checkpoints.make_real(node, checkpoints.saved_operands(checkpoints.body_of(node)))


@_hidden_from_checkpoints()
def _run_passes(module: GraphModule, options: Options, may_be_replayed: bool) -> None:
    graph = module.graph
    _make_checkpoints_real(graph)
    # A selective checkpoint's policy must see each convolution, as the program wrote it.
    takes_convolutions = not dynamo.checkpoint_context_fn(module)
    if takes_convolutions:
        biases.fold_biases(graph)
    if options.group_casts and may_be_replayed:
        casts.group_casts(graph, replay.ends_segment)
    blocks.fuse_blocks(graph)
    if takes_convolutions:
        stems.take_stems(graph)
        units.fuse_units(graph)
    lowering.lower_calls(graph)
    if takes_convolutions:
        leftover_convolutions.take_convolutions(graph, may_be_replayed)
    observers.insert_calls(graph)
    graph.lint()
    module.recompile()
