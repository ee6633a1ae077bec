"""Joins the user's autograd graph to the one that a slot keeps."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._torch_private import (
    direct_apply,
    has_dispatch_mode,
    has_gradient_hooks,
    is_plain_tensor,
    keeps_graph,
    version_of,
)
from .. import dynamo
from .requests import Grads, frees_saved_tensors
from .slot import Lease, Slot, copies, differentiate

_FREED = (
    "Trying to backward through the graph a second time, after a replayed region has freed what "
    "its forward saved. Specify retain_graph=True in the earlier backward."
)


class Link(Protocol):
    def backward(self, grads: Grads) -> Grads: ...


class Replay(torch.autograd.Function):
    """Its outputs are the given copies, and the link differentiates them."""

    @staticmethod
    def forward(ctx: Any, link: Link, values: list[Tensor], *inputs: Tensor) -> Any:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.link.backward(grads)


_apply = direct_apply(Replay)


def would_show(slot: Slot, inputs: Sequence[Any]) -> bool:
    """Backward from one output passes "no gradient" to inputs that only the others depend on.

    Stock would not reach those, so nothing may be there to notice.
    """
    for at in slot.uneven:
        node = inputs[at].grad_fn
        if has_gradient_hooks(inputs[at]) or not (node is None or hasattr(node, "link")):
            return True
    return bool(slot.uneven) and dynamo.is_under_static_ddp()


def run(slot: Slot, lease: Lease, inputs: Sequence[Any]) -> list[Any]:
    """Replay forward. The results are the caller's to keep."""
    slot.forward(inputs)
    results = slot.copy_values()
    for at, source in slot.handed_back.items():
        results[at] = inputs[source]
    if slot.live:
        sources = [inputs[at] for at in slot.sources]
        visit = Visit(slot, lease, sources, [inputs[at] for at in slot.saved])
        outputs = _apply(visit, [results[at] for at in slot.live], *sources)
        for at, output in zip(slot.live, outputs, strict=True):
            results[at] = output
    return results


class Visit:
    """One forward's claim on a slot, from then until its last backward."""

    def __init__(
        self, slot: Slot, lease: Lease, sources: list[Tensor], saved: list[Tensor]
    ) -> None:
        self._held: tuple[Slot, Lease, list[Tensor]] | None = slot, lease, sources
        self._saved, self._versions = saved, list(map(version_of, saved))
        self._spent: set[int] = set()
        self._has_derivative = False  # whose backward may come after any other

    def backward(self, grads: Grads) -> Grads:
        asked = [at for at, grad in enumerate(grads) if grad is not None]
        if self._held is None or not self._spent.isdisjoint(asked):
            raise RuntimeError(_FREED)
        slot, lease, sources = self._held
        self._check_versions(slot, asked)
        frees = frees_saved_tensors()
        if torch.is_grad_enabled():
            self._has_derivative = True
            found = Derivative(slot.outputs, slot.leaves, sources, (slot, lease)).of(grads)
        elif self._is_ordinary(slot, grads):
            found = slot.backward(grads, frees and not self._has_derivative)
        else:
            found = copies(differentiate(slot.outputs, slot.leaves, grads))
        if frees:
            self._spent.update(*(slot.freed_with[at] for at in asked))
            if len(self._spent) == len(grads):
                self._held, self._saved = None, []
        return found

    def _check_versions(self, slot: Slot, asked: list[int]) -> None:
        if (versions := list(map(version_of, self._saved))) == self._versions:
            return
        unneeded = set.intersection(*(slot.unrelated[at] for at in asked))
        for at, tensor, now, then in zip(
            slot.saved, self._saved, versions, self._versions, strict=True
        ):
            if now != then and at not in unneeded:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {tuple(tensor.shape)} is at version "
                    f"{now}; expected version {then} instead."
                )

    def _is_ordinary(self, slot: Slot, grads: Grads) -> bool:
        """FSDP, for one, gathers the parameters anew for backward, wherever there is room."""
        return (
            all(grad is None or is_plain_tensor(grad) for grad in grads)
            and list(map(Tensor.data_ptr, self._saved)) == slot.addresses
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
        claim: object,
    ) -> None:
        self._held: Any = outputs, leaves, sources, claim

    def of(self, grads: Grads) -> Grads:
        """The gradients, which can be differentiated again."""
        outputs, leaves, sources, claim = self._held
        seeds = [
            grad if grad is None else grad.detach().requires_grad_(grad.requires_grad)
            for grad in grads
        ]
        found = differentiate(outputs, leaves, seeds, create_graph=True)
        results = copies([grad if grad is None else grad.detach() for grad in found])
        live = {
            at: grad for at, grad in enumerate(found) if grad is not None and grad.requires_grad
        }
        varying: Any = [
            (s, g) for s, g in zip(seeds, grads, strict=True) if s is not None and s.requires_grad
        ]
        leaves = [*leaves, *(seed for seed, _ in varying)]
        sources = [*sources, *(grad for _, grad in varying)]
        if live:
            link = Derivative(list(live.values()), leaves, sources, claim)
            for at, output in zip(
                live, _apply(link, [results[at] for at in live], *sources), strict=True
            ):
                results[at] = output
        return results

    def backward(self, grads: Grads) -> Grads:
        if self._held is None:
            raise RuntimeError(_FREED)
        found = (
            self.of(grads)
            if torch.is_grad_enabled()
            else copies(differentiate(self._held[0], self._held[1], grads))
        )
        if not keeps_graph():
            self._held = None
        return found
