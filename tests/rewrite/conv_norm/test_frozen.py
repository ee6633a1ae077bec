"""Norms with fixed statistics, as torch's in eval or written out as arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d

import cudnnfuse
from cudnnfuse._kernels.gemm.epilogue import LOW_PART
from cudnnfuse._ops.conv import rules
from cudnnfuse._ops.conv_norm.passes import ConvNormOp
from cudnnfuse._runtime.store import CacheMiss
from tests.rewrite.conv_norm.mixed import bottlenecks, check, images, randomised, step, units
from tests.rewrite.twins import Twins, patterns, sample

FORWARD = {"conv+bn+relu": 8, "conv+bn+conv+bn+add+relu": 2, "conv+bn+add+relu": 2}

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def along_channels(vector):
    return vector[:, None, None]


def scale_and_shift(x, w, b, mean, var):
    scale = w / (var + 1e-3).sqrt()
    return x * scale.view(1, -1, 1, 1).to(x.dtype) + (b - mean * scale).view(-1, 1, 1).to(x.dtype)


def centred_first(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    return (x - mean) / torch.sqrt(1e-3 + var) * w + b


def with_addcmul(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    scale = torch.rsqrt(var) * w
    return torch.addcmul(b - scale * mean, x, scale)


def with_no_parameters(x, w, b, mean, var):
    return (x - along_channels(mean)) * along_channels((var + 0.1).rsqrt())


def along_the_width(x, w, b, mean, var):
    scale = w * (var + 1e-3).rsqrt()
    return x * scale + (b - mean * scale)


def with_the_wrong_sign(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    scale = w * (var + 1e-3).rsqrt()
    return x * scale + (b + mean * scale)


def with_the_root_itself(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    return (x - mean) * (var + 1e-3).sqrt() * w + b


def with_the_scale_changed(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    scale = w * (var + 1e-3).rsqrt()
    shift = b - mean * scale
    scale.mul_(2)
    return x * scale + shift


def with_the_scale_returned(x, *vectors):
    w, b, mean, var = map(along_channels, vectors)
    scale = w * (var + 1e-3).rsqrt()
    return (x * scale + (b - mean * scale)) * scale.sum()


NORMS = [scale_and_shift, centred_first, with_addcmul, with_no_parameters]
OTHERS = [
    along_the_width,
    with_the_wrong_sign,
    with_the_root_itself,
    with_the_scale_changed,
    with_the_scale_returned,
]


class WrittenOut(FrozenBatchNorm2d):
    def __init__(self, formula):
        super().__init__(8)
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.weight, self.bias, self.running_mean, self.running_var)


@pytest.mark.parametrize("formula", NORMS + OTHERS, ids=lambda formula: formula.__name__)
def test_a_norm_is_known_by_what_it_computes(formula):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), WrittenOut(formula), nn.ReLU(), nn.BatchNorm2d(8))
    plans = Twins(randomised(model)).check(sample((8, 8, 8, 8)))
    assert patterns(plans) == ({"bn": 1, "bn+relu": 1} if formula in NORMS else {"relu+bn": 1})


def library_norm(name):
    if name == "torchvision":
        return FrozenBatchNorm2d
    if name == "timm":
        return pytest.importorskip("timm.layers").FrozenBatchNormAct2d
    return pytest.importorskip("transformers.models.detr.modeling_detr").DetrFrozenBatchNorm2d


@pytest.mark.parametrize("name", ["torchvision", "timm", "transformers"])
def test_the_libraries_frozen_norms(device, name):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, 1, 1), library_norm(name)(16), nn.Conv2d(16, 8, 3))
    pattern = "conv+bn+relu" if name == "timm" else "conv+bn"
    assert units(check(randomised(model), images(device))) == {pattern: 1}


def test_fine_tuning_keeps_fp32_only_where_more_than_convolutions_read(device):
    plans = check(bottlenecks(FrozenBatchNorm2d), images(device, requires_grad=False), steps=2)
    assert units(plans) == FORWARD
    outputs = [plan._problem.outputs for plan in plans if plan.pattern.endswith("bn+add+relu")]
    assert outputs == [(BF16, LOW_PART), (BF16,), (BF16, LOW_PART), (FP32,)]
    assert {plan.op for plan in plans} == {"conv_norm_act"}
    assert [plan._problem.factor for plan in plans].count(2) == 1  # the second stage's shortcut


def test_a_residual_in_halves_is_made_whole_for_a_unit_without_plans(device, monkeypatch):
    def prepare(op):
        if op.problem.residual == LOW_PART:
            raise CacheMiss("not stored")

    monkeypatch.setattr(ConvNormOp, "prepare", prepare)
    with pytest.warns(UserWarning, match="run apart"):
        plans = check(bottlenecks(FrozenBatchNorm2d), images(device))
    assert units(plans) == {"conv+bn+relu": 8, "conv+bn+conv+bn+add+relu": 2}


def test_fp16_keeps_its_residuals_whole(device):
    model = bottlenecks(FrozenBatchNorm2d).requires_grad_(False)
    plans = check(model, images(device, requires_grad=False), dtype=torch.float16)
    outputs = [plan._problem.outputs for plan in plans if plan.pattern.endswith("bn+add+relu")]
    assert outputs == [(FP16, FP32), (FP16,), (FP16, FP32), (FP32,)]


def test_a_deep_shortcut_is_a_unit_of_its_own(device, monkeypatch):
    monkeypatch.setattr(rules, "MAX_SHORTCUT_K", 16)
    plans = check(bottlenecks(FrozenBatchNorm2d), images(device))
    assert units(plans) == FORWARD | {
        "conv+bn+conv+bn+add+relu": 1,
        "conv+bn": 1,
        "conv+bn+add+relu": 3,
    }


@pytest.mark.parametrize("learning", ["conv3", "downsample", "conv1"])
def test_part_of_a_block_learns(device, learning):
    model = bottlenecks(FrozenBatchNorm2d).requires_grad_(False)
    getattr(model[2], learning).requires_grad_()
    assert units(check(model, images(device, requires_grad=False))) == FORWARD


def test_second_derivatives(device):
    def call(model):
        def with_a_penalty(input):
            output = model(input)
            return output, torch.autograd.grad(output.sin().sum(), input, create_graph=True)[0] * 1

        return with_a_penalty

    assert units(check(bottlenecks(FrozenBatchNorm2d), images(device), call)) == FORWARD


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_replayed(device):
    plans = check(bottlenecks(FrozenBatchNorm2d), images(device), steps=6, replay=True)
    assert units(plans) == FORWARD
    assert all(plan.replayed for plan in plans)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d], ids=lambda x: x.__name__)
def test_inference(device, norm):
    plans = check(
        bottlenecks(norm).eval(), images(device), lambda model: torch.no_grad()(model.__call__)
    )
    assert units(plans) == FORWARD
    assert not any(plan.reserve_bytes for plan in plans)


def test_eval_norms_are_units_unless_they_learn(device):
    model = bottlenecks().eval()
    assert not units(check(model, images(device)))
    model = bottlenecks().eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.requires_grad_(False)
    assert units(check(model, images(device))) == FORWARD


def test_nothing_is_saved_for_a_part_that_needs_no_gradient(device):
    model = bottlenecks(FrozenBatchNorm2d).to(device, memory_format=torch.channels_last)
    model[:3].requires_grad_(False)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, cudnnfuse.record() as plans:
        step(cudnnfuse.fuse(model), images(device, requires_grad=False))
    assert sum(bool(plan.reserve_bytes) for plan in plans if plan.direction == "forward") == 3
    assert [x.shape[1] for x in saved if x.dim() == 4 and x.shape[0] == 8] == [64, 16, 16]


@pytest.mark.parametrize("learns", [False, True])
def test_a_stem_before_a_pool(device, learns):
    stem = nn.Conv2d(8, 8, 3, bias=False), FrozenBatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = randomised(nn.Sequential(*stem, nn.Conv2d(8, 8, 1)))
    model[0].requires_grad_(learns)
    plans = check(model, images(device, requires_grad=False))
    assert plans[0].pattern == "bn+relu+maxpool"
    assert plans[0]._problem.dtype == (torch.float32 if learns else torch.bfloat16)


@pytest.mark.parametrize("channels_last", [False, True])
def test_buffers_may_be_overwritten_before_backward(device, channels_last):
    def call(model):
        def twice(x):
            output = model(x if channels_last else x.contiguous())
            for buffer in model.buffers():
                buffer.mul_(2)
            return output.contiguous()

        return twice

    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), FrozenBatchNorm2d(8), nn.ReLU())
    assert check(randomised(model), images(device), call)


def test_explain_counts_frozen_norms(device):
    model = bottlenecks(FrozenBatchNorm2d).to(device, memory_format=torch.channels_last)
    with torch.autocast(device, torch.bfloat16):
        report = cudnnfuse.explain(model, images(device))
    names = [name for name, module in model.named_modules() if type(module) is FrozenBatchNorm2d]
    assert sorted(row.name for row in report.rows) == sorted(names)
    assert report.fused == 14


def test_a_result_that_others_see_is_fp32(device):
    class Both(nn.Sequential):
        def forward(self, x):
            y = F.relu(self[1](self[0](x)))
            return y, self[2](y)

    model = Both(nn.Conv2d(8, 8, 1, bias=False), FrozenBatchNorm2d(8), nn.Conv2d(8, 8, 1))
    assert check(randomised(model), images(device))[0]._problem.outputs == (FP32,)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, bias=False), FrozenBatchNorm2d(8), nn.ReLU())
            for _ in range(3)
        )
        self.neck = FeaturePyramidNetwork([8] * 3, 16)

    def forward(self, x):
        return self.neck({str(at): (x := level(x)) for at, level in enumerate(self.levels)})


@pytest.mark.parametrize(("side", "laterals"), [(16, 2), (20, 1)])
def test_a_pyramids_laterals_add_the_coarser_level(device, side, laterals):
    options = {"steps": 6, "replay": True} if device == "cuda" else {}
    plans = check(randomised(Pyramid()), images(device, (4, 8, side, side)), **options)
    assert units(plans) == {"conv+bn+relu": 3, "conv+add": laterals}
