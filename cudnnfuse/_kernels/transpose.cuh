// Copies several tensors from channels-first to channels-last or back, and casts them on the way.
// Either direction transposes a batch of matrices, tile by tile through shared memory. The dtypes
// are run-time arguments, so that one kernel serves every model.
#pragma once
#include "vector.cuh"

constexpr u32 kThreads = 256, kTileBits = 12, kSteps = (1 << kTileBits) / kThreads;
constexpr u32 kMaxCopies = 16;

enum class DType : u32 { kFloat16, kBFloat16, kFloat32 };

struct Copy {
  const void* source;  // (batch, rows, columns)
  void* target;        // (batch, columns, rows)
  DType source_dtype, target_dtype;
  u32 rows, columns;
  u32 column_bits;  // a tile is 2^column_bits wide, so that it can fit a narrow matrix
  u32 tiles_across, tiles_in_matrix;
  u32 tiles_end;  // the tiles of this copy and of all before it
};

struct Copies {
  void* workspace;  // unused
  Copy of[kMaxCopies];
};

// A thread's elements in a tile of a row-major matrix: one column, in every `row_step`-th row.
struct Walk {
  u32 row, column, row_step;  // within the tile
  u32 rows;                   // of the tile that lie inside the matrix, or 0 if the column does not
  u64 first, stride;          // in elements of the tensor

  DEVICE Walk(u32 matrix, u32 height, u32 width, u32 top, u32 left, u32 column_bits)
      : row(threadIdx.x >> column_bits),
        column(threadIdx.x & ((1 << column_bits) - 1)),
        row_step(kThreads >> column_bits),
        rows(left + column < width ? height - top : 0),
        first((u64(matrix) * height + top + row) * width + left + column),
        stride(u64(row_step) * width) {}

  DEVICE bool has(u32 step) const { return row + step * row_step < rows; }
};

template <class Element>
DEVICE void load_tile(const void* source, const Walk& w, float* cells, u32 pitch) {
  Vector<Element, 1> loaded[kSteps];
  UNROLL for (u32 step = 0; step < kSteps; ++step) {
    // Outside the matrix it reads element 0, since loads without a predicate all go out together.
    const u64 at = w.has(step) ? w.first + step * w.stride : 0;
    loaded[step] = Vector<Element, 1>::load_shared_by_neighbours(source, at);
  }
  UNROLL for (u32 step = 0; step < kSteps; ++step) {
    cells[(w.row + step * w.row_step) * pitch + w.column] = loaded[step][0];
  }
}

template <class Element>
DEVICE void store_tile(void* target, const Walk& w, const float* cells, u32 pitch) {
  UNROLL for (u32 step = 0; step < kSteps; ++step) {
    const float value = cells[w.column * pitch + w.row + step * w.row_step];
    const auto element = Vector<Element, 1>::rounded({value});
    if (w.has(step)) element.store(target, w.first + step * w.stride, CachePolicy::keep_if(true));
  }
}

struct NoConstants {
  u32 unused;
};

__global__ __launch_bounds__(kThreads, 4) void transpose(const NoConstants,
                                                         const __grid_constant__ Copies copies) {
  float* cells = reinterpret_cast<float*>(shared_memory());
  u32 index = 0, tiles_before = 0;
  // The last copy is repeated to fill the list, so the last entry always has the total.
  for (u32 tile = blockIdx.x; tile < copies.of[kMaxCopies - 1].tiles_end; tile += gridDim.x) {
    while (tile >= copies.of[index].tiles_end) tiles_before = copies.of[index++].tiles_end;
    const Copy& c = copies.of[index];
    const u32 row_bits = kTileBits - c.column_bits;
    const u32 matrix = (tile - tiles_before) / c.tiles_in_matrix;
    const u32 in_matrix = (tile - tiles_before) % c.tiles_in_matrix;
    const u32 top = in_matrix / c.tiles_across << row_bits;
    const u32 left = in_matrix % c.tiles_across << c.column_bits;
    const u32 pitch = (1 << c.column_bits) + 1;  // An odd pitch spreads a column over the banks.
    const Walk in(matrix, c.rows, c.columns, top, left, c.column_bits);
    switch (c.source_dtype) {
      case DType::kFloat16: load_tile<Float16>(c.source, in, cells, pitch); break;
      case DType::kBFloat16: load_tile<BFloat16>(c.source, in, cells, pitch); break;
      case DType::kFloat32: load_tile<Float32>(c.source, in, cells, pitch);
    }
    __syncthreads();
    const Walk out(matrix, c.columns, c.rows, left, top, row_bits);
    switch (c.target_dtype) {
      case DType::kFloat16: store_tile<Float16>(c.target, out, cells, pitch); break;
      case DType::kBFloat16: store_tile<BFloat16>(c.target, out, cells, pitch); break;
      case DType::kFloat32: store_tile<Float32>(c.target, out, cells, pitch);
    }
    __syncthreads();
  }
}
