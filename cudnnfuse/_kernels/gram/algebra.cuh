// The small matrices of the Gram route, in fp32. See _ops/gram.py for the formulas.
#pragma once
#include "matrix.cuh"
#include "norm.cuh"

constexpr int kAlgebraThreads = 512;
constexpr int kFiltersOfBlock = kColumnsOfFlag;

struct GramSize {
  u32 rows, channels, filters;
};

// What forward leaves for backward.
struct Reserve {
  float *scale, *shift, *invstd;  // of each filter; `scale` and `invstd` are 0 if its output is constant
  float* grad_scale;              // `scale` as backward needs it, also where the output is constant
  float* means;                   // of the input's channels
  float* centres;                 // a channel's mean rounded to 16 bits, or 0 unless it is far from zero
  float* centred_means;           // the mean less the centre, which keeps bits that `means` has lost
  float* covariances;             // of each filter's output with each channel

  DEVICE Reserve(float* start, GramSize size)
      : scale(start), shift(scale + size.filters), invstd(shift + size.filters),
        grad_scale(invstd + size.filters), means(grad_scale + size.filters),
        centres(means + size.channels), centred_means(centres + size.channels),
        covariances(centred_means + size.channels) {}
};

// What the Gram matrix gives for the filters' outputs.
struct Estimates {
  float *means, *squares;  // the squares are summed about the mean
  u8* flags;               // one for each block of filters, set if it needs the second pass

  DEVICE Estimates(float* start, GramSize size)
      : means(start), squares(means + size.filters),
        flags(reinterpret_cast<u8*>(squares + size.filters)) {}
};

template <class Combine>
DEVICE float across_warp(float value, Combine combine) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

DEVICE float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

// One element of a split-K GEMM's result, added in fp64 over every `step`-th split from `first` on.
DEVICE double sum_of_splits(const float* number, u32 split_floats, u32 splits, u32 first = 0, u32 step = 1) {
  double sum = 0;
  _Pragma("unroll 8") for (u32 split = first; split < splits; split += step) sum += number[u64(split) * split_floats];
  return sum;
}

template <class Element>
DEVICE float element_at(const void* matrix, u32 at) {
  return Vector<Element, 1>::load_shared_by_neighbours(matrix, at)[0];
}

// A few rows times a matrix, by a whole block: `rows` is (k_size, kRows), and `quad_at(step, quad)`
// gives four of the matrix's columns. The result, (kRows, width), is at the start of `scratch`.
template <int kRows, class QuadAt>
DEVICE void few_rows_times(const float* rows, u32 k_size, u32 width, float* scratch, QuadAt quad_at) {
  using Quad = Vector<Float32, 4>;
  constexpr int kBatch = 64 / kRows;  // loads in flight together, as few blocks run
  const u32 quads = width / 4, slices = kAlgebraThreads / quads;
  const u32 quad = threadIdx.x % quads, slice = threadIdx.x / quads;
  if (slice < slices) {
    float sums[kRows][4] = {};
    using Right = decltype(quad_at(0, 0));
    auto add = [&](u32 step, const Right right) {
      UNROLL for (int first = 0; first < kRows; first += 4) {
        const Quad left = *reinterpret_cast<const Quad*>(rows + step * kRows + first);
        UNROLL for (int row = 0; row < 4; ++row) UNROLL for (int lane = 0; lane < 4; ++lane) {
          sums[first + row][lane] = fmaf(left[row], right[lane], sums[first + row][lane]);
        }
      }
    };
    u32 step = slice;
    ROLLED for (; step + (kBatch - 1) * slices < k_size; step += kBatch * slices) {
      Right rights[kBatch];
      UNROLL for (int i = 0; i < kBatch; ++i) rights[i] = quad_at(step + i * slices, quad);
      UNROLL for (int i = 0; i < kBatch; ++i) add(step + i * slices, rights[i]);
    }
    ROLLED for (; step < k_size; step += slices) add(step, quad_at(step, quad));
    UNROLL for (int row = 0; row < kRows; ++row) {
      reinterpret_cast<Quad*>(scratch)[(slice * kRows + row) * quads + quad] = Quad::rounded(sums[row]);
    }
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < kRows * width; at += kAlgebraThreads) {
    float sum = 0.f;
    for (u32 each = 0; each < slices; ++each) sum += scratch[each * kRows * width + at];
    scratch[at] = sum;
  }
  __syncthreads();
}
