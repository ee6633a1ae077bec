"""Joins the user's autograd graph to the one that an instance keeps."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._autograd import history
from ..._torch_private import (
    direct_apply,
    has_dispatch_mode,
    has_gradient_hooks,
    is_plain_tensor,
    keeps_graph,
)
from .. import dynamo
from .recorded import RecordedCall
from .requests import Grads, Request
from .saved_forward import FREED, SavedForward


class Link(Protocol):
    def backward(self, grads: Grads, unrequested: frozenset[int]) -> Grads: ...


class Replay(torch.autograd.Function):
    """Its outputs are the given copies, and the link differentiates them."""

    @staticmethod
    def forward(ctx: Any, link: Link, values: list[Tensor], *inputs: Tensor) -> Any:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        unrequested = frozenset(at - 2 for at in history.unrequested_inputs(ctx))
        if all(grad is None for grad in grads) or len(unrequested) == len(ctx.needs_input_grad) - 2:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.link.backward(grads, unrequested)


_apply = direct_apply(Replay)


def would_be_noticed(instance: RecordedCall, inputs: Sequence[Any]) -> bool:
    """True if replay would reach a hook or a node in backward that stock would not.

    Backward from one output passes an undefined gradient to inputs that only the others depend on.
    """
    if instance.has_node_per_output or not instance.uneven:
        return False
    if dynamo.is_under_static_ddp():
        return True
    others = map(inputs.__getitem__, instance.uneven)
    suspects = [x for x in others if x.grad_fn is not None or has_gradient_hooks(x)]
    if not suspects:
        return False
    reached_anyway = {inputs[at].grad_fn for at in instance.shared_sources} - {None}
    return any(_is_observed(each, reached_anyway) for each in suspects)


def _is_observed(tensor: Tensor, harmless: set[Any]) -> bool:
    """True if passing an undefined gradient to this input could have a visible effect.

    A hook would fire, and an ordinary node would free its saved tensors. An earlier replayed
    segment only passes the undefined gradient on, so its own inputs decide.
    """
    node = tensor.grad_fn
    if has_gradient_hooks(tensor):
        return True
    if node is None or node in harmless:
        return False
    if not isinstance(call := getattr(node, "link", None), ReplayedCall):
        return True
    harmless.add(node)  # so that it is looked at once
    return any(_is_observed(source, harmless) for source in call.sources)


def connected(
    instance: RecordedCall,
    inputs: Sequence[Any],
    results: list[Any],
    forward: SavedForward | None,
    node_per_output: bool = False,
) -> list[Any]:
    """The results, with their history. `forward` is None if none of them needs a gradient.

    With `node_per_output`, each result has a node of its own even if the instance's usually do not.
    """
    for at, source in instance.handed_back.items():
        results[at] = inputs[source]
    if forward:
        sources = [inputs[at] for at in instance.sources]
        call = ReplayedCall(forward, sources)
        if node_per_output or instance.has_node_per_output:
            outputs = [
                _apply(OneOutput(call, instance, n), [results[at]], *(sources[i] for i in related))[
                    0
                ]
                for n, (at, related) in enumerate(zip(instance.live, instance.related, strict=True))
            ]
        else:
            outputs = _apply(call, [results[at] for at in instance.live], *sources)
        for at, output in zip(instance.live, outputs, strict=True):
            results[at] = output
    for at, first in instance.repeats.items():
        results[at] = results[first]
    return results


class ReplayedCall:
    """One replayed forward, from then until its last backward."""

    def __init__(self, forward: SavedForward, sources: list[Tensor]) -> None:
        self._held: tuple[SavedForward, list[Tensor]] | None = forward, sources
        self._spent: set[int] = set()
        self._has_derivative = False  # A second derivative's backward may come after any other.

    @property
    def sources(self) -> list[Tensor]:
        return self._held[1] if self._held else []

    def backward(self, grads: Grads, unrequested: frozenset[int], may_free: bool = True) -> Grads:
        given = [at for at, grad in enumerate(grads) if grad is not None]
        if self._held is None or not self._spent.isdisjoint(given):
            raise RuntimeError(FREED)
        forward, sources = self._held
        instance, found = forward.instance, None
        # With `inputs=`, stock keeps the saved tensors of the nodes that it skips.
        is_freeing = may_free and not keeps_graph()
        frees = is_freeing and not unrequested
        if torch.is_grad_enabled():
            self._has_derivative = True
            found = Derivative(instance.outputs, instance.leaves, sources, forward).of(
                grads, unrequested
            )
        elif _is_ordinary(grads):
            is_last = (is_freeing if forward.frees_in_parts else frees) and not self._has_derivative
            found = forward.replay_backward(Request.of(grads, unrequested, is_last), grads)
        if found is None:
            found, _ = forward.differentiate(instance.outputs, instance.leaves, grads, unrequested)
        if frees:
            self._spent.update(*(instance.freed_with[at] for at in given))
            if len(self._spent) == len(grads):
                self._held = None
        return found


class OneOutput:
    """Links one output to the sources that it depends on, and to no others.

    If all outputs shared a node, autograd would assume that each depends on every source. A
    backward for one head's weights would then run through the other heads' losses too.
    """

    def __init__(self, call: ReplayedCall, instance: RecordedCall, position: int) -> None:
        self._call, self._position, self._related = call, position, instance.related[position]
        self._outputs, self._sources = len(instance.live), frozenset(range(len(instance.sources)))

    def backward(self, grads: Grads, unrequested: frozenset[int]) -> Grads:
        own = [grads[0] if at == self._position else None for at in range(self._outputs)]
        asked = {source for at, source in enumerate(self._related) if at not in unrequested}
        found = self._call.backward(own, self._sources - asked, may_free=False)
        return [found[source] for source in self._related]


def _is_ordinary(grads: Grads) -> bool:
    return (
        all(grad is None or is_plain_tensor(grad) for grad in grads)
        and not (has_dispatch_mode() or torch.is_anomaly_enabled())
        and not torch.cuda.is_current_stream_capturing()
    )


class Derivative:
    """`outputs` as a function of `leaves`, which stand for the user's `sources`."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
        sources: Sequence[Tensor],
        forward: SavedForward,
    ) -> None:
        self._held: Any = outputs, leaves, sources, forward

    def of(self, grads: Grads, unrequested: frozenset[int]) -> Grads:
        """The gradients, which can be differentiated again."""
        outputs, leaves, sources, forward = self._held
        seeds = [
            grad if grad is None else grad.detach().requires_grad_(grad.requires_grad)
            for grad in grads
        ]
        copies, found = forward.differentiate(
            outputs, leaves, seeds, unrequested, create_graph=True
        )
        results: list[Any] = copies
        live = {
            at: grad for at, grad in enumerate(found) if grad is not None and grad.requires_grad
        }
        varying: Any = [
            (s, g) for s, g in zip(seeds, grads, strict=True) if s is not None and s.requires_grad
        ]
        leaves = [*leaves, *(seed for seed, _ in varying)]
        sources = [*sources, *(grad for _, grad in varying)]
        if live:
            link = Derivative(list(live.values()), leaves, sources, forward)
            for at, output in zip(
                live, _apply(link, [results[at] for at in live], *sources), strict=True
            ):
                results[at] = output
        return results

    def backward(self, grads: Grads, unrequested: frozenset[int]) -> Grads:
        if self._held is None:
            raise RuntimeError(FREED)
        outputs, leaves, _, forward = self._held
        found: Grads
        if torch.is_grad_enabled():
            found = self.of(grads, unrequested)
        else:
            found, _ = forward.differentiate(outputs, leaves, grads, unrequested)
        if not (unrequested or keeps_graph()):
            self._held = None
        return found
