"""Makes Dynamo's checkpoint nodes real again.

They are markers for a compiler. Run as they are, they lose the random state, and they save every
operand, so a counter that the block increments trips autograd's version check.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .._planning import current_settings, with_changing_sizes
from . import modes
from .dynamo import checkpoint_body, checkpoint_context_fn, example, is_checkpoint, switches_mode
from .ir import effects
from .replay import operators
from .replay.lists import checkpoints as recorded
from .replay.signature import device_of


def with_bodies(module: GraphModule) -> list[GraphModule]:
    """The module, followed by its checkpointed blocks."""
    bodies = dict.fromkeys(map(checkpoint_body, filter(is_checkpoint, module.graph.nodes)))
    return [module, *(each for body in bodies for each in with_bodies(body))]


def make_real(graph: Graph) -> None:
    """The effects in the checkpointed blocks must have been declared."""
    for node in filter(is_checkpoint, graph.nodes):
        attribute: Any = node.args[0]
        node.target, node.args = _runner(checkpoint_body(node)), node.args[1:]
        if not attribute.users:
            graph.erase_node(attribute)


def _runner(body: GraphModule) -> Callable[..., Any]:
    saved = _saved_operands(body.graph.find_nodes(op="placeholder"))
    may_draw, device = any(map(_may_draw, body.graph.nodes)), device_of(body.graph)
    switches_modes = any(map(switches_mode, body.graph.nodes))

    def run_checkpointed(*operands: Any, preserve_rng_state: bool = True, **options: Any) -> Any:
        # Backward repeats the block outside the region, and must save the same tensors.
        sizes_change = current_settings().sizes_change
        block = with_changing_sizes(body.forward) if sizes_change else body.forward
        if switches_modes:  # A recomputation ends early by raising an exception.
            block = modes.restoring_on_error(block)
        preserves = preserve_rng_state and may_draw  # Saving the generators' states is slow.
        if recorded.is_recording():
            return recorded.run(block, operands, device if preserves else None)
        if context_fn := checkpoint_context_fn(body):
            options["context_fn"] = context_fn
        return _in_torch(block, operands, saved, preserve_rng_state=preserves, **options)

    return run_checkpointed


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


def _in_torch(
    block: Callable[..., Any], operands: Sequence[Any], saved: Sequence[int], **options: Any
) -> Any:
    others = [None if index in saved else operand for index, operand in enumerate(operands)]

    def of_saved(*tensors: Tensor) -> Any:
        arguments = list(others)
        for index, tensor in zip(saved, tensors, strict=True):
            arguments[index] = tensor
        return block(*arguments)

    options["use_reentrant"] = False  # the rest of the graph was captured on that assumption
    return checkpoint(of_saved, *[operands[index] for index in saved], **options)
