"""The operators that a CUDA graph may hold.

Each of them uses only its operands, memory from torch's allocator and cuBLAS's workspace, forward
and backward. Others may keep memory of their own, as cuFFT's plans do, or wait for the GPU, as most
of `torch.linalg` does. Operators are listed by name, which a function shares with its method.
"""

import operator
from functools import cache

import torch
from torch import Tensor
from torch.fx import Node

from .. import dynamo
from ..ir import effects, nodes, ops
from ..lift import spellings


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DRAWS = _names(
    """
    alpha_dropout bernoulli dropout dropout1d dropout2d dropout3d feature_alpha_dropout
    feature_dropout native_dropout normal rand rand_like randint randint_like randn randn_like
    uniform
    """
)
"""These take random numbers from the generator. See `rng.py`."""

READ_STORAGE = _names("as_strided data_ptr resize resize_as set storage_offset")
"""These read the storage behind a tensor, which differs for its copy."""

# ATen marks most pointwise operators and views as such. These are the rest.
_LISTED = _names(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d lp_pool1d lp_pool2d
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices

    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    addbmm addmm addmv baddbmm bmm dot einsum linear matmul mm mv outer vdot

    batch_norm cosine_similarity group_norm instance_norm layer_norm local_response_norm normalize
    rms_norm weight_norm

    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    logsigmoid mish prelu relu6 selu silu softmax softmin softplus softshrink softsign tanhshrink
    threshold special_erf special_expit

    all amax amin any argmax argmin cumsum linalg_norm linalg_vector_norm logsumexp max mean min
    norm sort std std_mean sum topk var var_mean

    cat channel_shuffle concat concatenate embedding flip fold gather grid_sample hstack
    index_select interpolate meshgrid pad pixel_shuffle pixel_unshuffle repeat roll rot90 scatter
    scatter_add stack tile tril triu unfold upsample vstack

    arange empty empty_like eye fill full full_like linspace new_empty new_full new_ones new_zeros
    ones ones_like zero zeros zeros_like

    absolute bfloat16 bool byte clone copy divide double float floor_divide half int long
    masked_fill multiply negative subtract type type_as

    dim element_size getattr is_contiguous ndimension nelement numel size stride
    get_data_attr foreach_add foreach_copy foreach_mul
    """
)
_ATTENTION_DROPOUT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


def base_name(name: str) -> str:
    """`add`, for `add_`, `__add__` and `add.Tensor`."""
    return name.partition(".")[0].strip("_")


def name_of(node: Node) -> str:
    return base_name(nodes.name(node))


def is_torch_call(node: Node) -> bool:
    """False for the calls that the rewrite puts into a graph."""
    package = getattr(node.target, "__module__", None) or ""
    return not (nodes.match(node, ops.Fused) or package.startswith("cudnnfuse."))


def is_capturable(node: Node) -> bool:
    if nodes.match(node, ops.Fused) or dynamo.is_usage_log(node) or dynamo.switches_mode(node):
        return True
    name = name_of(node)
    if node.op == "call_module" or dynamo.is_foreign_operator(node):
        return False
    if not any(map(nodes.yields_tensors, (node, *node.all_input_nodes))):
        return not effects.has_hidden_effects(node)  # arithmetic on sizes
    if name in ("getitem", "setitem"):
        return _is_plain_index(node.args[1])
    if effects.has_hidden_effects(node) and not name.startswith("foreach_"):
        return False
    if _waits_for_the_gpu(node):
        return False
    if name in _ATTENTION_DROPOUT:
        return not _attention_draws(node, _ATTENTION_DROPOUT[name])
    if node.target in (torch.as_tensor, torch.asarray):
        return isinstance(dynamo.example(node.args[0] if node.args else None), Tensor)
    return is_ordinary(node)


def is_ordinary(node: Node) -> bool:
    """True for one of the operators of this file, whatever its arguments."""
    name = name_of(node)
    is_arithmetic = node.target is getattr(operator, nodes.name(node), None)
    is_listed = name in _LISTED or name in DRAWS or name in _ATTENTION_DROPOUT
    return is_arithmetic or is_listed or _is_pointwise_or_view(name)


def draws(node: Node) -> bool:
    """True if the node takes random numbers from the generator."""
    if node.op not in ("call_function", "call_method") or name_of(node) not in DRAWS:
        return False
    return not ("dropout" in name_of(node) and spellings.is_idle_dropout(node))


@cache
def _is_pointwise_or_view(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name != "pin_memory" else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    tags = {tag for each in overloads for tag in each.tags}
    is_simple = torch.Tag.pointwise in tags or any(each.is_view for each in overloads)
    return is_simple and torch.Tag.nondeterministic_seeded not in tags


def _is_plain_index(index: object) -> bool:
    """A list index is copied from the host, and a mask or a scalar tensor is read back to it."""
    parts = list(map(dynamo.example, index if isinstance(index, tuple) else (index,)))
    return not any(
        isinstance(part, list | tuple)
        or (isinstance(part, Tensor) and (part.dim() == 0 or part.itemsize == 1))
        for part in parts
    )


def _waits_for_the_gpu(node: Node) -> bool:
    """Some of the listed operators synchronise, but only for certain arguments."""
    name = name_of(node)
    if name == "masked_fill":
        return isinstance(dynamo.example(_argument(node, 2, "value")), Tensor)
    if name == "embedding":
        return _argument(node, 3, "max_norm") is not None
    if name == "linalg_norm":  # of a matrix, it may need the singular values
        return _argument(node, 1, "ord") is not None
    return name == "norm" and _argument(node, 1, "p") == "nuc"


def _argument(node: Node, position: int, name: str) -> object:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name)


def _attention_draws(node: Node, position: int) -> bool:
    """With dropout, the attention kernels read the generator state, forward and backward."""
    return _argument(node, position, "dropout_p") not in (None, 0)
