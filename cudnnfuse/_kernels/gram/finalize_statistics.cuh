// From each filter's moments to the norm's coefficients and running statistics. The moments of a
// flagged filter are first replaced by those of the second pass. A warp takes a filter.
#pragma once
#include "algebra.cuh"

struct FinalizeStatisticsOperands {
  void* workspace;  // unused
  const void* weight;
  float* estimates;
  const float* column_sums;  // of the centred output, for `row_groups` groups; see gemm.cuh
  const float* splits;       // of its GEMM with the input; see gemm_tn.cuh
  float* reserve;
  Norm norm;
  u32 row_groups, split_count;
};

// A variance below this share of the centred output's mean square is the rounding noise of its sums.
constexpr float kNoiseShare = 0x1p-14f;

// The lanes' terms may cancel, so they are added in fp64. A shuffle moves one as two floats.
DEVICE float warp_sum_in_fp64(double value) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const float high = value, low = value - high;
    value += double(__shfl_xor_sync(~0u, high, distance)) + __shfl_xor_sync(~0u, low, distance);
  }
  return value;
}

struct Refined {
  Moments moments;
  float computed_mean;  // of the output as the tensor cores give it, with their truncation
};

// Also writes the filter's covariances.
template <class Element>
DEVICE Refined refine(const GramSize size, const FinalizeStatisticsOperands& io, u32 filter, float estimate) {
  const Reserve reserve(io.reserve, size);
  const u32 lane = threadIdx.x % 32, row = filter * size.channels;
  const u32 split_floats = size.filters * (size.channels + 1);
  const float count = size.rows, unscale = 1.f / reserve.scale[filter];
  auto total = [&](const float* number, u32 floats, u32 splits) {
    return warp_sum(sum_of_splits(number + filter, floats, splits, lane, 32));
  };
  // The output was centred on the estimate of its mean, so its sum is not quite zero.
  const float offset = total(io.column_sums, 2 * size.filters, io.row_groups) / count;
  const float about_estimate = total(io.column_sums + size.filters, 2 * size.filters, io.row_groups);
  const float about_mean = fmaf(-offset * count, offset, about_estimate);
  const float squares = about_mean <= kNoiseShare * about_estimate ? 0.f : about_mean * unscale * unscale;

  const float rounded_sum = total(io.splits + size.filters * size.channels, split_floats, io.split_count);
  double mean = 0;
  float implied_squares = 0.f;
  for (u32 at = lane; at < size.channels; at += 32) {
    const float weight = element_at<Element>(io.weight, row + at);
    const double own_mean = double(reserve.centres[at]) + reserve.centred_means[at];
    const double raw = sum_of_splits(io.splits + row + at, split_floats, io.split_count);
    const float sum = float(raw - rounded_sum * own_mean) * unscale;
    reserve.covariances[row + at] = sum / count;
    mean += weight * own_mean;
    implied_squares = fmaf(weight, sum, implied_squares);
  }
  // The covariances come from the output in 16 bits, whose rounding does not average out if one
  // outlier dominates. Backward needs the filter times them to be the variance, so they are rescaled.
  const float ratio = squares / warp_sum(implied_squares);
  if (fabsf(ratio - 1.f) < 0x1p-7f) {
    for (u32 at = lane; at < size.channels; at += 32) reserve.covariances[row + at] *= ratio;
  }
  return {{warp_sum_in_fp64(mean), squares, count}, fmaf(offset, unscale, estimate)};
}

template <class Element>
__global__ void __launch_bounds__(32 * kFiltersOfBlock)
    finalize_statistics(const GramSize size, const __grid_constant__ FinalizeStatisticsOperands io) {
  await_earlier_kernel();
  const u32 filter = blockIdx.x * kFiltersOfBlock + threadIdx.x / 32;
  const Reserve reserve(io.reserve, size);
  const Estimates estimates(io.estimates, size);
  const Parameters old = io.norm.load(filter, true);
  const float estimate = estimates.means[filter];
  const Refined unrefined{{estimate, estimates.squares[filter], float(size.rows)}, estimate};
  const bool is_flagged = estimates.flags[blockIdx.x];
  const auto [own, computed_mean] = is_flagged ? refine<Element>(size, io, filter, estimate) : unrefined;
  if (threadIdx.x % 32 != 0) return;

  // A constant output normalises to zero. Computed, it would be the difference between the
  // GEMM's rounding and the mean's, magnified by 1 / sqrt(eps).
  const bool is_constant = is_flagged && own.squares == 0.f;
  const float invstd = 1.f / sqrtf(own.squares / own.count + io.norm.eps);
  const float forward_invstd = is_constant ? 0.f * invstd : invstd;
  reserve.invstd[filter] = forward_invstd;
  reserve.scale[filter] = old.weight * forward_invstd;
  reserve.shift[filter] = fmaf(-computed_mean, old.weight * forward_invstd, old.bias);
  reserve.grad_scale[filter] = old.weight * invstd;
  io.norm.update_running(filter, old, own);
}
