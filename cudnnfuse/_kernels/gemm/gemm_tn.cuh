// The split-K GEMM A' * B of two tall matrices, and A's column sums.
//
// K runs down the rows, which are cut into splits. A block computes one tile of one split, and
// `reduce_splits` adds the splits in a fixed order. A split's result is row-major, and the sums follow it.
#pragma once
#include "operand_load.cuh"

struct GemmTnSize {
  u32 steps;  // of 64 rows, in a split
};

struct GemmTnOperands {
  void* workspace;  // unused
  Matrix a, b;
  float* splits;
  const u8* flags;  // of A's columns, or null if the launch is not conditional
  const float* centres;  // subtracted from B's columns before the GEMM; may be null
  LoadOperands load;     // of A
  u32 is_gram;           // B is A, and has no centres
  u32 has_maps;
  TensorMap maps[2];  // of A and B
};

// Copies kCount neighbouring panels of a matrix, 64 rows at each call.
template <int kCount, bool kIm2col>
struct PanelLoader {
  const Matrix& matrix;
  Matrix::Chunk chunks[kCount];

  DEVICE PanelLoader(const Matrix& matrix, u32 left) : matrix(matrix) {
    UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = matrix.chunk<kIm2col>(left + i * kSide);
  }

  DEVICE void copy_to(Panel* panels, u32 top) const {
    const u8* starts[kSide / kRowsAtOnce];
    matrix.find_rows(starts, top);
    UNROLL for (int down = 0; down < 2; ++down) UNROLL for (int i = 0; i < kCount; ++i) {
      const u32 row = down * kRowsAtOnce + own_row();
      copy_chunk<kIm2col>(panels[i].chunk(row, own_chunk()), starts[down] + chunks[i].offset,
                             top + row < matrix.rows ? chunks[i].bytes : 0);
    }
  }
};

// Copies one step of a block's tile after another.
template <int kPanels, bool kIm2col>
struct SplitLoader {
  static constexpr u32 kPanelsOfStep = 2 + kPanels;
  const GemmTnOperands& io;
  const u32 top, left;  // the tile's first columns of A and of B
  const bool shares_panels;  // B's are A's, as on the diagonal of a Gram matrix
  u32 row;
  const PanelLoader<2, kIm2col> a{io.a, top};
  const PanelLoader<kPanels, false> b{io.b, left};

  DEVICE bool uses_tma() const { return kHasTma && !kIm2col && io.has_maps; }

  // A panel beyond its matrix is not copied. Whatever lies there gives results that are dropped.
  DEVICE void copy_with_tma(Stage<kPanels>& stage, u32 panel, CopyBarrier& barrier) const {
    const bool is_of_b = panel >= 2;
    const Matrix& matrix = is_of_b ? io.b : io.a;
    const u32 column = (is_of_b ? left : top) + panel % 2 * kSide;
    const bool is_needed = column < matrix.columns && !(is_of_b && shares_panels);
    barrier.expect(is_needed * sizeof(Panel));
    if (is_needed) matrix.copy_with_tma(stage.panels[panel], io.maps[is_of_b], barrier, row, column);
  }

  DEVICE void copy(Stage<kPanels>& stage) const {
    a.copy_to(stage.a(), row);
    if (!shares_panels) b.copy_to(stage.b(), row);
  }

  DEVICE void advance() { row += kSide; }
};

// Whether any of a block's columns has a centre other than zero. Every warp finds the same answer.
template <int kPanels>
DEVICE bool any_centre(const float* centres, u32 left, u32 width) {
  u32 bits = 0;
  UNROLL for (int i = 0; i < 2 * kPanels; ++i) {
    bits |= __float_as_uint(centres[lesser(left + 32 * i + threadIdx.x % 32, width - 1)]);
  }
  UNROLL for (int distance = 1; distance < 32; distance *= 2) bits |= __shfl_xor_sync(~0u, bits, distance);
  return bits;
}

// The block centres the panels in place. The difference is exact for a value within a factor of two
// of its centre. Rows past the end stop being zeros, but those of A still are.
template <class Element, int kPanels>
DEVICE void subtract_centres(Panel* panels, const float* centres, u32 left, u32 width) {
  ROLLED for (int i = 0; i < 2 * kPanels; ++i) {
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

// If A is an im2col view or has a load, its sums are left at zero.
template <class Element, int kPanels, int kStages, bool kIm2col, class Load>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kPanels>)
    gemm_tn(const GemmTnSize size, const __grid_constant__ GemmTnOperands io) {
  const u32 height = io.a.columns, width = io.b.columns, half = own_warpgroup();
  const u32 across = ceil_div(width, kPanels * kSide), tiles = across * ceil_div(height, kTileRows);
  const u32 split = blockIdx.x / tiles, tile = blockIdx.x % tiles, first_step = split * size.steps;
  const u32 top = tile / across * kTileRows, left = tile % across * kPanels * kSide;
  const int steps = lesser(size.steps, ceil_div(io.a.rows, kSide) - first_step);
  if (io.flags) {
    await_earlier_kernel();
    if (!any_flagged<kTileRows>(io.flags, top, height)) return;
  }

  // The tensor cores round towards zero, and over a split that bias would grow. So they sum only one step.
  Accumulator totals[kPanels] = {}, latest[kPanels] = {};
  float column_sums[2][8] = {};

  // The blocks of one row of tiles divide A's column sums among themselves.
  auto takes_sums = [&](u32 panel) { return tile % across == panel % across && top + panel * kSide < height; };
  const bool sums_panel[2] = {takes_sums(0), takes_sums(1)};

  const bool shares_panels = !Load::kExists && io.is_gram && top == left;
  const SplitLoader<kPanels, kIm2col> loader{io, top, left, shares_panels, first_step * kSide};
  bool has_centres = false;
  auto set_up = [&] { has_centres = !kIm2col && io.centres && any_centre<kPanels>(io.centres, left, width); };
  u32 arrived_row = loader.row;
  auto arrive = [&](Stage<kPanels>& stage) {
    if constexpr (Load::kExists) {
      UNROLL for (int panel = 0; panel < 2; ++panel) {
        apply_load<Element, Load, 1>(io.load, io.a, arrived_row, top + panel * kSide, stage.a() + panel);
      }
      arrived_row += kSide;
      fence_for_tensor_cores();
    }
  };
  auto begin = [&](Stage<kPanels>& stage) {
    if (has_centres) subtract_centres<Element, kPanels>(stage.b(), io.centres, left, width);
    if (top + half * kSide >= height) return;  // This warpgroup's panel lies beyond A.
    start_mma<Element, Major::kMN, Major::kMN>(latest, stage.a()[half], shares_panels ? stage.a() : stage.b(), false);
  };
  auto end = [&](Stage<kPanels>& stage) {
    UNROLL for (int i = 0; i < 2; ++i) {
      if (kIm2col || Load::kExists || !sums_panel[i]) continue;
      const int row = own_row(), at = own_chunk();
      const Panel::Chunk upper = stage.a()[i].chunk(row, at);
      const Panel::Chunk lower = stage.a()[i].chunk(row + kRowsAtOnce, at);
      UNROLL for (int lane = 0; lane < 8; ++lane) {
        column_sums[i][lane] += Element::get(upper.words, lane) + Element::get(lower.words, lane);
      }
    }
    await_mma(latest);
    UNROLL for (int i = 0; i < kPanels; ++i) UNROLL for (int at = 0; at < 32; ++at) {
      totals[i].values[at] += latest[i].values[at];
    }
  };
  auto* stages = reinterpret_cast<Stage<kPanels>*>(shared_memory());
  pipeline<kStages, Load::kExists>(stages, reinterpret_cast<CopyBarrier*>(stages + kStages), steps, loader, set_up, arrive, begin, end);

  float* result = io.splits + u64(split) * height * (width + 1);
  UNROLL for (int i = 0; i < kPanels; ++i) UNROLL for (int at = 0; at < 32; at += 2) {
    const u32 row = top + half * kSide + Accumulator::row(at);
    const u32 column = left + i * kSide + Accumulator::column(at);
    if (row < height && column < width) {
      Vector<Float32, 2>::rounded({totals[i].values[at], totals[i].values[at + 1]})
          .store(result, (row * width + column) / 2, CachePolicy::keep_if(true));
    }
  }
  __syncthreads();  // the stages are free for other uses
  auto* partials = reinterpret_cast<float(*)[kTileRows]>(shared_memory());
  UNROLL for (int i = 0; i < 2; ++i) UNROLL for (int lane = 0; lane < 8; ++lane) {
    partials[own_row()][i * kSide + 8 * own_chunk() + lane] = column_sums[i][lane];
  }
  __syncthreads();
  if (threadIdx.x < kTileRows && takes_sums(threadIdx.x / kSide) && top + threadIdx.x < height) {
    float sum = 0.f;
    UNROLL for (int row = 0; row < kRowsAtOnce; ++row) sum += partials[row][threadIdx.x];
    result[height * width + top + threadIdx.x] = sum;
  }
}

struct ReduceSplitsSize {
  u32 splits, quads;  // a split has 4 * quads numbers
};

struct ReduceSplitsOperands {
  void* workspace;  // unused
  const float* splits;
  float* totals;
};

// Eight threads share a quad, so that few loads wait for each other.
__global__ void __launch_bounds__(kThreads, 4) reduce_splits(const ReduceSplitsSize size, const ReduceSplitsOperands io) {
  await_earlier_kernel();
  using Quad = Vector<Float32, 4>;
  const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 quad = thread / 32 * 4 + thread % 4, sharer = thread % 32 / 4;
  float sums[4] = {};
  ROLLED for (u32 first = sharer; first < size.splits; first += 8 * 8) {
    Quad partials[8] = {};
    UNROLL for (u32 i = 0, split = first; i < 8; ++i, split += 8) {
      if (quad >= size.quads || split >= size.splits) continue;
      partials[i] = Quad::load_shared_by_neighbours(io.splits, u64(split) * size.quads + quad);
    }
    UNROLL for (const Quad& partial : partials) UNROLL for (int lane = 0; lane < 4; ++lane) sums[lane] += partial[lane];
  }
  UNROLL for (int distance = 4; distance < 32; distance *= 2) UNROLL for (float& sum : sums) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  if (quad < size.quads && sharer == 0) {
    Quad::rounded(sums).store(io.totals, quad, CachePolicy::keep_if(true));
  }
}
