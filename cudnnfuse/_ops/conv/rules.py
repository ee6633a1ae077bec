"""Where the ops that hold a convolution pay. docs/performance.md has the measurements."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._ir.activations import IDENTITY, Activation
from ..._kernels.gemm.matrices import CHUNK, ELEMENTS
from ..._runtime import Refusal
from ..._runtime.cuda import compiler, driver
from ..common.epilogue import Window

# The Gram route's kernels fit these sizes into a block's shared memory on an H100.
MAX_GRAM_CHANNELS, MAX_GRAM_FILTERS = 1024, 4096
MAX_GRAM_FILTERS_ELSEWHERE = 1792  # for 99 KB, the least that a GPU has from Ampere on

# On collinear channels the Gram route runs up to 6.5 GEMMs of the convolution's size, and stock
# runs three. With more input channels than this, they would outweigh the traffic that it saves.
MAX_GRAM_K = 256
MAX_K = 512  # up to here our GEMM beats torch's convolution and a separate epilogue
MAX_SHORTCUT_K = 1024  # the same for two GEMMs in one accumulator, which save another pass
# With `mma.sync` forced on an H100, and 99 KB of shared memory, our GEMM made ResNets 10 to 16%
# faster than cuDNN did. It made a mobile network slower, and those have a small K.
MIN_K_WITHOUT_WGMMA = 64
MIN_EXPANSION = 2  # the ratio of filters to input channels
MAX_LOAD_FILTERS = 128  # With more, several blocks would apply the same norm as they load.
MAX_LOAD_EXPANSION = 2  # Up to this widening, the fusion saves memory and costs no time.
MIN_LOAD_BYTES = 32 << 20  # of input. On less, cuBLAS and a norm that stays in L2 are faster.
MIN_LATER_NORM_BYTES = 64 << 20  # of a depthwise convolution's output
# For taking the next norm's moments in our GEMM. With fewer filters most of a tile's threads would
# have no column, and yet take their time. With more channels, cuDNN's convolution is too far ahead.
MIN_MOMENTS_FILTERS, MAX_MOMENTS_FILTERS = 64, 128
MAX_MOMENTS_K = 256
MIN_MOMENTS_BYTES = 32 << 20  # of output. The norm keeps less on chip, and reads it only once.
MIN_OUTPUT_BYTES = 32 << 20
MIN_BYTES_PER_CHANNEL = 384 << 10  # of output, to pay for the algebra on the input's channels

# Below these sizes, our launches cost the host more time than they save the GPU.
MIN_STEM_PIXELS = 1 << 20  # in a batch
MIN_PASS_BYTES = 2 << 20  # for a pass of ours before or after torch's convolution
MIN_COPY_EPILOGUE_BYTES = 16 << 20  # for one in the copy out of a CUDA graph
MIN_LAYOUT_BYTES = 4 << 20  # of feature maps that cuDNN would transpose, in a set of convolutions
# For a dilated 3x3 convolution as GEMMs. On an H200, 8 x 2048 x 60 x 60 with 256 filters took
# cuDNN 1.13 ms in its three passes up to a dilation of 8, 1.52 ms at 9, and 2.02 ms from 12 on.
# The GEMMs took 1.05 ms, to which col2im and im2col add.
MIN_DILATION = 12
MIN_DILATED_PIXELS = 1 << 13  # in a batch. The smallest that was measured has 8 x 33 x 33.
# With 256 filters, backward's GEMMs took half of cuDNN's time on 512 channels, but forward's took
# as long as cuDNN. On 960 channels it took 0.125 ms, and cuDNN 0.28 ms.
MIN_IM2COL_CHANNELS, MIN_COL2IM_CHANNELS = 512, 960
MAX_CHUNK_BYTES, MAX_SAMPLE_BYTES = 64 << 20, 128 << 20  # of forward's partial sums
MAX_GROUPED_WINDOW = 7 * 7
MAX_GROUP_WIDTH, MAX_GROUP_GROWTH = 128, 1.6  # for padding the groups of a convolution

AMPERE, HOPPER = (8, 0), (9, 0)


def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability, or (0, 0) if our kernels cannot run on the device."""
    if not driver.is_nvidia(device):
        return 0, 0
    try:
        found = driver.gpu(device).capability
        compiler.architecture_for(found)
    except Refusal:
        return 0, 0
    return found


def has_gemm_kernels(device: torch.device) -> bool:
    return capability(device) >= AMPERE


def gemm_pays(device: torch.device, k_size: int, most: int = MAX_K) -> bool:
    """Our GEMM runs `wgmma` on Hopper. Elsewhere it runs `mma.sync`, which needs a larger K."""
    least = CHUNK if capability(device) == HOPPER else MIN_K_WITHOUT_WGMMA
    return k_size % CHUNK == 0 and least <= k_size <= most and has_gemm_kernels(device)


def stem_pays(device: torch.device, shape: Sequence[int]) -> bool:
    pixels = shape[0] * shape[2] * shape[3]
    return has_gemm_kernels(device) and bool(pixels >= MIN_STEM_PIXELS)


def pass_pays(like: Tensor, shape: Sequence[int]) -> bool:
    """True if a streaming pass over channels-last images of that shape pays."""
    is_served = like.dtype in ELEMENTS and shape[1] % CHUNK == 0 and has_gemm_kernels(like.device)
    return is_served and 2 * math.prod(shape) >= MIN_PASS_BYTES


def launch_pays(like: Tensor, shape: Sequence[int]) -> bool:
    """True if feature maps of that shape are large enough to hide the host's cost of a launch."""
    is_large = like.itemsize * math.prod(shape) >= MIN_PASS_BYTES
    return has_gemm_kernels(like.device) and bool(is_large)


def may_run_dilated(device: torch.device, window: Window, channels: int) -> bool:
    """True for a dilated 3x3 convolution that should run on cuBLAS if its images' size suits."""
    return (
        min(window.dilation) >= MIN_DILATION
        and window == Window((3, 3), (1, 1), window.dilation, window.dilation, window.filters)
        and channels % CHUNK == window.filters % CHUNK == 0
        and channels >= max(MIN_IM2COL_CHANNELS, 2 * window.filters)
        and capability(device) == HOPPER
    )


def dilated_pays(images: Tensor, window: Window) -> bool:
    return (
        images.dim() == 4
        and may_run_dilated(images.device, window, images.shape[1])
        and images.numel() >= MIN_DILATED_PIXELS * images.shape[1]
        and _partial_sum_bytes(window.output_shape(images.shape)) <= MAX_SAMPLE_BYTES
    )


def col2im_pays(images: Tensor) -> bool:
    """True if such a convolution's forward should run on cuBLAS, and not only its backward."""
    return images.shape[1] >= MIN_COL2IM_CHANNELS


def samples_in_chunk(output_shape: Sequence[int]) -> int:
    return max(MAX_CHUNK_BYTES // _partial_sum_bytes(output_shape), 1)


def _partial_sum_bytes(output_shape: Sequence[int]) -> int:
    """Of one sample, which has nine fp32 values for each element of the output."""
    return 9 * 4 * math.prod(output_shape[1:])


def load_pays(like: Tensor, shape: Sequence[int], filters: int) -> bool:
    """True if our GEMM should apply the norm before a 1x1 convolution with few filters."""
    is_narrow = filters % CHUNK == 0 and filters <= min(
        MAX_LOAD_EXPANSION * shape[1], MAX_LOAD_FILTERS
    )
    is_served = like.dtype in ELEMENTS and gemm_pays(like.device, shape[1], MAX_SHORTCUT_K)
    is_large = 2 * math.prod(shape) >= MIN_LOAD_BYTES
    return is_narrow and is_served and capability(like.device) == HOPPER and bool(is_large)


def later_norm_pays(
    like: Tensor, shape: Sequence[int], window: Window, activation: Activation, has_load: bool
) -> bool:
    """True if a depthwise backward should compute the gradient of the norm of its output.

    That trades memory traffic for arithmetic, of which the kernel has little to spare. On an H200
    it gained 16 to 34 us on outputs of 77 to 116 MB, nothing on 38 MB, and lost on 19 MB. A smooth
    activation would add more arithmetic. A larger window would spill registers, and so would a
    stride if the convolution `has_load`: a norm or a smooth activation before it.
    """
    is_paired = like.dtype in ELEMENTS and shape[1] % 2 == 0
    fits = window.size == (3, 3) and (window.stride == (1, 1) or not has_load)
    is_served = is_paired and fits and activation.row.selects
    is_large = 2 * math.prod(shape) >= MIN_LATER_NORM_BYTES
    return is_served and capability(like.device) == HOPPER and bool(is_large)


def moments_pay(output: Tensor, shape: Sequence[int]) -> bool:
    """True if our GEMM, if it runs anyway, should take the moments of an output of that shape."""
    is_served = output.dtype in ELEMENTS and capability(output.device) == HOPPER
    fills_tile = shape[1] % CHUNK == 0 and MIN_MOMENTS_FILTERS <= shape[1] <= MAX_MOMENTS_FILTERS
    return is_served and fills_tile and bool(2 * math.prod(shape) >= MIN_MOMENTS_BYTES)


def gemm_pays_for_moments(device: torch.device, channels: int, filters: int) -> bool:
    """True if those moments are also worth replacing torch's 1x1 convolution with our GEMM."""
    return MIN_EXPANSION * filters <= channels and gemm_pays(device, channels, MAX_MOMENTS_K)


def padding_pays(like: Tensor, shape: Sequence[int]) -> bool:
    return torch.backends.cudnn.enabled and launch_pays(like, shape)


def fast_group_width(width: int, size: Sequence[int]) -> int | None:
    """The width to pad a convolution's groups to, if any.

    cuDNN has kernels for powers of two. Otherwise it copies each group out, convolves it, and
    copies it back. On an H100, padding made 3x3 convolutions 1.1 to 4 times as fast, counting
    the copies that add and remove it.
    """
    wide = 1 << (width - 1).bit_length()
    is_measured = tuple(size) == (3, 3) and CHUNK <= wide <= MAX_GROUP_WIDTH
    return wide if is_measured and width < wide <= MAX_GROUP_GROWTH * width else None


def chooses_layouts(device: torch.device) -> bool:
    return any(capability(device))


def channels_last_pays(output: Tensor, grouped_window: Sequence[int]) -> bool:
    """True if cuDNN would run the convolution on tensor cores, which read channels-last data.

    The window is empty unless the convolution is grouped. On an H200, a depthwise one was 29 times
    slower in channels-last on volumes, and twice with a window of 31 x 31.
    """
    is_slow = len(grouped_window) == 3 or math.prod(grouped_window) > MAX_GROUPED_WINDOW
    if is_slow or not torch.backends.cudnn.enabled:
        return False
    if output.dtype == torch.float32:
        allows_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return allows_tf32 and capability(output.device) >= AMPERE
    return output.dtype in ELEMENTS


def layout_pays(saved_bytes: int, converted_bytes: int) -> bool:
    """cuDNN transposes a convolution's input and output in each of three passes, and a conversion
    runs in two. A lone convolution is left to it all the same, since nothing else would gain."""
    return bool(saved_bytes >= MIN_LAYOUT_BYTES and 4 * saved_bytes >= 5 * converted_bytes)


def can_run_gram(activation: Activation, has_other_terms: bool, has_slopes: bool = False) -> bool:
    """Without a mask, backward computes the GEMM again, and would need any add or scale too."""
    has_mask = activation.row.passes is not None and not has_slopes
    return activation == IDENTITY or has_mask or not has_other_terms


def gram_pays(device: torch.device, rows: int, channels: Sequence[int], filters: int) -> bool:
    """`channels` has the input channels of each branch."""
    most = MAX_GRAM_FILTERS if capability(device) == HOPPER else MAX_GRAM_FILTERS_ELSEWHERE
    return (
        all(type(count) is int and gemm_pays(device, count, MAX_GRAM_K) for count in channels)
        and MIN_EXPANSION * max(channels) <= filters <= most
        and bool(2 * rows * filters >= max(MIN_OUTPUT_BYTES, MIN_BYTES_PER_CHANNEL * max(channels)))
    )
