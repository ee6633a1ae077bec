"""`fuse` and `unfuse`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import Graph

from . import dynamo
from .backend import Options
from .capture.fusion import Fusion, fusion_of
from .ir import nodes, ops
from .replay import is_allowed

Model = TypeVar("Model", bound=nn.Module)


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model must be a Python module, got a TorchScript one")
    if isinstance(model, dynamo.CompiledModule):
        raise TypeError(
            "model must be the original module, got the result of torch.compile; "
            "fuse(model, inductor=True) does both"
        )
    return model


def fuse(
    model: Model, *, inductor: bool = False, group_casts: bool = True, replay: bool | None = None
) -> Model:
    """Make the model run its batch norms, with the adds and activations after them, fused.

    The model is changed in place and returned. It keeps its class, parameters, state-dict keys and
    hooks, and follows later changes to them. Its first call in each mode takes a few seconds, to
    capture the graph. Copies and pickles are stock models: fuse them in turn.

    Args:
        inductor: have Inductor compile the operations that cudnnfuse does not fuse.
        group_casts: cast several convolutions' weights, and convert their layout, in one launch.
        replay: run steady calls as CUDA graphs. None does so where the host is the limit, and True
            wherever it is safe. False uses no CUDA graph, and launches from a recorded list.
    """
    options = Options(inductor, group_casts, replay)
    for name, value in options._asdict().items():
        if not isinstance(value, bool) and not (name == "replay" and value is None):
            choices = "True, False or None" if name == "replay" else "True or False"
            raise TypeError(f"{name} must be {choices}, got {value!r}")
    is_allowed()  # a bad environment is refused before the model is touched
    current = fusion_of(checked_model(model))
    if current is None or current.options != options:
        Fusion(unfuse(model), options)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused is returned as it is."""
    if current := fusion_of(checked_model(model)):
        current.detach()
    return model


class _WithOtherConvolutions(Fusion):
    def __init__(self, model: nn.Module, convolutions: Mapping[Any, Any]) -> None:
        self._convolutions = convolutions
        super().__init__(model, Options(), is_op_by_op=True)

    def inspect(self, graph: Graph) -> None:
        for node in graph.nodes:
            if (op := nodes.match(node, ops.Convolution)) and op.function in self._convolutions:
                nodes.update(node, function=self._convolutions[op.function])


@contextmanager
def fused_for_now(model: Model, convolutions: Mapping[Any, Any]) -> Iterator[Model]:
    """Afterwards the model is as it was, fused or not.

    `convolutions` maps torch's functions to others, which run those that no rule has fused.
    """
    fusion = _WithOtherConvolutions(checked_model(model), convolutions)
    try:
        yield model
    finally:
        fusion.detach()
