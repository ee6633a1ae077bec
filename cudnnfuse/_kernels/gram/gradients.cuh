// From the GEMM grad' * input to the parameters' gradients, and to the weights of the GEMMs that give
// the input's gradient.
#pragma once
#include "algebra.cuh"

struct ParameterGradientOperands {
  void* workspace;  // unused
  const void* weight;
  const float* grad_times_input;  // of the input less its centres; the gradient's column sums follow it
  float* reserve;
  void* weight_grad;
  float *gamma_grad, *beta_grad;  // of the norm's parameters
};

// A warp takes a filter.
template <class Element>
__global__ void parameter_gradients(const GramSize size, const ParameterGradientOperands io) {
  await_earlier_kernel();
  using Pair = Vector<Element, 2>;
  const u32 filter = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  const u32 row = filter * size.channels;
  const Reserve reserve(io.reserve, size);
  const float beta_grad = io.grad_times_input[size.filters * size.channels + filter];
  const float invstd = reserve.invstd[filter], scale = reserve.grad_scale[filter];
  auto centred = [&](u32 at) { return fmaf(-beta_grad, reserve.centred_means[at], io.grad_times_input[row + at]); };

  float sum = 0.f;
  for (u32 at = lane; at < size.channels; at += 32) {
    sum = fmaf(element_at<Element>(io.weight, row + at), centred(at), sum);
  }
  const float gamma_grad = invstd * warp_sum(sum);
  auto gradient = [&](u32 at) {
    return scale * fmaf(-invstd * gamma_grad, reserve.covariances[row + at], centred(at));
  };
  for (u32 at = 2 * lane; at < size.channels; at += 64) {
    Pair::rounded({gradient(at), gradient(at + 1)})
        .store(io.weight_grad, (row + at) / 2, CachePolicy::keep_if(true));
  }
  if (lane == 0) io.gamma_grad[filter] = gamma_grad, io.beta_grad[filter] = beta_grad;
}

// The input's gradient is grad * direct' * direct_scale + input * (high + low)' * correction_scale + bias,
// where the second term is the gradient through the statistics.
// Each matrix has a row for each channel, scaled by a power of two into the range of fp16.
struct InputGradientOperands {
  void* workspace;  // unused
  const void* weight;
  float* reserve;
  const float *gamma_grad, *beta_grad;
  u16 *direct, *high, *low;
  float *direct_scale, *correction_scale, *bias;
};

constexpr int kChannelsOfBlock = 4;

// A warp finds the power of two by which the largest `value(i)` must be divided to lie near 2^10.
template <class Value>
DEVICE float power_of_two_for(u32 count, Value value) {
  float largest = 0.f;
  for (u32 at = threadIdx.x % 32; at < count; at += 32) largest = fmaxf(largest, fabsf(value(at)));
  largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
  return fmaxf(__uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-10f, 0x1p-120f);
}

// Stores the value, and returns what the tensor cores will see of it.
template <class Element>
DEVICE float put(u16& to, float value) {
  const u32 word = Element::round(value, 0.f);
  to = u16(word);
  return Element::get(&word, 0);
}

template <class Element>
__global__ void __launch_bounds__(kAlgebraThreads, 1)
    input_gradient_weights(const GramSize size, const InputGradientOperands io) {
  await_earlier_kernel();
  using Quad = Vector<Element, 4>;
  const u32 channels = size.channels, filters = size.filters, first = blockIdx.x * kChannelsOfBlock;
  const Reserve reserve(io.reserve, size);
  float* scratch = reinterpret_cast<float*>(shared_memory());
  float* corrections = scratch + kAlgebraThreads * 4 * kChannelsOfBlock;
  float* scaled = corrections + filters * kChannelsOfBlock;
  float* grad_means = scaled + filters * kChannelsOfBlock;
  float* biases = grad_means + filters;

  for (u32 filter = threadIdx.x; filter < filters; filter += kAlgebraThreads) {
    const Quad own = Quad::load_shared_by_neighbours(io.weight, (filter * channels + first) / 4);
    const float alpha = -reserve.invstd[filter] * io.gamma_grad[filter] / size.rows;
    grad_means[filter] = io.beta_grad[filter] / size.rows;
    UNROLL for (int i = 0; i < kChannelsOfBlock; ++i) {
      scaled[i * filters + filter] = own[i] * reserve.grad_scale[filter];
      corrections[filter * kChannelsOfBlock + i] = scaled[i * filters + filter] * alpha;
    }
  }
  __syncthreads();
  few_rows_times<kChannelsOfBlock>(corrections, filters, channels, scratch, [&](u32 row, u32 quad) {
    return Quad::load_shared_by_neighbours(io.weight, row * channels / 4 + quad);
  });

  // The bias takes the means out of both operands, so it is made from the rounded matrices.
  const u32 warp = threadIdx.x / 32, own = warp % kChannelsOfBlock, channel = first + own;
  if (warp < 2 * kChannelsOfBlock) {
    const bool is_direct = warp < kChannelsOfBlock;
    const u32 count = is_direct ? filters : channels;
    const float* row = (is_direct ? scaled : scratch) + own * count;
    const float divisor = power_of_two_for(count, [&](u32 at) { return row[at]; }), inverse = 1.f / divisor;
    float sum = 0.f;
    for (u32 at = threadIdx.x % 32; at < count; at += 32) {
      const float value = row[at] * inverse;
      float seen = put<Element>((is_direct ? io.direct : io.high)[channel * count + at], value);
      if (!is_direct) seen += put<Element>(io.low[channel * count + at], value - seen);
      sum = fmaf(seen, is_direct ? grad_means[at] : reserve.means[at], sum);
    }
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) {
      (is_direct ? io.direct_scale : io.correction_scale)[channel] = divisor;
      biases[warp] = -sum * divisor;
    }
  }
  __syncthreads();
  if (threadIdx.x < kChannelsOfBlock) {
    io.bias[first + threadIdx.x] = biases[threadIdx.x] + biases[threadIdx.x + kChannelsOfBlock];
  }
}
