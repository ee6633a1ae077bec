// A sum of up to three matrix products, finished before it leaves the chip.
//
// A block keeps its columns and walks down the rows, a tile of 128 at a time. Its copies run on into
// the next tiles while it finishes one. Neighbouring blocks take the same rows, and find them in L2.
// It keeps its columns of the right operands if they fit. Instructions limit it as much as memory does.
#pragma once
#include "finish.cuh"
#include "matrix.cuh"

struct ProductSize {
  u32 rows, columns;
};

struct ProductOperands {
  void* workspace;  // unused
  Matrix lefts[3], rights[3];  // the right ones are dense
  Scaling scaling;
  Ends ends;
  const u8* flags;  // of the result's columns, if the launch is conditional
  float* column_sums;  // (parts, 2, columns), where the blocks that take the same rows make a part
};

// The first of a block's tiles, and the distance to each next one.
struct Walk {
  u32 top, left, stride;

  DEVICE Walk(ProductSize size, u32 columns) {
    const u32 across = ceil_div(size.columns, columns);
    top = blockIdx.x / across * kTileRows, left = blockIdx.x % across * columns;
    stride = gridDim.x / across * kTileRows;
  }
};

// Fills one stage after the other. The results of rows past the end are dropped.
template <int kProducts, Depth kRight, int kSquares, bool kKeepsRight, bool kIsWindows>
struct Feed {
  const ProductOperands& io;
  Walk walk;
  Panel* to_keep;  // null after the first tile
  u32 product = 0, depth = 0;
  const u8* rows[kTileRows / kRowsAtOnce];

  template <class Stage>
  DEVICE void operator()(Stage& stage) {
    const Matrix &left = io.lefts[product], &right = io.rights[product];
    if (depth == 0) left.find_rows(rows, walk.top);
    const Matrix::Chunk chunk = left.chunk<kIsWindows>(depth);
    UNROLL for (int i = 0; i < 4; ++i) {
      copy_chunk<kIsWindows>(place(stage.left(), i), rows[i] + chunk.offset, chunk.bytes);
    }
    if (!kKeepsRight) copy_right(right, stage.right());
    if (kKeepsRight && to_keep) copy_right(right, to_keep), to_keep += kSquares;
    if ((depth += kSide) < left.columns) return;
    depth = 0;
    if (kProducts == 1 || ++product == kProducts) product = 0, walk.top += walk.stride, to_keep = nullptr;
  }

  // Only what lies past the depth must be zeros.
  DEVICE void copy_right(const Matrix& right, Panel* panels) const {
    constexpr bool kIsAcross = kRight == Depth::kAcross;
    UNROLL for (int i = 0; i < 2 * kSquares; ++i) {
      const u32 row = own_row() + (kIsAcross ? walk.left + i * kRowsAtOnce : depth + i % 2 * kRowsAtOnce);
      const u32 column = 8 * own_chunk() + (kIsAcross ? depth : walk.left + i / 2 * kSide);
      const u32 at = lesser(row, right.rows - 1) * right.columns + lesser(column, right.columns - 8);
      const bool exists = kIsAcross ? column < right.columns : row < right.rows;
      copy_async(&place(panels, i), reinterpret_cast<const u16*>(right.data) + at, exists ? 16 : 0);
    }
  }

  static DEVICE Panel::Chunk& place(Panel* panels, int i) {
    return panels[i / 2].chunk(i % 2 * kRowsAtOnce + own_row(), own_chunk());
  }
};

// Where a warp trades eight rows of its sums, so that each thread gets eight neighbours. The
// columns are permuted against bank conflicts, both ways.
template <int kSquares>
struct Exchange {
  float values[8][kSquares * kSide];

  DEVICE float* at(int row, int column) { return &values[row][column ^ row % 4 * 8 ^ column / 32 % 2 * 4]; }

  DEVICE void put(const Square (&sums)[kSquares], int half) {
    using Pair = Vector<Float32, 2>;
    __syncwarp();
    UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int own = 2 * half; own < 32; own += 4) {
      *reinterpret_cast<Pair*>(at(threadIdx.x % 32 / 4, i * kSide + Square::column(own))) =
          Pair::rounded({sums[i].values[own], sums[i].values[own + 1]});
    }
    __syncwarp();
  }

  DEVICE void get(float (&results)[8], int row, int column) {
    UNROLL for (int first = 0; first < 8; first += 4) {
      const auto quad = *reinterpret_cast<Vector<Float32, 4>*>(at(row, column + first));
      UNROLL for (int lane = 0; lane < 4; ++lane) results[first + lane] = quad[lane];
    }
  }
};

// A thread's sums down its eight columns: of the values, and of their squares.
struct ColumnSums {
  float sums[2][8] = {};

  DEVICE void add(const float (&values)[8]) {
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      sums[0][lane] += values[lane];
      sums[1][lane] = fmaf(values[lane], values[lane], sums[1][lane]);
    }
  }

  // The block adds its threads' sums in a fixed order, in the shared memory of its stages.
  template <int kColumns>
  DEVICE void store(float* parts, u32 left, u32 columns) const {
    constexpr int kAcross = kColumns / 8;
    auto* shares = reinterpret_cast<float(*)[2][kColumns]>(shared_memory());
    __syncthreads();
    UNROLL for (int power = 0; power < 2; ++power) UNROLL for (int lane = 0; lane < 8; ++lane) {
      shares[threadIdx.x / kAcross][power][threadIdx.x % kAcross * 8 + lane] = sums[power][lane];
    }
    __syncthreads();
    const u32 power = threadIdx.x / kColumns, own = threadIdx.x % kColumns;
    if (power >= 2 || left + own >= columns) return;
    float sum = 0.f;
    UNROLL for (int row = 0; row < kThreads / kAcross; ++row) sum += shares[row][power][own];
    parts[(blockIdx.x / ceil_div(columns, kColumns) * 2 + power) * columns + left + own] = sum;
  }
};

template <class Finisher, int kProducts, Depth kRight, int kSquares, int kStages, bool kKeepsRight, bool kIsWindows>
__global__ void __launch_bounds__(kThreads, kResident<kSquares>)
    product(const ProductSize size, const __grid_constant__ ProductOperands io) {
  using Element = typename Finisher::Element;
  using Own = Stage<kKeepsRight ? 0 : kSquares>;
  constexpr int kColumns = kSquares * kSide, kAcross = kColumns / 8, kDown = 32 / kAcross;
  constexpr int kOfHalf = 8 / kDown;  // a thread's rows among eight of its warp's

  Own* stages = reinterpret_cast<Own*>(shared_memory());
  auto* exchanges = reinterpret_cast<Exchange<kSquares>*>(stages + kStages);
  auto& coefficients = *reinterpret_cast<Coefficients<kColumns>*>(exchanges + kThreads / 32);
  Panel* kept = reinterpret_cast<Panel*>(&coefficients + 1);
  const Walk walk(size, kColumns);
  const u32 half = own_warpgroup(), warp = threadIdx.x / 32, down = threadIdx.x % 32 / kAcross;
  const u32 column = threadIdx.x % kAcross * 8;
  const Finisher finisher{io.ends, size.rows, size.columns, walk.left + column};
  const int first_steps = ceil_div(io.lefts[0].columns, kSide);
  const int steps = first_steps + (kProducts - 1) * ceil_div(io.lefts[1].columns, kSide);

  u32 top = walk.top;
  int step = 0;
  Square sums[kSquares] = {};
  typename Finisher::Inputs inputs[2 * kOfHalf];
  ColumnSums column_sums;

  auto row_of = [&](int i) { return top + 16 * warp + i * kDown + down; };
  auto load_inputs = [&] {
    UNROLL for (int i = 0; i < 2 * kOfHalf; ++i) {
      if (finisher.exists(row_of(i))) inputs[i] = finisher.load(row_of(i));
    }
  };
  auto set_up = [&] {
    load_inputs();
    coefficients.template find<Element>(io.scaling, kProducts > 1, walk.left, size.columns, top == 0);
  };
  auto rescale = [&] {
    float weights[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      weights[i] = finisher.scale_of(lesser(top + half * kSide + Square::row(2 * i), size.rows - 1));
    }
    UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int at = 0; at < 32; ++at) {
      sums[i].values[at] *= coefficients.ratio[i * kSide + Square::column(at)] * weights[at / 2 % 2];
    }
  };
  auto begin = [&](Own& stage) {
    if (kProducts > 1 && step == first_steps) rescale();
    const Panel* right = kKeepsRight ? kept + step * kSquares : stage.right();
    multiply<Element, Depth::kAcross, kRight>(sums, stage.left()[half], right, true);
  };
  auto end = [&](Own&) {
    await_products(sums);
    if (++step < steps) return;
    UNROLL for (int i = 0; i < 2 * kOfHalf; ++i) {
      if (i % kOfHalf == 0) exchanges[warp].put(sums, i / kOfHalf);
      float values[8];
      exchanges[warp].get(values, i % kOfHalf * kDown + down, column);
      finisher.finish(row_of(i), values, inputs[i], coefficients, column);
      if (Finisher::kHasColumnSums && finisher.exists(row_of(i))) column_sums.add(values);
    }
    UNROLL for (Square& square : sums) square = {};
    step = 0, top += walk.stride;
    load_inputs();
  };

  const Feed<kProducts, kRight, kSquares, kKeepsRight, kIsWindows> feed{io, walk, kept};
  await_earlier_kernel();
  if (Finisher::kIsConditional && !any_flagged<kColumns>(io.flags, walk.left, size.columns)) return;
  pipeline<kStages>(stages, steps * ceil_div(size.rows - top, walk.stride), feed, set_up, begin, end);
  if constexpr (Finisher::kHasColumnSums) column_sums.store<kColumns>(io.column_sums, walk.left, size.columns);
}

// The same steps on a convolution's stored output. A block takes one tile.
template <class Finisher, int kSquares>
__global__ void __launch_bounds__(kThreads, 2)
    no_product(const ProductSize size, const __grid_constant__ ProductOperands io) {
  constexpr int kColumns = kSquares * kSide, kAcross = kColumns / 8, kDown = kThreads / kAcross;
  // Rows whose loads are in flight together. A residual takes the registers of half of them.
  constexpr int kBatch = Finisher::kHasResidual ? 4 : kTileRows / kDown;

  auto& coefficients = *reinterpret_cast<Coefficients<kColumns>*>(shared_memory());
  const Walk walk(size, kColumns);
  const u32 column = threadIdx.x % kAcross * 8;
  const Finisher finisher{io.ends, size.rows, size.columns, walk.left + column};
  await_earlier_kernel();
  ROLLED for (u32 down = 0; down < kTileRows; down += kBatch * kDown) {
    typename Finisher::Inputs inputs[kBatch];
    auto row_of = [&](int i) { return walk.top + down + i * kDown + threadIdx.x / kAcross; };
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (finisher.exists(row_of(i))) inputs[i] = finisher.load(row_of(i));
    }
    if (down == 0) {
      coefficients.template find<typename Finisher::Element>(io.scaling, false, walk.left, size.columns, walk.top == 0);
      __syncthreads();
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      float values[8] = {};
      finisher.finish(row_of(i), values, inputs[i], coefficients, column);
    }
  }
}
