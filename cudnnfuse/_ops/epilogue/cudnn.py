"""The epilogue as nodes of a cuDNN graph. They use the names "output", "mask" and "grad"."""

from collections.abc import Callable

import torch

from ... import _ir
from ..._ir import cudnn as pointwise
from ..._ir.activations import X
from ..._runtime import Refusal
from ..._runtime.cudnn.builder import Builder, Node
from .description import Epilogue, Gate

_GRAD, _MASK, _OUTPUT = map(_ir.symbol, ("grad", "mask", "output"))


class EpilogueNodes:
    def __init__(self, epilogue: Epilogue, gate: Gate) -> None:
        activation = epilogue.activation
        if epilogue.pool:
            raise Refusal("its batch-norm graphs cannot end in a max-pool")
        if epilogue.has_steps:
            raise Refusal("its batch-norm graphs take no scale for each sample, late add or PReLU")
        self._activation, self._gate, self.selects = activation, gate, activation.row.selects
        self._passes = activation.row.passes and activation.row.passes(X)
        if self.selects and activation.row.output_passes:
            self._passes = _OUTPUT > 0  # cuDNN's fused pattern compares the output
        forms = activation(X), activation.backward(_GRAD, X), activation.masked(_GRAD, _MASK)
        self.constants = pointwise.constants(*forms, self._passes or X)

    def forward(self, b: Builder, value: Node, dtype: torch.dtype | None = None) -> Node:
        output = pointwise.add_nodes(b, self._activation(X), {X: value})
        b.tensor_result("output", output, dtype)
        if self._gate == "mask" and self._passes:
            mask = pointwise.add_nodes(b, self._passes, {X: value, _OUTPUT: output})
            b.tensor_result("mask", mask, b.cudnn.data_type.BOOLEAN)
        return output

    def gradient(self, b: Builder, value: Callable[[], Node], feeds_batch_norm: bool) -> Node:
        """The gradient behind the activation. `value` computes what the activation saw."""
        g, grad = b.graph, b.tensor("grad")
        if self._gate == "open":
            return grad
        if self._gate == "mask":
            mask = b.tensor("mask", b.cudnn.data_type.BOOLEAN)
            if not self.selects:
                gated = pointwise.add_nodes(
                    b, self._activation.masked(_GRAD, _MASK), {_GRAD: grad, _MASK: mask}
                )
            elif feeds_batch_norm:
                gated = g.mul(grad, mask)  # here, and only here, inf at a closed gate gives 0
            else:
                gated = g.relu_backward(grad, g.identity(mask))
        else:
            seen = b.tensor("output") if self._gate == "output" else value()
            gated = pointwise.add_nodes(
                b, self._activation.backward(_GRAD, X), {_GRAD: grad, X: seen}
            )
        if self.selects:
            gated.set_data_type(b.problem.dtype)  # exact, and what the fused pattern asks for
        return gated
