"""The epilogue as nodes of a cuDNN graph. They use the names "output", "mask" and "grad"."""

from collections.abc import Callable

import torch

from ..._runtime import Refusal
from ..._runtime.cudnn.builder import Builder, Node
from .activations import CONSTANTS
from .description import Epilogue, Gate


class EpilogueNodes:
    def __init__(self, epilogue: Epilogue, gate: Gate) -> None:
        activation = epilogue.activation
        if epilogue.pool:
            raise Refusal("its batch-norm graphs cannot end in a max-pool")
        if epilogue.has_steps:
            raise Refusal("its batch-norm graphs take no scale for each sample, late add or PReLU")
        if activation.row.nodes is None:
            raise Refusal(f"it has no node for {activation.name}")
        self._nodes, self._slope, self._gate = activation.row.nodes, activation.slope, gate
        self.selects = activation.row.selects
        self.constants = {**CONSTANTS, "slope": activation.slope}

    def forward(self, b: Builder, value: Node, dtype: torch.dtype | None = None) -> Node:
        output = self._nodes.apply(b, value, self._slope)
        b.tensor_result("output", output, dtype)
        if self._gate == "mask" and self._nodes.passes:
            b.tensor_result("mask", self._nodes.passes(b, value, output), b.cudnn.data_type.BOOLEAN)
        return output

    def gradient(self, b: Builder, value: Callable[[], Node], feeds_batch_norm: bool) -> Node:
        """The gradient behind the activation. `value` computes what the activation saw."""
        g, grad = b.graph, b.tensor("grad")
        if self._gate == "open":
            return grad
        if self._gate == "mask":
            mask = b.tensor("mask", b.cudnn.data_type.BOOLEAN)
            if not self.selects:
                gated = g.binary_select(grad, g.mul(grad, b.scalar("slope")), mask)
            elif feeds_batch_norm:
                gated = g.mul(grad, mask)  # here, and only here, inf at a closed gate gives 0
            else:
                gated = g.relu_backward(grad, g.identity(mask))
        else:
            seen = b.tensor("output") if self._gate == "output" else value()
            gated = self._nodes.gradient(b, grad, seen, self._slope)
        if self.selects:
            gated.set_data_type(b.problem.dtype)  # exact, and what the fused pattern asks for
        return gated
