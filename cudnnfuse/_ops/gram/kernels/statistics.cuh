// From the input's Gram matrix to each filter's mean, variance and covariances, and to the decision
// whether those are accurate enough. A block takes eight filters.
#pragma once
#include "algebra.cuh"

struct StatisticsOperands {
  void* workspace;  // unused
  const void* weight;
  const float* gram;  // and after it, the channels' sums
  float *reserve, *estimates;
  float eps;
};

// Tensor cores round towards zero, so the Gram matrix is biased by about 2^-22. A variance that is a
// smaller share than this of the terms that cancel in it needs the second pass: the bias would
// exceed the error of an unfused convolution's rounded output, which is lower in fp16.
template <class Element>
constexpr float kLeastShare = 0x1p-9f;
template <>
constexpr float kLeastShare<Float16> = 0x1p-6f;

// The Gram matrix's error in a variance is taken to be below this share of those terms.
constexpr float kErrorShare = 0x1p-16f;

template <class Element>
__global__ void __launch_bounds__(kAlgebraThreads, 1)
    statistics(const GramSize size, const __grid_constant__ StatisticsOperands io) {
  using Quad = Vector<Float32, 4>;
  const u32 channels = size.channels, first = blockIdx.x * kFiltersOfBlock;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const float count = size.rows, *sums = io.gram + channels * channels;
  const Reserve reserve(io.reserve, size);
  const Estimates estimates(io.estimates, size);
  float* scratch = reinterpret_cast<float*>(shared_memory());
  float* weights = scratch + kAlgebraThreads * 4 * kFiltersOfBlock;
  float* means = weights + channels * kFiltersOfBlock;
  bool* cancels = reinterpret_cast<bool*>(means + channels);

  for (u32 at = threadIdx.x; at < channels * kFiltersOfBlock; at += kAlgebraThreads) {
    weights[at % channels * kFiltersOfBlock + at / channels] =
        element_at<Element>(io.weight, first * channels + at);
  }
  for (u32 at = threadIdx.x; at < channels; at += kAlgebraThreads) {
    means[at] = sums[at] / count;
    if (blockIdx.x == 0) reserve.means[at] = means[at];
  }
  __syncthreads();
  few_rows_times<kFiltersOfBlock>(weights, channels, channels, scratch, [&](u32 row, u32 quad) {
    const Quad raw = Quad::load_shared_by_neighbours(io.gram, row * channels / 4 + quad);
    const Quad other = reinterpret_cast<const Quad*>(means)[quad];
    float centred[4];
    UNROLL for (int i = 0; i < 4; ++i) centred[i] = fmaf(-sums[row], other[i], raw[i]);
    return Quad::rounded(centred);
  });

  if (warp < kFiltersOfBlock) {
    float mean = 0.f, squares = 0.f, terms = 0.f;
    for (u32 at = lane; at < channels; at += 32) {
      const float weight = weights[at * kFiltersOfBlock + warp], sum = scratch[warp * channels + at];
      reserve.covariances[(first + warp) * channels + at] = sum / count;
      mean = fmaf(weight, means[at], mean);
      squares = fmaf(weight, sum, squares);
      terms = fmaf(weight * weight, io.gram[at * (channels + 1)], terms);
    }
    mean = warp_sum(mean), squares = warp_sum(squares);
    terms = fmaf(mean * mean, count, warp_sum(terms));
    if (lane == 0) {
      const u32 filter = first + warp;
      estimates.means[filter] = mean;
      estimates.squares[filter] = squares = squares < 0.f ? 0.f : squares;
      cancels[warp] = squares + io.eps * count < kLeastShare<Element> * terms;
      // The second pass normalises by an upper bound of the deviation, to stay in fp16's range.
      const float scale = rsqrtf(fmaxf(fmaf(kErrorShare, terms, squares) / count, 0x1p-120f));
      reserve.scale[filter] = scale;
      reserve.shift[filter] = -mean * scale;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    bool any = false;
    UNROLL for (int i = 0; i < kFiltersOfBlock; ++i) any |= cancels[i];
    estimates.flags[blockIdx.x] = any;
  }
}
