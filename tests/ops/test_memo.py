"""A remembered finding holds only for tensors that a plan could not tell apart."""

import pytest
import torch

from cudnnfuse._ops.common.memo import Memo


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "dtype": torch.Tensor.double,
    "sizes": lambda x: x[:3],
    "strides": torch.Tensor.t,
    "rank": lambda x: x[None],
    "device": lambda x: x.to("meta"),
    "class": lambda x: x.as_subclass(Subclass),
    "implicit zeros": lambda x: torch._efficientzerotensor(x.shape),
    "absence": lambda x: None,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_is_a_miss(change):
    memo, x = Memo(), torch.ones(4, 4)
    memo.put("key", [x], [x], "found")
    assert memo.get("key", [torch.zeros(4, 4)], [x]) == "found"
    assert memo.get("key", [change(x)], [x]) is memo.get("key", [x], [change(x)]) is None


def test_alignment_counts_for_data_alone():
    memo, x, shifted = Memo(), torch.ones(4), torch.ones(5)[1:]
    memo.put("key", [x], [x], 16)
    assert (memo.get("key", [x], [shifted]), memo.get("key", [shifted], [x])) == (16, None)
    memo.put("key", [shifted], [x], 4)
    assert (memo.get("key", [x], [x]), memo.get("key", [shifted], [x])) == (16, 4)


def test_a_tracer_never_gets_a_hit():
    memo, x, found = Memo(), torch.ones(4), []
    memo.put("key", [x], [], "found")
    torch.jit.trace(lambda x: found.append(memo.get("key", [x], [])) or x, x, check_trace=False)
    assert found == [None]
