"""Which checkpoints Dynamo may trace, and in what form. Dynamo's names are private.

Dynamo takes every checkpoint for a non-reentrant one. A reentrant one is an autograd Function, so
it passes gradients only between its own tensor arguments and its own tensor results.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo import variables
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


def is_reentrant(function: Any, kwargs: Mapping[str, Any]) -> bool:
    """For Dynamo's variables of a call. Without gradients, the two kinds are alike."""
    if vars(function).get("value") is not torch.ops.higher_order.tag_activation_checkpoint:
        return False
    given = kwargs.get("use_reentrant")
    return torch.is_grad_enabled() and not (given and given.as_python_constant() is False)


def objection_to_reentrant(args: Sequence[Any], result: Any) -> str | None:
    """Why stock would give fewer gradients than the traced call."""
    if not any(isinstance(x, variables.TensorVariable) and x.requires_grad for x in args):
        return "a reentrant checkpoint whose arguments need no gradient"
    results = result.items if isinstance(result, variables.TupleVariable) else [result]
    if not all(isinstance(x, variables.TensorVariable) or x.is_python_constant() for x in results):
        return "a reentrant checkpoint whose results are in a list or a dict"
    return None


def traceable(function: Any) -> Any:
    """The variable to call in place of this one. Dynamo would not enter `checkpoint_sequential`."""
    if vars(function).get("value") is checkpoint_sequential:
        return variables.UserFunctionVariable(_in_sequence)  # type: ignore[arg-type]
    return function


def _in_sequence(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """A call that does not fit this signature ends the graph, and gets torch's warning or error."""
    layers = list(functions.children() if isinstance(functions, nn.Sequential) else functions)
    length = len(layers) // segments
    last = length * (segments - 1)  # The last segment takes the remainder, and has no checkpoint.
    for first in range(0, last, length):
        block = partial(_chain, layers[first : first + length])
        input = checkpoint(
            block, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state
        )
    return _chain(layers[last:], input)


def _chain(layers: Iterable[Callable[[Any], Any]], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input
