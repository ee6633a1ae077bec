"""Hands Inductor the runs of torch's operations that are left once the rules have run."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from . import subgraphs
from .dynamo import example
from .ir import effects, nodes, ops
from .replay import operators

Compiler = Callable[[GraphModule], Callable[..., Any]]

MIN_KERNELS = 2  # with fewer there is nothing to fuse
# A compiled backward hands over all its gradients at its end. This is the size of DDP's buckets.
MAX_PARAMETER_BYTES = 25 << 20


class Leftovers:
    """Compiles parts of one lowered graph, or of the segments that replay copies from it."""

    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        self._compiler = compiler
        # A segment's copy of a node shares its facts with the original.
        every = [nodes.facts(node) for node in filter(nodes.is_live, graph.nodes)]
        self._positions = {id(facts): at for at, facts in enumerate(every)}
        self._last_writes = {x: at for at, facts in enumerate(every) for x in facts.effects.writes}
        self._results_fed = _results_fed(graph)

    def _is_overwritten_later(self, run: list[Node]) -> bool:
        """Inductor may save any input or result of the run, also those that stock does not."""
        end = self._positions[id(nodes.facts(run[-1]))]
        used = effects.storages(each for node in run for each in (node, *node.all_input_nodes))
        return any(self._last_writes.get(storage, 0) > end for storage in {None, *used})

    def compiled(self, module: GraphModule) -> GraphModule:
        """A module that computes the same, and calls compiled code where that may pay."""
        graph, values = Graph(), dict[Node, Node]()
        for run in _runs(module.graph, self._results_fed):
            if sum(map(_launches_kernel, run)) >= MIN_KERNELS and not self._is_overwritten_later(
                run
            ):
                part = subgraphs.extract(module, run)
                function = _on_plain_tensors(self._compiler(part.module))
                subgraphs.add_call(graph, function, part, values)
            else:
                for node in run:
                    values[node] = graph.node_copy(node, values.__getitem__)
        return GraphModule(module, graph)


def _results_fed(graph: Graph) -> dict[int, frozenset[Node]]:
    """The graph's results that can send each node a gradient, by the `id` of the node's facts."""
    fed: dict[Node, frozenset[Node]] = {}
    for node in filter(nodes.needs_gradient, reversed(graph.nodes)):
        found = ({node} if user.op == "output" else fed.get(user, ()) for user in node.users)
        fed[node] = frozenset().union(*found)
    return {id(nodes.facts(node)): each for node, each in fed.items() if nodes.is_live(node)}


def _runs(graph: Graph, results_fed: dict[int, frozenset[Node]]) -> Iterator[list[Node]]:
    """All the nodes in order. Each one that Inductor may not have is a run by itself.

    A run is one node to autograd, so all of it must feed the same results. Otherwise an unused
    head would get zeros for gradients, and no result could be differentiated by an earlier one.
    """
    run, made, nbytes, fed = list[Node](), set[object](), 0, None
    for node in graph.nodes:
        own = results_fed.get(id(nodes.facts(node))) if nodes.is_live(node) else None
        if own and own != fed:
            yield run
            run, made, nbytes, fed = [], set(), 0, own
        # A write stays inside the run only if the run has made its target.
        if _is_leftover(node) and effects.of(node).writes <= made:
            run.append(node)
            made |= effects.storages([node]) - effects.of(node).reads
            operands = map(example, node.all_input_nodes)
            nbytes += sum(each.nbytes for each in operands if isinstance(each, nn.Parameter))
            if nbytes < MAX_PARAMETER_BYTES:
                continue
            yield run
        else:
            yield from (run, [node])
        run, made, nbytes = [], set(), 0


def _is_leftover(node: Node) -> bool:
    """Convolutions stay cuDNN's, and random draws stay eager so that they give stock's numbers.

    Many functions draw inside, as attention does, so only those that replay knows are trusted.
    """
    return (
        node.op.startswith("call_")
        and operators.is_torch_call(node)
        and operators.is_capturable(node)
        and not (effects.has_hidden_effects(node) or operators.draws(node))
        and not nodes.match(node, ops.Convolution)
        and bool(nodes.yields_tensors(node) or nodes.match(node, ops.Metadata))
    )


def _launches_kernel(node: Node) -> bool:
    own = effects.of(node) if nodes.is_live(node) else nodes.Effects()
    return own.computes_tensors and bool(own.writes or not own.exposes)


def _on_plain_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """A CUDA graph's capture passes tensors for parameters, and must not fail a guard on that."""

    def run(*inputs: Any) -> Any:
        return function(*[x.view_as(x) if isinstance(x, nn.Parameter) else x for x in inputs])

    return run
