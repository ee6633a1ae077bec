// Copies several tensors from channels-first to channels-last or back, and casts them on the way.
// Either direction transposes a batch of matrices. The dtypes are run-time arguments, so that one
// kernel serves every model.
//
// A large matrix goes through shared memory, tile by tile. A narrow one, such as a filter's 3 x 3
// window, would leave most of a tile empty. Its target is cut into runs of a tile's size instead,
// and each thread gathers its elements through L1. A copy that keeps its layout is a batch of
// 1 x 1 matrices.
#pragma once
#include "divider.cuh"
#include "vector.cuh"

constexpr u32 kThreads = 256, kTileBits = 12, kSteps = (1 << kTileBits) / kThreads;
constexpr u32 kMaxCopies = 48;  // as many as fit in 4 KB of kernel parameters

enum class DType : u32 { kFloat16, kBFloat16, kFloat32 };

struct Copy {
  void* target;        // (batch, columns, rows)
  const void* source;  // (batch, rows, columns)
  DType source_dtype, target_dtype;
  u32 rows, columns, elements;
  u32 column_bits;  // a tile is 2^column_bits wide; 0 if the elements are gathered
  u32 tiles_across, tiles_in_matrix;
  Divider by_rows, by_columns;
  u32 tiles_end;  // the tiles of this copy and of all before it
};

struct Copies {
  void* workspace;  // unused
  u32 count;
  Copy of[kMaxCopies];
};

constexpr u32 kOutside = ~0u;  // the index of an element that lies outside the tensor

// A thread's elements in a tile of a row-major matrix: one column, in every `row_step`-th row.
struct Walk {
  u32 row, column, row_step;  // within the tile
  u32 rows;                   // of the tile that lie inside the matrix, or 0 if the column does not
  u32 first, stride;          // in elements of the tensor

  DEVICE Walk(u32 matrix, u32 height, u32 width, u32 top, u32 left, u32 column_bits)
      : row(threadIdx.x >> column_bits),
        column(threadIdx.x & ((1 << column_bits) - 1)),
        row_step(kThreads >> column_bits),
        rows(left + column < width ? height - top : 0),
        first((matrix * height + top + row) * width + left + column),
        stride(row_step * width) {}

  DEVICE u32 row_at(u32 step) const { return row + step * row_step; }
  DEVICE u32 operator()(u32 step) const {
    return row_at(step) < rows ? first + step * stride : kOutside;
  }
};

using Values = float[kSteps];

template <class Element, class Index>
DEVICE void load_as(const void* source, Index index, Values& values) {
  UNROLL for (u32 step = 0; step < kSteps; ++step) {
    // Outside the tensor it reads element 0, since loads without a predicate all go out together.
    const u32 at = index(step);
    values[step] = Vector<Element, 1>::load_shared_by_neighbours(source, at == kOutside ? 0 : at)[0];
  }
}

template <class Index>
DEVICE void load(const Copy& c, Index index, Values& values) {
  switch (c.source_dtype) {
    case DType::kFloat16: return load_as<Float16>(c.source, index, values);
    case DType::kBFloat16: return load_as<BFloat16>(c.source, index, values);
    default: return load_as<Float32>(c.source, index, values);
  }
}

template <class Element, class Index>
DEVICE void store_as(void* target, Index index, const Values& values) {
  UNROLL for (u32 step = 0; step < kSteps; ++step) {
    const auto element = Vector<Element, 1>::rounded({values[step]});
    if (index(step) != kOutside) element.store(target, index(step), CachePolicy::keep_if(true));
  }
}

template <class Index>
DEVICE void store(const Copy& c, Index index, const Values& values) {
  switch (c.target_dtype) {
    case DType::kFloat16: return store_as<Float16>(c.target, index, values);
    case DType::kBFloat16: return store_as<BFloat16>(c.target, index, values);
    default: return store_as<Float32>(c.target, index, values);
  }
}

DEVICE void gather(const Copy& c, u32 run) {
  auto in_target = [&](u32 step) {
    const u32 at = (run << kTileBits) + step * kThreads + threadIdx.x;
    return at < c.elements ? at : kOutside;
  };
  auto in_source = [&](u32 step) {
    const u32 at = in_target(step), line = c.by_rows(at), matrix = c.by_columns(line);
    const u32 row = at - line * c.rows, column = line - matrix * c.columns;
    return at == kOutside ? kOutside : (matrix * c.rows + row) * c.columns + column;
  };
  Values values;
  load(c, in_source, values);
  store(c, in_target, values);
}

DEVICE void transpose_tile(const Copy& c, u32 tile) {
  float* cells = reinterpret_cast<float*>(shared_memory());
  const u32 row_bits = kTileBits - c.column_bits;
  const u32 matrix = tile / c.tiles_in_matrix, in_matrix = tile % c.tiles_in_matrix;
  const u32 top = in_matrix / c.tiles_across << row_bits;
  const u32 left = in_matrix % c.tiles_across << c.column_bits;
  const u32 pitch = (1 << c.column_bits) + 1;  // An odd pitch spreads a column over the banks.
  Values values;
  const Walk in(matrix, c.rows, c.columns, top, left, c.column_bits);
  load(c, in, values);
  UNROLL for (u32 step = 0; step < kSteps; ++step)
    cells[in.row_at(step) * pitch + in.column] = values[step];
  __syncthreads();
  const Walk out(matrix, c.columns, c.rows, left, top, row_bits);
  UNROLL for (u32 step = 0; step < kSteps; ++step)
    values[step] = cells[out.column * pitch + out.row_at(step)];
  __syncthreads();
  store(c, out, values);
}

struct NoConstants {
  u32 unused;
};

__global__ __launch_bounds__(kThreads, 4) void transpose(const NoConstants,
                                                         const __grid_constant__ Copies copies) {
  for (u32 tile = blockIdx.x; tile < copies.of[copies.count - 1].tiles_end; tile += gridDim.x) {
    u32 index = 0;  // A binary search finds the copy that this tile belongs to.
    for (u32 last = copies.count - 1; index < last;) {
      const u32 middle = (index + last) / 2;
      if (tile < copies.of[middle].tiles_end) {
        last = middle;
      } else {
        index = middle + 1;
      }
    }
    const Copy& c = copies.of[index];
    const u32 tiles_before = index ? copies.of[index - 1].tiles_end : 0;
    if (c.column_bits) {
      transpose_tile(c, tile - tiles_before);
    } else {
      gather(c, tile - tiles_before);
    }
  }
}
