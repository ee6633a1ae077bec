"""Both GEMMs read images of any strides in place, with TMA wherever it can describe them."""

import pytest
import torch

from cudnnfuse._kernels.gemm.epilogue import ACCUMULATOR, GemmEpilogue, Operand
from cudnnfuse._kernels.gemm.gemm import Gemm, GemmLauncher
from cudnnfuse._kernels.gemm.gemm_tn import GemmTnLauncher
from cudnnfuse._kernels.gemm.launch import Kernels
from cudnnfuse._kernels.gemm.matrices import as_matrix, pack_dense, pack_images, pack_maps
from cudnnfuse._ops.gram import GramForward
from cudnnfuse._runtime import BuildOptions
from tests.support.oracle import laid_out

BF16, FILTERS = torch.bfloat16, 24
VIEWS = {  # and whether TMA can copy them
    "dense": (lambda x: x[:2], True),
    "some channels": (lambda x: x[:2, 8:48], True),
    "stride 2": (lambda x: x[:, :, ::2, ::2], True),
    "cropped": (lambda x: x[:, :, 1:4, 3:], True),
    "one pixel": (lambda x: x[:1, :, :1, :1], True),
    "stride 3": (lambda x: x[:, :, ::3, ::3], False),
    "expanded": (lambda x: x[:, :, :1, :1].expand(-1, -1, 5, 7), False),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("batch", [5, pytest.param(2000, marks=pytest.mark.gpu)])
def test_both_gemms(kernels, batch, name):
    if kernels.device == "cpu" and batch > 5:
        pytest.skip("the emulator is too slow for this size")

    def integers(*shape):  # whose products and sums are exact
        return torch.randint(-1, 2, shape).to(kernels.device, BF16)

    view, has_maps = VIEWS[name]
    whole = laid_out(torch.full((batch, 72, 10, 14), torch.nan).to(kernels.device, BF16), True)
    source = view(whole) if has_maps else whole
    source.copy_(integers(*source.shape))
    images = view(whole)
    matrix, weight = as_matrix(images).double(), integers(FILTERS, images.shape[1])
    (rows, channels), shape = matrix.shape, (len(images), FILTERS, *images.shape[2:])
    own = Kernels(GramForward(shape, BF16, images.device, filters=FILTERS), BuildOptions())
    a, b = pack_images(images), pack_dense(weight.data_ptr(), *weight.shape)
    is_hopper = getattr(own.gpu, "capability", (9, 0)) == (9, 0)
    assert pack_maps(own.gpu, a, b, 1)[0] == (has_maps and is_hopper)

    epilogue = GemmEpilogue({Operand("output", BF16): ACCUMULATOR})
    output = GemmLauncher(own, Gemm("plain", shape, BF16, (channels,), epilogue))(a, b, (), {})
    assert torch.equal(as_matrix(output["output"]).double(), matrix @ weight.double().T)
    gram = GemmTnLauncher(own, BF16, (channels, channels, rows))
    expected = torch.cat([(matrix.T @ matrix).flatten(), matrix.sum(0)])
    assert torch.equal(gram.reduce(gram(a, a)).double(), expected)
