// From the product of the gradient with the input to the parameters' gradients, and to the
// matrices of the product that gives the input's.
#pragma once
#include "algebra.cuh"

struct FoldOperands {
  void* workspace;  // unused
  const void* weight;
  const float* cross;  // with the input less its centres; after it, the gradient's sums
  float* reserve;
  void* weight_grad;
  float *gain_grad, *bias_grad;  // of the norm's parameters
};

// A warp takes a filter.
template <class Element>
__global__ void fold(const GramSize size, const FoldOperands io) {
  await_earlier_kernel();
  using Pair = Vector<Element, 2>;
  const u32 filter = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  const u32 row = filter * size.channels;
  const Reserve reserve(io.reserve, size);
  const float bias_grad = io.cross[size.filters * size.channels + filter];
  const float invstd = reserve.invstd[filter], scale = reserve.grad_scale[filter];
  auto centred = [&](u32 at) { return fmaf(-bias_grad, reserve.centred_means[at], io.cross[row + at]); };

  float sum = 0.f;
  for (u32 at = lane; at < size.channels; at += 32) {
    sum = fmaf(element_at<Element>(io.weight, row + at), centred(at), sum);
  }
  const float gain_grad = invstd * warp_sum(sum);
  auto gradient = [&](u32 at) {
    return scale * fmaf(-invstd * gain_grad, reserve.covariances[row + at], centred(at));
  };
  for (u32 at = 2 * lane; at < size.channels; at += 64) {
    Pair::rounded({gradient(at), gradient(at + 1)})
        .store(io.weight_grad, (row + at) / 2, CachePolicy::keep_if(true));
  }
  if (lane == 0) io.gain_grad[filter] = gain_grad, io.bias_grad[filter] = bias_grad;
}

// The input's gradient is grad * direct' * direct_scale + input * (high + low)' * mix_scale + bias.
// Each matrix has a row for each channel, scaled by a power of two into the range of fp16.
struct MixOperands {
  void* workspace;  // unused
  const void* weight;
  float* reserve;
  const float *gain_grad, *bias_grad;
  u16 *direct, *high, *low;
  float *direct_scale, *mix_scale, *bias;
};

constexpr int kChannelsOfBlock = 4;

// By a warp: a power of two that brings the largest of `value(i)` near 2^10.
template <class Value>
DEVICE float unit_for(u32 count, Value value) {
  float largest = 0.f;
  for (u32 at = threadIdx.x % 32; at < count; at += 32) largest = fmaxf(largest, fabsf(value(at)));
  largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  return fmaxf(__uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-10f, 0x1p-120f);
}

// Stores the value, and returns what the tensor cores will see of it.
template <class Element>
DEVICE float put(u16& place, float value) {
  const u32 word = Element::round(value, 0.f);
  place = u16(word);
  return Element::get(&word, 0);
}

template <class Element>
__global__ void __launch_bounds__(kAlgebraThreads, 1) mix(const GramSize size, const MixOperands io) {
  await_earlier_kernel();
  using Quad = Vector<Element, 4>;
  const u32 channels = size.channels, filters = size.filters, first = blockIdx.x * kChannelsOfBlock;
  const Reserve reserve(io.reserve, size);
  float* scratch = reinterpret_cast<float*>(shared_memory());
  float* pulled = scratch + kAlgebraThreads * 4 * kChannelsOfBlock;
  float* scaled = pulled + filters * kChannelsOfBlock;
  float* grad_means = scaled + filters * kChannelsOfBlock;
  float* biases = grad_means + filters;

  for (u32 filter = threadIdx.x; filter < filters; filter += kAlgebraThreads) {
    const Quad own = Quad::load_shared_by_neighbours(io.weight, (filter * channels + first) / 4);
    const float pull = -reserve.invstd[filter] * io.gain_grad[filter] / size.rows;
    grad_means[filter] = io.bias_grad[filter] / size.rows;
    UNROLL for (int i = 0; i < kChannelsOfBlock; ++i) {
      scaled[i * filters + filter] = own[i] * reserve.grad_scale[filter];
      pulled[filter * kChannelsOfBlock + i] = scaled[i * filters + filter] * pull;
    }
  }
  __syncthreads();
  few_rows_times<kChannelsOfBlock>(pulled, filters, channels, scratch, [&](u32 row, u32 quad) {
    return Quad::load_shared_by_neighbours(io.weight, row * channels / 4 + quad);
  });

  // The bias takes the means out of both operands, so it is made from the rounded matrices.
  const u32 warp = threadIdx.x / 32, own = warp % kChannelsOfBlock, channel = first + own;
  if (warp < 2 * kChannelsOfBlock) {
    const bool is_direct = warp < kChannelsOfBlock;
    const u32 count = is_direct ? filters : channels;
    const float* row = (is_direct ? scaled : scratch) + own * count;
    const float unit = unit_for(count, [&](u32 at) { return row[at]; }), inverse = 1.f / unit;
    float sum = 0.f;
    for (u32 at = threadIdx.x % 32; at < count; at += 32) {
      const float value = row[at] * inverse;
      float seen = put<Element>((is_direct ? io.direct : io.high)[channel * count + at], value);
      if (!is_direct) seen += put<Element>(io.low[channel * count + at], value - seen);
      sum = fmaf(seen, is_direct ? grad_means[at] : reserve.means[at], sum);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) {
      (is_direct ? io.direct_scale : io.mix_scale)[channel] = unit;
      biases[warp] = -sum * unit;
    }
  }
  __syncthreads();
  if (threadIdx.x < kChannelsOfBlock) {
    io.bias[first + threadIdx.x] = biases[threadIdx.x] + biases[threadIdx.x + kChannelsOfBlock];
  }
}
