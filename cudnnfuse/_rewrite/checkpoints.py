"""Makes Dynamo's checkpoint nodes real again.

They are markers for a compiler. Run as they are, they lose the random state, and they save every
operand, so a counter that the block increments trips autograd's version check.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .._planning import current_settings, with_changing_sizes
from .dynamo import checkpoint_body, checkpoint_context_fn, example, is_checkpoint
from .ir import effects
from .replay import operators


def with_bodies(module: GraphModule) -> list[GraphModule]:
    """The module, followed by its checkpointed blocks."""
    bodies = dict.fromkeys(map(checkpoint_body, filter(is_checkpoint, module.graph.nodes)))
    return [module, *(each for body in bodies for each in with_bodies(body))]


def make_real(graph: Graph) -> None:
    """The effects in the checkpointed blocks must have been declared."""
    for node in filter(is_checkpoint, graph.nodes):
        body = checkpoint_body(node).graph
        saved = _saved_operands(body.find_nodes(op="placeholder"))
        node.target, node.args = run_checkpointed, (node.args[0], saved, node.args[1:])
        if not any(map(_may_draw, body.nodes)):  # Saving the generators' states is slow.
            node.update_kwarg("preserve_rng_state", False)


def _may_draw(node: Node) -> bool:
    is_call = node.op.startswith("call_")
    return is_call and (operators.draws(node) or not operators.is_capturable(node))


def _saved_operands(operands: Sequence[Node]) -> tuple[int, ...]:
    """As in stock, the block reads its parameters from the model, and the checkpoint saves none.

    Torch infers the device from the saved tensors, so a block with no other input does save them.
    """
    safe = [at for at, operand in enumerate(operands) if _is_safe_to_save(operand)]
    return tuple([at for at in safe if not isinstance(example(operands[at]), nn.Parameter)] or safe)


def _is_safe_to_save(operand: Node) -> bool:
    """False for the block's buffers, which it may change."""
    value = example(operand)
    return isinstance(value, Tensor) and (
        value.requires_grad or (value.dim() > 1 and effects.is_only_read(operand))
    )


def run_checkpointed(
    body: GraphModule, saved: Sequence[int], operands: Sequence[Any], **options: Any
) -> Any:
    others = [None if index in saved else operand for index, operand in enumerate(operands)]
    # Backward repeats the block outside the region, and must save the same tensors.
    forward = with_changing_sizes(body.forward) if current_settings().sizes_change else body.forward

    def block(*tensors: Tensor) -> Any:
        arguments = list(others)
        for index, tensor in zip(saved, tensors, strict=True):
            arguments[index] = tensor
        return forward(*arguments)

    if context_fn := checkpoint_context_fn(body):
        options["context_fn"] = context_fn
    options["use_reentrant"] = False  # the rest of the graph was captured on that assumption
    return checkpoint(block, *[operands[index] for index in saved], **options)
