"""What the ctypes binding of cuDNN assumes, checked against the installed cuDNN and torch."""

import gc
import mmap
import re
from pathlib import Path

import pytest
import torch

from cudnnfuse._ops.conv import heuristic
from cudnnfuse._runtime.cudnn import convolution, descriptors
from cudnnfuse._runtime.cudnn.descriptors import (
    ATTRIBUTES,
    AttributeType,
    CudnnError,
    DescriptorType,
)

pytestmark = pytest.mark.skipif(not descriptors.version(), reason="needs torch's shared cuDNN")

TORCH = Path(torch.__file__).parent
INPUT, WEIGHT, OUTPUT = (
    ((2, 8, 6, 5), (240, 1, 40, 8)),
    ((16, 8, 3, 3), (72, 1, 24, 8)),
    ((2, 16, 4, 3), (192, 1, 48, 16)),
)


def described(*layouts):
    return convolution.Convolution(torch.float16, layouts, (1, 1), (0, 0), (1, 1))


def test_the_constants_are_those_of_the_header():
    header = TORCH.parent / "nvidia/cudnn/include/cudnn_graph.h"
    if not header.exists():
        pytest.skip("cuDNN was not installed with pip")
    found = re.findall(r"\bCUDNN_(\w+)(?: +CUDNN_DEPRECATED_ENUM)? *= *(\d+)", header.read_text())
    own = {
        **{f"BACKEND_{each.name}_DESCRIPTOR": each for each in DescriptorType},
        **{f"TYPE_{each.name}": each for each in AttributeType},
        **{f"NUMERICAL_NOTE_{each.name}": each for each in convolution.NumericalNote},
        **{f"ATTR_{name}": each.number for name, each in ATTRIBUTES.items()},
        "DATA_FLOAT": convolution.DATA_TYPES[torch.float32],
        "DATA_HALF": convolution.DATA_TYPES[torch.float16],
        "DATA_BFLOAT16": convolution.DATA_TYPES[torch.bfloat16],
        "CROSS_CORRELATION": convolution._CROSS_CORRELATION,
        "HEUR_MODE_INSTANT": convolution._HEUR_MODE_INSTANT,
    }
    assert {name: int(value) for name, value in found if name in own} == own


def test_every_engine_that_torch_bars_is_left_to_it():
    patterns = {b"Fwd": "fprop", b"BwdData": "dgrad", b"BwdFilter": "wgrad"}
    rule = rb'"rule_id" *: "(\w+)",\s*"operation" *: "Conv(\w+)",\s*"engine" *: (\d+)'
    with (TORCH / "lib/libtorch_cuda.so").open("rb") as file:
        rules = re.findall(rule, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    assert rules or torch.__version__ < "2.10"
    for name, operation, engine in rules:
        errata = convolution.PASSES[patterns[operation]].errata
        assert errata[int(engine)] == (12 if name.startswith(b"sm120") else None)


@pytest.mark.parametrize("pattern", convolution.PASSES)
def test_each_descriptor_of_a_pass_is_destroyed_once(pattern, monkeypatch):
    api, destroyed = descriptors.library(), []
    destroy = api.destroy
    gc.collect()
    monkeypatch.setattr(api, "destroy", lambda each: destroyed.append((each, destroy(each))))
    owner = described(INPUT, WEIGHT, OUTPUT)
    operation = owner.operation(pattern)
    assert not destroyed
    del owner
    assert len(set(destroyed)) == len(destroyed) == 5 and destroyed[0] == (operation, 0)


def test_a_status_becomes_an_error():
    with pytest.raises(CudnnError, match="CUDNN_STATUS_BAD_PARAM"):
        described(OUTPUT, WEIGHT, INPUT).operation("fprop")


@pytest.mark.parametrize("cause", [None, "version", "Turing", *heuristic._TORCH_VARIABLES])
def test_torch_chooses_where_its_choice_is_unknown(cause, monkeypatch):
    version = convolution.NEWEST_VERSION + (cause == "version")
    monkeypatch.setattr(descriptors, "version", lambda: version)
    capability = (7, 5) if cause == "Turing" else (8, 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    if cause in heuristic._TORCH_VARIABLES:
        monkeypatch.setenv(cause, "1")
    assert heuristic._is_available.__wrapped__(torch.device("cuda", 0)) == (cause is None)
