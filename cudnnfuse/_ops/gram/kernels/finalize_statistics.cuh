// From each filter's moments to the norm's coefficients and running statistics. The moments of a
// flagged filter are first replaced by those of the second pass. A warp takes a filter.
#pragma once
#include "algebra.cuh"

struct FinalizeStatisticsOperands {
  void* workspace;  // unused
  const void* weight;
  float* estimates;
  const float* parts;  // of the centred output's product with the input; see cross.cuh
  float* reserve;
  Norm norm;
  u32 part_count;
};

// A covariance below this share of the terms that cancel in it is rounding noise.
constexpr float kNoiseShare = 0x1p-18f;

// Writes the filter's covariances, and returns its centred sum of squares.
//
// The variance is the filter times its covariances. Only one factor of each product is uncentred
// here, so the error grows with the square root of the cancellation that the Gram matrix suffers.
template <class Element>
DEVICE float refine(const GramSize size, const FinalizeStatisticsOperands& io, u32 filter) {
  const Reserve reserve(io.reserve, size);
  const u32 lane = threadIdx.x % 32, row = filter * size.channels;
  auto add_parts = [&](u32 at, u32 first, u32 step) {
    const u64 stride = size.filters * (size.channels + 1);
    double sum = 0;
    _Pragma("unroll 8") for (u32 part = first; part < io.part_count; part += step) {
      sum += io.parts[part * stride + at];
    }
    return float(sum);
  };
  // The output was centred on a rounded mean, so its sum is not quite zero.
  const float output_sum = warp_sum(add_parts(size.filters * size.channels + filter, lane, 32));
  const float unscale = 1.f / reserve.scale[filter];

  float squares = 0.f, signal = 0.f, cancelled = 0.f;
  for (u32 at = lane; at < size.channels; at += 32) {
    const float weight = element_at<Element>(io.weight, row + at), mean = reserve.means[at];
    const float sum = fmaf(-output_sum, mean, add_parts(row + at, 0, 1)) * unscale;
    reserve.covariances[row + at] = sum / size.rows;
    squares = fmaf(weight, sum, squares);
    signal += fabsf(weight * sum);
    cancelled += fabsf(weight * mean * output_sum * unscale);
  }
  squares = warp_sum(squares), signal = warp_sum(signal), cancelled = warp_sum(cancelled);
  return squares < 0.f || signal <= kNoiseShare * cancelled ? 0.f : squares;
}

template <class Element>
__global__ void __launch_bounds__(32 * kFiltersOfBlock)
    finalize_statistics(const GramSize size, const __grid_constant__ FinalizeStatisticsOperands io) {
  await_earlier_kernel();
  const u32 filter = blockIdx.x * kFiltersOfBlock + threadIdx.x / 32;
  const Reserve reserve(io.reserve, size);
  const Estimates estimates(io.estimates, size);
  const Parameters old = io.norm.load(filter, true);
  Moments own{estimates.means[filter], estimates.squares[filter], float(size.rows)};
  const bool is_flagged = estimates.flags[blockIdx.x];
  if (is_flagged) own.squares = refine<Element>(size, io, filter);
  if (threadIdx.x % 32 != 0) return;

  // A constant output normalises to zero. Computed, it would be the difference between the
  // product's rounding and the mean's, magnified by 1 / sqrt(eps).
  const bool is_constant = is_flagged && own.squares == 0.f;
  const float invstd = 1.f / sqrtf(own.squares / own.count + io.norm.eps);
  const float forward_invstd = is_constant ? 0.f * invstd : invstd;
  reserve.invstd[filter] = forward_invstd;
  reserve.scale[filter] = old.weight * forward_invstd;
  reserve.shift[filter] = fmaf(-own.mean, old.weight * forward_invstd, old.bias);
  reserve.grad_scale[filter] = old.weight * invstd;
  io.norm.update_running(filter, old, own);
}
