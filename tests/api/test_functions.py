"""batch_norm_act, apply_bn and BatchNormAct on operands of every kind."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cudnnfuse
from tests.api.operands import adds, buffers_of, formats, modes, norm, routes, sample, samples
from tests.api.reference import (
    Reference,
    assert_close,
    assert_same_bits,
    check_layer,
    through_batch_norm_act,
    through_module,
    wide,
)


@adds
@modes
@pytest.mark.parametrize("call", [through_batch_norm_act, through_module])
def test_one_plan_runs_each_way(target, call, training, add):
    bn = norm(target, training=training, momentum=0.3, eps=0.01)
    plans = check_layer(target, [bn], samples(target, 1 + add), call=call)
    assert routes(plans) == [("batch_norm_act", "forward"), ("batch_norm_act", "backward")]
    assert {plan.pattern for plan in plans} == {"bn+add+relu" if add else "bn+relu"}


def test_defaults_are_eval_mode_and_relu(target):
    bn, input = norm(target, training=False, affine=False), sample(target)
    reference = Reference([bn], [input])
    with cudnnfuse.record() as plans:
        output = cudnnfuse.batch_norm_act(input, bn.running_mean, bn.running_var)
    target.assert_ran(plans)
    reference.assert_output(output)
    reference.assert_buffers([bn])


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.Hardswish(), nn.Identity()], ids=str
)
def test_activations_as_modules(target, activation):
    check_layer(target, [norm(target)], [sample(target)], activation, call=through_module)


def test_mode_and_settings_are_read_at_each_call(target):
    bn = norm(target)
    for name, value in [("eps", 0.5), ("momentum", 1.0), ("training", False), ("training", True)]:
        setattr(bn, name, value)
        check_layer(target, [bn], [sample(target)])


@modes
@pytest.mark.parametrize("absent", ["weight", "bias", "weight and bias", "buffers"])
def test_absent_operands(target, absent, training):
    bn = norm(target, training=training, track_running_stats=absent != "buffers")
    for name in {"weight", "bias"} & {*absent.split()}:
        setattr(bn, name, None)
    check_layer(target, [bn], samples(target, 2))
    check_layer(target, [bn], samples(target, 1), call=through_batch_norm_act)


def test_buffers_rest_once_tracking_is_switched_off(target):
    bn = norm(target)
    bn.track_running_stats = False
    before = buffers_of(bn)
    check_layer(target, [bn], [sample(target)])
    assert_same_bits(buffers_of(bn), before)


@modes
@pytest.mark.parametrize("wanted", range(4), ids=["input", "residual", "weight", "bias"])
def test_one_operand_alone_needs_a_gradient(target, wanted, training):
    bn, tensors = norm(target, training=training), samples(target, 2)
    for index, operand in enumerate([*tensors, bn.weight, bn.bias]):
        operand.requires_grad_(index == wanted)
    check_layer(target, [bn], tensors)


@modes
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_autograd(target, context, training):
    bn, tensors = norm(target, training=training), samples(target, 2)
    reference = Reference([bn], tensors)
    with context(), cudnnfuse.record() as plans:
        output = cudnnfuse.apply_bn(bn, tensors[0], residual=tensors[1])
    target.assert_ran(plans)
    assert not output.requires_grad
    reference.assert_output(output)
    reference.assert_buffers([bn])


@modes
def test_bf16_parameters_with_fp32_buffers(target, training):
    bn = norm(target, training=training)
    bn.weight, bn.bias = (nn.Parameter(p.detach().bfloat16()) for p in (bn.weight, bn.bias))
    check_layer(target, [bn], samples(target, 2))


@modes
@pytest.mark.parametrize("momentum", [0.1, None])
def test_half_module(target, momentum, training):
    bn = norm(target, training=training, momentum=momentum).half()
    check_layer(target, [bn], samples(target, 2, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_keeps_the_inputs_dtype(target, dtype):
    def under_autocast(norms, tensors, activation):
        with torch.autocast(target.device, torch.bfloat16):
            return through_module(norms, tensors, activation)

    check_layer(target, [norm(target)], samples(target, 2, dtype=dtype), call=under_autocast)


@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.half)])
def test_residual_of_another_dtype(target, dtypes):
    check_layer(target, [norm(target)], [sample(target, dtype=dtype) for dtype in dtypes])


@formats
@modes
def test_fp64_runs_on_torch_in_fp64(target, training, channels_last):
    tensors = samples(target, 2, dtype=torch.float64, channels_last=channels_last)
    check_layer(target, [norm(target, training=training).double()], tensors)


def test_the_input_is_its_own_residual(target):
    input = sample(target, dtype=torch.float32)
    check_layer(target, [norm(target)], [input, input])


def test_sync_batch_norm_without_a_process_group(target):
    bn = nn.SyncBatchNorm.convert_sync_batchnorm(norm(target))
    assert len(check_layer(target, [bn], samples(target, 2))) == 2


class Doubling(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input) * 2


def with_own_forward(bn):
    bn.__class__ = Doubling


def with_forward_hook(bn):
    bn.register_forward_hook(lambda module, inputs, output: output + 1)


def with_pre_hook(bn):
    bn.register_forward_pre_hook(lambda module, inputs: inputs[0].abs())


def with_instance_forward(bn):
    bn.forward = torch.tanh


@pytest.mark.parametrize("branch", [0, 1], ids=["bn", "residual_bn"])
@pytest.mark.parametrize(
    "customise", [with_own_forward, with_forward_hook, with_pre_hook, with_instance_forward]
)
def test_a_customised_norm_is_called_as_it_is(target, customise, branch):
    norms, tensors = [norm(target), norm(target)], samples(target, 2, dtype=torch.float32)
    customise(norms[branch])
    twins = [copy.deepcopy(bn).to("cpu", torch.float64) for bn in norms]
    value = twins[0](wide(tensors[0])) + twins[1](wide(tensors[1]))
    with cudnnfuse.record() as plans:
        output = cudnnfuse.apply_bn(norms[0], tensors[0], residual=tensors[1], residual_bn=norms[1])
    target.assert_ran(plans)
    assert len(plans) == 1  # the other norm
    assert_close(output, value.relu())
    for bn, twin in zip(norms, twins, strict=True):
        assert_close(bn.running_var, twin.running_var)
        assert bn.num_batches_tracked.item() == twin.num_batches_tracked.item()


def test_an_activations_hook_runs(target):
    activation, seen = nn.ReLU(), []
    activation.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    check_layer(target, [norm(target)], [sample(target)], activation)
    assert seen == [torch.float64, torch.bfloat16]  # the reference's call, then the fused one


def test_the_module_keeps_its_activation_through_conversion_and_pickling(target):
    module = cudnnfuse.BatchNormAct(norm(target), "silu")
    module = pickle.loads(pickle.dumps(nn.SyncBatchNorm.convert_sync_batchnorm(module)))
    assert isinstance(module.bn, nn.SyncBatchNorm)
    assert list(module.state_dict()) == [f"bn.{key}" for key in module.bn.state_dict()]
    check_layer(
        target, [module.bn], [sample(target)], "silu", call=lambda _, tensors, __: module(*tensors)
    )
