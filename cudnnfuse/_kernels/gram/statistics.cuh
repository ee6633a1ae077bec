// From the input's Gram matrix to each filter's mean, variance and covariances, and to the decision
// whether those are accurate enough. A block takes eight filters.
#pragma once
#include "algebra.cuh"

struct StatisticsOperands {
  void* workspace;  // unused
  const void* weight;
  const float* gram;    // the channels' sums follow it
  const float* splits;  // the partial results that were added to give those
  float *reserve, *estimates;
  float eps;
  u32 split_count;
};

// The Gram matrix is good to about 2^-22 of the terms that cancel in a variance: the channels' squares
// and the squared mean of the output. A filter needs the second pass if its variance is below these
// shares of them, where that error would pass an unfused convolution's. The unfused one rounds its
// output to 16 bits, so its error is higher in bf16, and grows with the output's mean.
template <class Element>
constexpr float kLeastShareOfSquares = kIsBFloat<Element> ? 0x1p-7f : 0x1p-6f;
template <class Element>
constexpr float kLeastShareOfMean = kIsBFloat<Element> ? 0x1p-11f : 0x1p-6f;

// The Gram matrix's error in a variance is taken to be below this share of those terms.
constexpr float kErrorShare = 0x1p-16f;

// Backward centres a channel whose mean is over 16 deviations from zero, where that is all but exact.
template <class Element>
DEVICE void choose_centre(const GramSize size, const StatisticsOperands& io, u32 channel, float mean) {
  const Reserve reserve(io.reserve, size);
  const u32 channels = size.channels, sum_at = channels * channels + channel;
  float centre = 0.f, centred_mean = mean;
  const float squares = io.gram[channel * (channels + 1)], of_mean = io.gram[sum_at] * mean;
  // No value is further from the centre than the root of this, which must not overflow fp16.
  const float deviations = fmaf(0x1p-19f, squares, squares - of_mean);
  if (squares < (1.f + 0x1p-8f) * of_mean && (kIsBFloat<Element> || deviations < 65000.f * 65000.f)) {
    const double sum = sum_of_splits(io.splits + sum_at, channels * (channels + 1), io.split_count);
    centre = Vector<Element, 1>::rounded({mean})[0];
    centred_mean = float(sum - double(centre) * size.rows) / size.rows;
  }
  reserve.means[channel] = mean;
  reserve.centres[channel] = centre;
  reserve.centred_means[channel] = centred_mean;
}

template <class Element>
__global__ void __launch_bounds__(kAlgebraThreads, 1)
    statistics(const GramSize size, const __grid_constant__ StatisticsOperands io) {
  await_earlier_kernel();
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
    if (blockIdx.x == 0) choose_centre<Element>(size, io, at, means[at]);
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
    const float of_channels = warp_sum(terms), of_mean = mean * mean * count;
    if (lane == 0) {
      const u32 filter = first + warp;
      estimates.means[filter] = mean;
      estimates.squares[filter] = squares = squares < 0.f ? 0.f : squares;
      cancels[warp] = squares + io.eps * count <
                      kLeastShareOfSquares<Element> * of_channels + kLeastShareOfMean<Element> * of_mean;
      // The second pass normalises by an upper bound of the deviation, to stay in fp16's range.
      const float bound = fmaf(kErrorShare, of_channels + of_mean, squares) / count;
      const float scale = rsqrtf(fmaxf(bound, 0x1p-120f));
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
