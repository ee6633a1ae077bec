// Adds up the rows of a few small matrices, in a fixed order: the gradients that a group or
// instance norm's backward has written for each sample.
#pragma once
#include "sums.cuh"

constexpr int kMaxJobs = 7;

enum class Dtype : int { kFloat32, kFloat16, kBFloat16 };

// Row r of the result is the sum of `rows` consecutive rows, from row r * rows on.
struct Job {
  int first_block, outputs, rows, sharers;  // `sharers` is log2 of the threads for each output
  Dtype dtype;
};

struct Jobs {
  Job of[kMaxJobs];
  int count, channels;
};

struct SumRowsOperands {
  void* workspace;  // unused
  const float* matrices[kMaxJobs];
  void* results[kMaxJobs];
};

__global__ void sum_rows(const __grid_constant__ Jobs jobs,
                         const __grid_constant__ SumRowsOperands io) {
  int index = 0;
  UNROLL for (int i = 1; i < kMaxJobs; ++i)
    index += i < jobs.count && int(blockIdx.x) >= jobs.of[i].first_block;
  const Job& job = jobs.of[index];
  const int per_block = blockDim.x >> job.sharers;
  const int first = (blockIdx.x - job.first_block) * per_block;
  const int outputs = lesser(per_block, job.outputs - first);

  // A block makes one round of `reduce`, so each thread serves a single output.
  const int own = first + lesser(int(threadIdx.x >> job.sharers), outputs - 1);
  const int row = own / jobs.channels;
  const float* column = io.matrices[index] + u64(row) * (job.rows - 1) * jobs.channels + own;
  await_earlier_kernel();
  reduce<Kind::kGradient, 8>(
      outputs, {job.rows}, job.sharers,
      [&](int, int i) { return Pair{column[u64(i) * jobs.channels]}; },
      [&](int, Pair total) {
        if (job.dtype == Dtype::kFloat32) {
          static_cast<float*>(io.results[index])[own] = total.first;
        } else {
          const u32 word = job.dtype == Dtype::kFloat16 ? Float16::round(total.first, 0.f)
                                                        : BFloat16::round(total.first, 0.f);
          static_cast<u16*>(io.results[index])[own] = u16(word);
        }
      });
}
