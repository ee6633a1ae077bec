"""Every cuDNN graph is valid. An H100's description stands in for the GPU."""

from pathlib import Path

import pytest
import torch

from cudnnfuse._ir import nodes
from cudnnfuse._ir.activations import ROWS, X, parse_activation
from cudnnfuse._planning.backends import backend_of
from cudnnfuse._runtime import Refusal
from cudnnfuse._runtime.cudnn import engines, frontend
from cudnnfuse._runtime.cudnn.builder import uid_of
from tests.ops.problems import DIRECTIONS, every_fusion, every_stage, problem

cudnn = pytest.importorskip("cudnn")


def validated(problem):
    h100 = cudnn.create_device_properties(Path(__file__).with_name("h100.json").read_text())
    return engines.operation_graph(
        backend_of(problem, "cudnn").graph(problem), device_property=h100, sm_version=90
    )


def lacks_a_node(name):
    if name not in ROWS or (applied := parse_activation(name)(X)).op.cudnn or not applied.args:
        return False
    formula = applied.definition if applied.op.definition else applied
    return any(node.op.name in ("fast_div", "expm1", "log1p") for node in nodes(formula))


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_graph_validates(dtype, channels_last):
    for each in [*every_fusion(), *every_stage()]:
        if each.op != "bn_finalize":
            each = each.replace(dtype=dtype, channels_last=channels_last)
        if lacks_a_node(each.pattern.rpartition("+")[2]):
            with pytest.raises(Refusal, match=r"no node for (fast_div|expm1|log1p)"):
                validated(each)
            continue
        graph = validated(each)
        real = [tensor for tensor in graph.tensors.values() if not tensor.is_virtual]
        assert all(tensor.uid > 2**32 for tensor in real), f"{each} has a tensor with no name"


@pytest.mark.parametrize("shape", [(37, 24), (5, 8, 33), (3, 16, 2, 5, 4)], ids=str)
def test_other_ranks_become_four_dimensions(shape):
    input = validated(problem(shape=shape)).find_tensor(uid_of("input0"))
    assert len(input.dim) == 4 and list(input.dim[:2]) == list(shape[:2])
    assert torch.Size(input.dim).numel() == torch.Size(shape).numel()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("residual", [None, "plain"])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
def test_instance_norm_graphs_validate(direction, channels_last, residual, activation):
    fusion = {"residual": residual, "activation": parse_activation(activation), "num_groups": 16}
    each = problem("norm", direction, (3, 16, 2, 5, 4), channels_last=channels_last, **fusion)
    graph = validated(each)
    assert all(tensor.uid > 2**32 for tensor in graph.tensors.values() if not tensor.is_virtual)
    for name in ("mean0", "invstd0"):
        statistic = graph.find_tensor(uid_of(name))
        assert (list(statistic.dim), list(statistic.stride[:2])) == ([3, 16, 1, 1], [16, 1])


@pytest.mark.parametrize("fields", [{"num_groups": 8}, {"num_groups": 64, "sample_affine": True}])
def test_cudnn_is_not_asked_for_a_group_norm(fields):
    with pytest.raises(Refusal, match=r"group norm|for each sample"):
        validated(problem(**fields))


def test_scale_and_bias_stay_fp32():
    graph = validated(problem(dtype=torch.float16, source="running"))
    for name in ("scale0", "bias0", "mean0"):
        assert graph.find_tensor(uid_of(name)).data_type == cudnn.data_type.FLOAT


def test_a_refusal_gives_the_telling_reason():
    text = "No valid engine\nReason: finalize_internal()\nReason: C % 8 != 0; more\n"
    with pytest.raises(Refusal, match=r"^CUDNN_STATUS_NOT_SUPPORTED: C % 8 != 0$") as caught:
        frontend.raise_if_refusal(cudnn.cudnnGraphNotSupportedError(text))
    assert not caught.value.about_machine


def test_a_missing_prerequisite_is_about_the_machine():
    error = RuntimeError("CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING")
    with pytest.raises(Refusal) as caught:
        frontend.raise_if_refusal(error)
    assert caught.value.about_machine


def test_other_failures_are_no_refusal():
    assert frontend.raise_if_refusal(RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")) is None
