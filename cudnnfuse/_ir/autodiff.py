"""Gradients of expressions, as expressions."""

import inspect
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from .expr import Expr, Operator, constant, nodes, substitute, symbol
from .operators import add, where


def _argument_gradients(node: Expr, grad: Expr) -> Sequence[Expr | None]:
    if node.op.gradient is None:  # a comparison
        return [None] * len(node.args)
    return node.op.gradient(grad, *node.args, *node.settings)


def gradients(root: Expr, grad: Expr, inputs: Sequence[Expr]) -> list[Expr]:
    """Reverse mode: each input's gradient, given the root's. An input may be any node of the tree.

    Nothing is summed over a broadcast. That is left to the kernel skeleton.
    """
    found = {root: grad}
    for node in reversed(nodes(root, leaves=inputs)):
        if node in found and node not in inputs:
            for arg, own in zip(node.args, _argument_gradients(node, found[node]), strict=True):
                if own is not None:
                    found[arg] = found[arg] + own if arg in found else own
    return [found.get(each, constant(0)) for each in inputs]


def _tangent(root: Expr, input: Expr, seed: Expr) -> Expr:
    """Forward mode, which gives the same gradient for a pointwise function.

    It selects after it has multiplied, so an overflow on the unused side of a `where` is harmless.
    """
    found = {input: seed}
    for node in nodes(root):
        if node.op is where and not found.keys().isdisjoint(node.args):
            condition, *sides = node.args
            found[node] = where(condition, *(found.get(side, 0) for side in sides))
        elif terms := [
            term
            for at, arg in enumerate(node.args)
            if arg in found and (term := _argument_gradients(node, found[arg])[at])
        ]:
            found[node] = reduce(add, terms)
    return found.get(root, constant(0))


def function(
    definition: Callable[..., Expr],
    gradient: Callable[..., Expr] | None = None,
    cudnn: tuple[Any, Any] = (None, None),
) -> Operator:
    """Names a pointwise function, and defines `NAME_backward(grad, *arguments)` beside it.

    Args:
        gradient: that of the first argument, where a form written by hand is cheaper or treats a
            kink or a NaN as torch does. It is derived otherwise.
        cudnn: cuDNN's own nodes for the function and its backward, if it has them.
    """
    name = definition.__name__
    parameters = [symbol(f"{name}.{each}") for each in inspect.signature(definition).parameters]
    seed = symbol(f"{name}.grad")

    def derived(at: int, grad: Expr, *args: Expr) -> Expr:
        generic = _tangent(definition(*parameters), parameters[at], seed)
        return substitute(generic, dict(zip((seed, *parameters), (grad, *args), strict=True)))

    first = gradient or (lambda grad, *args: derived(0, grad, *args))
    backward = Operator(f"{name}_backward", cudnn=cudnn[1], definition=first)

    def rule(grad: Expr, *args: Expr) -> list[Expr]:
        return [backward(grad, *args), *(derived(at, grad, *args) for at in range(1, len(args)))]

    return Operator(name, cudnn=cudnn[0], gradient=rule, definition=definition)
