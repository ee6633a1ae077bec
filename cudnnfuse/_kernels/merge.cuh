// The small second kernel that merges the partial results of an earlier kernel's blocks.
#pragma once
#include "norm.cuh"
#include "vector.cuh"

struct MergeSizes {
  u32 outputs, groups, channels, taps;
};

constexpr int kMergeColumns = 16, kMergeThreads = 256;

// Merges partials of shape (groups, outputs) in a fixed order, and calls finish(output, total).
template <class Total, class Finish>
DEVICE void merge_partials(MergeSizes sizes, const Total* partials, Finish finish) {
  constexpr int kRanks = kMergeThreads / kMergeColumns, kBatch = 8;
  const u32 rank = threadIdx.x / kMergeColumns;
  const u32 output = blockIdx.x * kMergeColumns + threadIdx.x % kMergeColumns;
  const u32 groups = output < sizes.outputs ? sizes.groups : 0;
  await_earlier_kernel();
  Total total{};
  ROLLED for (u32 first = rank; first < groups; first += kBatch * kRanks) {
    Total batch[kBatch];
    UNROLL for (int b = 0; b < kBatch; ++b) {
      const u32 group = first + b * kRanks;
      batch[b] = group < groups ? partials[u64(group) * sizes.outputs + output] : Total{};
    }
    UNROLL for (int b = 0; b < kBatch; ++b) total.merge(batch[b]);
  }
  Total* cells = reinterpret_cast<Total*>(shared_memory());
  cells[threadIdx.x] = total;
  __syncthreads();
  if (rank > 0 || groups == 0) return;
  for (int other = 1; other < kRanks; ++other) {
    total.merge(cells[other * kMergeColumns + threadIdx.x]);
  }
  finish(output, total);
}

struct MomentsOperands {
  void* workspace;  // unused
  const Moments* partials;
  float* moments;  // (3, channels): the count, mean and biased variance
};

// Any operand struct serves that has those two pointers.
template <class Operands>
__global__ __launch_bounds__(kMergeThreads)
void merge_moments(const MergeSizes sizes, const Operands p) {
  merge_partials(sizes, p.partials, [&](u32 channel, Moments total) {
    const float rows[] = {total.count, total.mean, total.squares / total.count};
    UNROLL for (int row = 0; row < 3; ++row) p.moments[row * sizes.channels + channel] = rows[row];
  });
}
