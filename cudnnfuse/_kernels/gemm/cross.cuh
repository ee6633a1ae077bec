// The product of one tall matrix's transpose with another, and the first one's column sums.
//
// The rows are cut into parts. A block takes one tile of one part, and `add_parts` adds the parts
// in a fixed order. A part is the product, row by row, and then the sums.
#pragma once
#include "matrix.cuh"

struct CrossSize {
  u32 steps;  // of 64 rows, in a part
};

struct CrossOperands {
  void* workspace;  // unused
  Matrix left, right;
  float* parts;
  const u8* flags;  // of the left matrix's columns, or null if the launch is not conditional
  const float* centres;  // subtracted from the right matrix's columns before the product; may be null
};

// Copies panels that lie side by side, from one band of 64 rows after the other.
template <int kCount, bool kIsWindows>
struct Strip {
  const Matrix& matrix;
  Matrix::Chunk chunks[kCount];

  DEVICE Strip(const Matrix& matrix, u32 left) : matrix(matrix) {
    UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = matrix.chunk<kIsWindows>(left + i * kSide);
  }

  DEVICE void copy_to(Panel* panels, u32 top) const {
    const u8* starts[kSide / kRowsAtOnce];
    matrix.find_rows(starts, top);
    UNROLL for (int down = 0; down < 2; ++down) UNROLL for (int i = 0; i < kCount; ++i) {
      const u32 row = down * kRowsAtOnce + own_row();
      copy_chunk<kIsWindows>(panels[i].chunk(row, own_chunk()), starts[down] + chunks[i].offset,
                             top + row < matrix.rows ? chunks[i].bytes : 0);
    }
  }
};

// Whether any of a block's columns has a centre other than zero. Every warp finds the same answer.
template <int kSquares>
DEVICE bool any_centre(const float* centres, u32 left, u32 width) {
  u32 bits = 0;
  UNROLL for (int i = 0; i < 2 * kSquares; ++i) {
    bits |= __float_as_uint(centres[lesser(left + 32 * i + threadIdx.x % 32, width - 1)]);
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) bits |= __shfl_xor_sync(~0u, bits, distance);
  return bits;
}

// The block centres the panels in place. The difference is exact for a value within a factor of two
// of its centre. Rows past the end stop being zeros, but those of the left matrix still are.
template <class Element, int kSquares>
DEVICE void subtract_centres(Panel* panels, const float* centres, u32 left, u32 width) {
  ROLLED for (int i = 0; i < 2 * kSquares; ++i) {
    const u32 column = left + i / 2 * kSide + 8 * own_chunk();
    if (column >= width) continue;
    Panel::Chunk& chunk = panels[i / 2].chunk(i % 2 * kRowsAtOnce + own_row(), own_chunk());
    Panel::Chunk own = chunk;
    UNROLL for (int word = 0; word < Panel::Chunk::kWords; ++word) {
      const auto pair = Vector<Float32, 2>::load_shared_by_neighbours(centres, column / 2 + word);
      own.words[word] = Element::round(Element::get(own.words, 2 * word) - pair[0],
                                       Element::get(own.words, 2 * word + 1) - pair[1]);
    }
    chunk = own;
  }
  fence_for_tensor_cores();
  __syncthreads();
}

// If the left matrix is of windows, its sums are left at zero.
template <class Element, int kSquares, int kStages, bool kIsWindows>
__global__ void __launch_bounds__(kThreads, kResident<kSquares>)
    cross(const CrossSize size, const __grid_constant__ CrossOperands io) {
  const u32 height = io.left.columns, width = io.right.columns, half = own_warpgroup();
  const u32 across = ceil_div(width, kSquares * kSide), tiles = across * ceil_div(height, kTileRows);
  const u32 part = blockIdx.x / tiles, tile = blockIdx.x % tiles, first_step = part * size.steps;
  const u32 top = tile / across * kTileRows, left = tile % across * kSquares * kSide;
  const int steps = lesser(size.steps, ceil_div(io.left.rows, kSide) - first_step);
  if (io.flags) {
    await_earlier_kernel();
    if (!any_flagged<kTileRows>(io.flags, top, height)) return;
  }

  // The tensor cores round towards zero, which over a part would add up. So they sum one step.
  Square totals[kSquares] = {}, latest[kSquares] = {};
  float column_sums[2][8] = {};

  // The blocks of one band of the result share its column sums out.
  auto takes_sums = [&](u32 panel) { return tile % across == panel % across && top + panel * kSide < height; };
  const bool sums_panel[2] = {takes_sums(0), takes_sums(1)};

  const Strip<2, kIsWindows> lefts(io.left, top);
  const Strip<kSquares, false> rights(io.right, left);
  u32 next_row = first_step * kSide;
  auto fill = [&](Stage<kSquares>& stage) {
    lefts.copy_to(stage.left(), next_row);
    rights.copy_to(stage.right(), next_row);
    next_row += kSide;
  };
  bool has_centres = false;
  auto set_up = [&] { has_centres = !kIsWindows && io.centres && any_centre<kSquares>(io.centres, left, width); };
  auto begin = [&](Stage<kSquares>& stage) {
    if (has_centres) subtract_centres<Element, kSquares>(stage.right(), io.centres, left, width);
    multiply<Element, Depth::kDown, Depth::kDown>(latest, stage.left()[half], stage.right(), false);
  };
  auto end = [&](Stage<kSquares>& stage) {
    UNROLL for (int i = 0; i < 2; ++i) {
      if (kIsWindows || !sums_panel[i]) continue;
      const int row = own_row(), at = own_chunk();
      const Panel::Chunk upper = stage.left()[i].chunk(row, at);
      const Panel::Chunk lower = stage.left()[i].chunk(row + kRowsAtOnce, at);
      UNROLL for (int lane = 0; lane < 8; ++lane) {
        column_sums[i][lane] += Element::get(upper.words, lane) + Element::get(lower.words, lane);
      }
    }
    await_products(latest);
    UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int at = 0; at < 32; ++at) {
      totals[i].values[at] += latest[i].values[at];
    }
  };
  pipeline<kStages>(reinterpret_cast<Stage<kSquares>*>(shared_memory()), steps, fill, set_up, begin, end);

  float* result = io.parts + u64(part) * height * (width + 1);
  UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int at = 0; at < 32; at += 2) {
    const u32 row = top + half * kSide + Square::row(at);
    const u32 column = left + i * kSide + Square::column(at);
    if (row < height && column < width) {
      Vector<Float32, 2>::rounded({totals[i].values[at], totals[i].values[at + 1]})
          .store(result, (row * width + column) / 2, CachePolicy::keep_if(true));
    }
  }
  __syncthreads();  // the stages are free for other uses
  auto* shares = reinterpret_cast<float(*)[kTileRows]>(shared_memory());
  UNROLL for (int i = 0; i < 2; ++i) UNROLL for (int lane = 0; lane < 8; ++lane) {
    shares[own_row()][i * kSide + 8 * own_chunk() + lane] = column_sums[i][lane];
  }
  __syncthreads();
  if (threadIdx.x < kTileRows && takes_sums(threadIdx.x / kSide) && top + threadIdx.x < height) {
    float sum = 0.f;
    UNROLL for (int row = 0; row < kRowsAtOnce; ++row) sum += shares[row][threadIdx.x];
    result[height * width + top + threadIdx.x] = sum;
  }
}

struct PartsSize {
  u32 parts, quads;  // a part has so many times four numbers
};

struct PartsOperands {
  void* workspace;  // unused
  const float* parts;
  float* totals;
};

// Eight threads share a quad, so that few loads wait for each other.
__global__ void __launch_bounds__(kThreads, 4) add_parts(const PartsSize size, const PartsOperands io) {
  await_earlier_kernel();
  using Quad = Vector<Float32, 4>;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 quad = thread / 32 * 4 + thread % 4, sharer = thread % 32 / 4;
  float sums[4] = {};
  ROLLED for (u32 first = sharer; first < size.parts; first += 8 * 8) {
    Quad shares[8] = {};
    UNROLL for (u32 i = 0, part = first; i < 8; ++i, part += 8) {
      if (quad >= size.quads || part >= size.parts) continue;
      shares[i] = Quad::load_shared_by_neighbours(io.parts, u64(part) * size.quads + quad);
    }
    UNROLL for (const Quad& share : shares) UNROLL for (int lane = 0; lane < 4; ++lane) sums[lane] += share[lane];
  }
  UNROLL for (int distance = 4; distance < 32; distance *= 2) UNROLL for (float& sum : sums) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  if (quad < size.quads && sharer == 0) {
    Quad::rounded(sums).store(io.totals, quad, CachePolicy::keep_if(true));
  }
}
