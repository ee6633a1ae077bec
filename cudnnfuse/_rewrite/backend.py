"""The TorchDynamo backend: lift the captured graph, apply the rules, and lower the result."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Graph, GraphModule

from .._ops.conv.rules import capability
from .._planning import with_changing_sizes
from .._runtime.cuda.driver import is_nvidia
from .._torch_private import (
    LACKS,
    BatchNorm,
    has_saved_tensor_hooks,
    is_profiling,
    profiler_range,
    step_aside,
)
from . import checkpoints, dynamo, fallback, inductor, modes, precompile, replay
from .ir import nodes, ops
from .layout import choose_layouts
from .lift import lift, spellings, upcasts
from .lift.mutation import declare_effects
from .lower import lower
from .replay import ListRunners, Replayers, tally
from .rules import NEIGHBOUR_STAGES, NORM_STAGES
from .rules.driver import Needs, apply_stages, log_graph
from .usage import Usage, clock, usage_of

Inspector = Callable[[Graph], None]
"""Sees each graph after the last rule, and may add to it."""


class Options(NamedTuple):
    """What `fuse` and the backend both let a user choose."""

    inductor: bool = False
    group_casts: bool = True
    replay: bool | None = None

    def replayers(self) -> Replayers | ListRunners | None:
        if not replay.is_allowed():
            return None
        if self.replay is False:  # A recorder cannot see the kernels that Inductor launches.
            return None if self.inductor or LACKS["replay"] else ListRunners()
        if LACKS["replay"]:
            step_aside(LACKS["replay"], "nothing is replayed as a CUDA graph")
            return None
        return Replayers(always=bool(self.replay))


class _Activity(threading.local):
    fused_runs = 0  # of graphs with a fused norm, and of fused norms outside any graph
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
    """Rules compute on example values. A checkpoint around the call would count what they save."""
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

    With `options={"inductor": True}`, Inductor compiles what is not fused, and gets the mode and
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
    compiler = dynamo.inductor(mode, others) if own.inductor else None
    every_node = [node for each in checkpoints.with_bodies(module) for node in each.graph.nodes]
    if view := next(filter(spellings.reshapes_in_place, every_node), None):
        if any(map(spellings.is_norm, every_node)):
            warnings.warn(
                f"A graph that calls `{nodes.name(view)}` runs unfused. Use the form that returns "
                "a view, or cudnnfuse.fuse(model).",
                stacklevel=1,
            )
        return as_captured(module)
    match(module)
    return finish(module, own, own.replayers(), compiler) or as_captured(module)


@_hidden_from_checkpoints()
def match(module: GraphModule) -> bool:
    """Lift the graph, and fuse each norm with what follows it. True if the graph holds a norm."""
    modules = checkpoints.with_bodies(module)
    fallback.keep_copies(modules)
    with fallback.on_error(module):
        upcasts.correct_examples(module.graph, set())
        for each in modules:
            for node in filter(dynamo.is_checkpoint, each.graph.nodes):
                dynamo.mark_attributes_in_block(node)
            lift(each.graph)
            log_graph(each.graph, "lift")
            available = _available_in(each)
            if Needs.KERNELS | Needs.NO_POLICY in available:
                choose_layouts(each.graph)
                log_graph(each.graph, "layout")
            apply_stages(each.graph, NORM_STAGES, available)
    return any(spellings.is_norm(node) for each in modules for node in each.graph.nodes)


@_hidden_from_checkpoints()
def finish(
    module: GraphModule,
    options: Options,
    replayers: Replayers | ListRunners | None,
    compiler: inductor.Compiler | None = None,
    inspector: Inspector = lambda graph: None,
) -> Callable[..., Any] | None:
    """What runs a matched graph. None if rewriting has failed, which restores the captured one."""
    if fallback.failure(module):
        return None
    with fallback.on_error(module):
        modules = checkpoints.with_bodies(module)
        available = Needs.GROUPED_CASTS if options.group_casts else Needs.NOTHING
        every_node = [node for each in modules for node in each.graph.nodes]
        has_fused_norm = any(nodes.match(node, ops.FusedNorm) for node in every_node)
        switches_modes = any(map(dynamo.switches_mode, every_node))
        compiles_ahead = not compiler and precompile.is_worthwhile(module.graph)
        usage, sizes_change = usage_of(module), dynamo.has_symbolic_sizes(module.graph)
        obstacle = replay.obstacle(module.graph) if replayers else tally.TURNED_OFF
        usage.obstacle = obstacle if isinstance(replayers, Replayers) else tally.TURNED_OFF
        if obstacle == tally.CHECKPOINT and not compiler:
            replayers = replayers.lists if isinstance(replayers, Replayers) else replayers
        elif obstacle:
            replayers = None
        else:
            available |= Needs.REPLAY
        if replayers:
            replay.mark_segments(module.graph)
        for each in modules:
            checkpoints.make_real(each.graph)
            apply_stages(each.graph, NEIGHBOUR_STAGES, available | _available_in(each))
            inspector(each.graph)
            lower(each.graph)
            each.recompile()
        compiled = inductor.Leftovers(module.graph, compiler).compiled if compiler else lambda x: x
        if replayers:
            wrap, note = replayers.wrap, usage.add_segment
            outer = replay.in_segments(module, lambda x: note(wrap(_forward(compiled(x)), x.graph)))
        else:
            outer = compiled(module)
        function = _forward(outer)
        function = precompile.before_first_call(function) if compiles_ahead else function
        function = with_changing_sizes(function) if sizes_change else function
        fallback.drop_copies(module)
        function = modes.restoring_on_error(function) if switches_modes else function
        return _counted(function, has_fused_norm, usage)
    return None


def _available_in(module: GraphModule) -> Needs:
    inputs = list(map(dynamo.example, module.graph.find_nodes(op="placeholder")))
    # On any other device than an NVIDIA GPU, the torch backend serves every pattern.
    gpus = {x.device for x in nodes.tensors_in(inputs) if is_nvidia(x.device)}
    has_kernels = all(any(capability(device)) for device in gpus)
    available = Needs.KERNELS if has_kernels else Needs.NOTHING
    return available if dynamo.checkpoint_context_fn(module) else available | Needs.NO_POLICY


def as_captured(
    module: GraphModule, inspector: Inspector = lambda graph: None
) -> Callable[..., Any]:
    """What runs a graph that cannot be rewritten."""
    modules, failure = checkpoints.with_bodies(module), fallback.failure(module)
    for each in modules[1:]:
        declare_effects(each.graph)
    for each in modules:
        checkpoints.make_real(each.graph)
        inspector(each.graph)
    for each in modules:
        each.recompile()
        for node in each.graph.nodes if failure else ():
            node.meta.clear()  # Dynamo releases the example inputs only from its own graph.
    function = modes.restoring_on_error(_forward(module))

    def run(*inputs: Any) -> Any:
        # Dynamo may wrap or suppress what a backend raises, so the warning waits for the call.
        if failure:
            fallback.warn_once(failure)
        return function(*inputs)

    usage = usage_of(module)
    usage.obstacle = f"it could not be rewritten, and runs as stock ({failure})"
    # It counts as fused, since a second warning, that nothing was fused, would add nothing.
    return _counted(run, True, usage)


def _counted(function: Callable[..., Any], is_fused: bool, usage: Usage) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        activity.fused_runs += is_fused
        usage.calls += 1
        usage.last_call = next(clock)
        if activity.hidden_modes:
            with dynamo.under_dispatch_modes(activity.hidden_modes):
                return function(*inputs)
        if is_profiling():
            with profiler_range(f"cudnnfuse::{usage.name}"):
                return function(*inputs)
        return function(*inputs)

    return run


def _forward(module: GraphModule) -> Callable[..., Any]:
    return lambda *inputs: module.forward(*inputs)  # it is generated on its first use
