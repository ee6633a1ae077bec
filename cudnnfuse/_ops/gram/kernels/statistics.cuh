// From the input's Gram matrix to each filter's mean and variance. A block takes eight filters.
#pragma once
#include "algebra.cuh"

struct StatisticsOperands {
  void* workspace;  // unused
  Matrix input;
  const void* weight;
  const float* gram;  // and after it, the channels' sums
  float* reserve;
  Norm norm;
};

constexpr int kFiltersOfBlock = 8;

// The Gram matrix is good to about 2^-22. A variance that is a smaller share than this of the terms
// that cancel in it is measured directly. Pretrained ResNet-50 comes no nearer than a third of that.
constexpr float kLeastShare = 0x1p-12f;

// The slow way: the moments of one filter's output, for which the block reads all the input.
template <class Element>
DEVICE Moments measure(const Matrix& input, const float* weights, Moments* shares) {
  Moments own{};
  for (u32 row = threadIdx.x; row < input.rows; row += kAlgebraThreads) {
    float value = 0.f;
    for (u32 at = 0; at < input.columns / 8; ++at) {
      const auto chunk = Vector<Element, 8>::load_shared_by_neighbours(input.row(row), at);
      UNROLL for (int lane = 0; lane < 8; ++lane) {
        value = fmaf(chunk[lane], weights[(8 * at + lane) * kFiltersOfBlock], value);
      }
    }
    own.merge({value, 0.f, 1.f});
  }
  for (int count = kAlgebraThreads; count > 0; count /= 2) {
    __syncthreads();
    if (threadIdx.x < count) {
      if (count < kAlgebraThreads) own.merge(shares[threadIdx.x + count]);
      shares[threadIdx.x] = own;
    }
  }
  __syncthreads();
  return shares[0];
}

template <class Element>
__global__ void __launch_bounds__(kAlgebraThreads, 1)
    statistics(const GramSize size, const __grid_constant__ StatisticsOperands io) {
  using Quad = Vector<Float32, 4>;
  const u32 channels = size.channels, first = blockIdx.x * kFiltersOfBlock;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const float count = size.rows, *sums = io.gram + channels * channels;
  const Reserve reserve(io.reserve, size);
  float* scratch = reinterpret_cast<float*>(shared_memory());
  float* weights = scratch + kAlgebraThreads * 4 * kFiltersOfBlock;
  float* means = weights + channels * kFiltersOfBlock;
  Moments* moments = reinterpret_cast<Moments*>(means + channels);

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
    const bool cancels = fmaxf(squares, 0.f) + io.norm.eps * count < kLeastShare * terms;
    const bool is_nan = mean != mean || squares != squares;
    if (lane == 0) moments[warp] = {mean, squares < 0.f ? 0.f : squares, cancels && !is_nan ? 0.f : count};
  }
  __syncthreads();
  Moments own = moments[threadIdx.x % kFiltersOfBlock];
  ROLLED for (int filter = 0; filter < kFiltersOfBlock; ++filter) {
    if (moments[filter].count != 0.f) continue;
    const Moments measured =
        measure<Element>(io.input, weights + filter, reinterpret_cast<Moments*>(scratch));
    if (threadIdx.x == filter) own = measured;
  }

  if (threadIdx.x >= kFiltersOfBlock) return;
  const u32 filter = first + threadIdx.x;
  const Parameters old = io.norm.load(filter, true);
  const float invstd = 1.f / sqrtf(own.squares / count + io.norm.eps), scale = old.weight * invstd;
  reserve.invstd[filter] = invstd;
  reserve.scale[filter] = scale;
  reserve.shift[filter] = fmaf(-own.mean, scale, old.bias);
  io.norm.update_running(filter, old, own);
}
