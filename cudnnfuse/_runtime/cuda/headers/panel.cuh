// The tensor cores' operands and results, both 64 x 64.
#pragma once
#include "vector.cuh"

constexpr int kSide = 64;

template <class Element>
constexpr bool kIsBFloat = false;
template <>
constexpr bool kIsBFloat<BFloat16> = true;

// Which dimension of an operand is contiguous: K, or the result's M or N.
enum class Major { kK, kMN };

// 16-bit elements in shared memory, on a 1024-byte boundary. Each row's eight chunks are permuted
// by its number, so that neither a row nor a column meets a bank twice.
struct Panel {
  using Chunk = Vector<BFloat16, 8>;  // of either type: only its size counts
  Chunk chunks[kSide][8];

  DEVICE const Chunk& chunk(int row, int at) const { return chunks[row][at ^ row % 8]; }
  DEVICE Chunk& chunk(int row, int at) { return chunks[row][at ^ row % 8]; }
};

// The driver's description of a matrix, from which Hopper's tensor memory accelerator (TMA) copies panels.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

// A thread's fragment of a warpgroup's 64 x 64 result. An even index and the next are neighbours in a row.
struct Accumulator {
  float values[32];

  static DEVICE int row(int at) {
    return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + at / 2 % 2 * 8;
  }
  static DEVICE int column(int at) { return at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2; }
};
