"""The ways in which a loop runs backward. Each needs a graph of its own."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch_private import (
    current_backward,
    is_plain_backward,
    is_plain_tensor,
    keeps_graph,
    kernel_settings,
)

Grads = Sequence[Tensor | None]
Strides = tuple[int, ...]


class Request(NamedTuple):
    strides: tuple[Strides | None, ...]  # of each result's gradient, if it has one
    unrequested: frozenset[int]  # the sources whose gradients this backward has no use for
    autocast: torch.dtype | None
    settings: tuple[object, ...]
    is_last: bool  # nothing will read again what it reads

    @classmethod
    def of(cls, grads: Grads, unrequested: frozenset[int], is_last: bool) -> "Request":
        strides = tuple(None if grad is None else grad.stride() for grad in grads)
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        return cls(strides, unrequested, autocast, kernel_settings(), is_last)


class ObservedBackward:
    """Watches the backward of a call that ran as it is, for the next call's capture."""

    def __init__(self, results: Sequence[Any], inputs: Sequence[Any]) -> None:
        handed_back = set(map(id, inputs))
        distinct = {id(x): x for x in results if id(x) not in handed_back}
        outputs = [x for x in distinct.values() if getattr(x, "requires_grad", False)]
        self._count, self._is_usual = len(outputs), True
        self._seen: dict[int, Request] = {}
        self._reached: defaultdict[int, set[int]] = defaultdict(set)  # by each partial backward
        for at, output in enumerate(outputs):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(partial(self._note, at, output.output_nr))

    def _note(self, at: int, position: int, grads: Grads) -> None:
        grad = grads[position]
        if not is_plain_backward():
            self._reached[current_backward()].add(at)
        self._is_usual &= is_plain_backward() and not (keeps_graph() or torch.is_grad_enabled())
        if grad is not None and is_plain_tensor(grad):
            self._seen[at] = Request.of([grad], frozenset(), is_last=True)

    @property
    def skips_results(self) -> bool:
        """True if a backward for chosen inputs had no use for one of the results."""
        return any(len(each) < self._count for each in self._reached.values())

    @property
    def request(self) -> Request | None:
        """If there was one backward, for all gradients, and it freed what forward had saved."""
        if not (self._is_usual and self._seen):
            return None
        seen = map(self._seen.get, range(self._count))
        strides = tuple(each.strides[0] if each else None for each in seen)
        return next(iter(self._seen.values()))._replace(strides=strides)
