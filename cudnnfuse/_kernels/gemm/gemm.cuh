// A sum of up to three GEMMs A * B, with an epilogue. A is K-major, and B is K-major or N-major.
//
// The kernel is persistent: a block keeps its columns and goes down the rows, a tile of 128 at a time,
// and copies the next tiles while it runs the epilogue. Neighbouring blocks take the same rows, and so
// find A in L2. B stays in shared memory if it fits. Shared memory's bandwidth limits it as much as DRAM's does.
#pragma once
#include "gemm_epilogue.cuh"
#include "operand_load.cuh"

struct GemmSize {
  u32 rows, columns;
};

struct GemmOperands {
  void* workspace;    // unused
  Matrix a[3], b[3];  // each B is dense
  ChannelOperands channels;
  EpilogueOperands epilogue;
  const u8* flags;     // of the result's columns, if the launch is conditional
  float* column_sums;  // (row groups, sums, columns), or Moments; the blocks of a row group take the same rows
  LoadOperands load;   // of the first A
  u32 has_maps;
  TensorMap maps[3][2];  // of each A and its B
};

// A block's first tile, and the number of rows to each next one.
struct TileSchedule {
  u32 top, left, stride;

  DEVICE TileSchedule(GemmSize size, u32 columns) {
    const u32 across = ceil_div(size.columns, columns);
    top = blockIdx.x / across * kTileRows, left = blockIdx.x % across * columns;
    stride = gridDim.x / across * kTileRows;
  }
};

// Copies one step after another. The results of rows past the end are dropped later.
template <int kGemms, Major kMajorOfB, int kPanels, bool kKeepsB, bool kIm2col>
struct StageLoader {
  static constexpr bool kIsKMajor = kMajorOfB == Major::kK;
  static constexpr u32 kPanelsOfStep = 2 + kPanels;
  const GemmOperands& io;
  TileSchedule tile;
  Panel* to_keep;  // null after the first tile
  u32 gemm = 0, k = 0;
  const u8* rows[kTileRows / kRowsAtOnce];

  DEVICE bool uses_tma() const { return kHasTma && !kIm2col && io.has_maps; }

  template <class Stage>
  DEVICE void copy_with_tma(Stage& stage, u32 panel, CopyBarrier& barrier) const {
    const bool is_needed = panel < 2 || !kKeepsB || to_keep;
    barrier.expect(is_needed * sizeof(Panel));
    if (panel < 2) {
      io.a[gemm].copy_with_tma(stage.a()[panel], io.maps[gemm][0], barrier, tile.top + panel * kSide, k);
    } else if (is_needed) {
      const u32 n = tile.left + (panel - 2) * kSide;
      barrier.copy((kKeepsB ? to_keep : stage.b())[panel - 2], io.maps[gemm][1], kIsKMajor ? n : k, kIsKMajor ? k : n);
    }
  }

  template <class Stage>
  DEVICE void copy(Stage& stage) {
    const Matrix &a = io.a[gemm], &b = io.b[gemm];
    if (k == 0) a.find_rows(rows, tile.top);
    const Matrix::Chunk chunk = a.chunk<kIm2col>(k);
    UNROLL for (int i = 0; i < 4; ++i) {
      copy_chunk<kIm2col>(destination(stage.a(), i), rows[i] + chunk.offset, chunk.bytes);
    }
    if (!kKeepsB) copy_b(b, stage.b());
    if (kKeepsB && to_keep) copy_b(b, to_keep);
  }

  DEVICE void advance() {
    if (kKeepsB && to_keep) to_keep += kPanels;
    if ((k += kSide) < io.a[gemm].columns) return;
    k = 0;
    if (kGemms == 1 || ++gemm == kGemms) gemm = 0, tile.top += tile.stride, to_keep = nullptr;
  }

  // Only the elements past the end of K must be zeros.
  DEVICE void copy_b(const Matrix& b, Panel* panels) const {
    UNROLL for (int i = 0; i < 2 * kPanels; ++i) {
      const u32 row = own_row() + (kIsKMajor ? tile.left + i * kRowsAtOnce : k + i % 2 * kRowsAtOnce);
      const u32 column = 8 * own_chunk() + (kIsKMajor ? k : tile.left + i / 2 * kSide);
      const u32 at = lesser(row, b.rows - 1) * b.columns + lesser(column, b.columns - 8);
      const bool exists = kIsKMajor ? column < b.columns : row < b.rows;
      copy_async(&destination(panels, i), reinterpret_cast<const u16*>(b.data) + at, exists ? 16 : 0);
    }
  }

  static DEVICE Panel::Chunk& destination(Panel* panels, int i) {
    return panels[i / 2].chunk(i % 2 * kRowsAtOnce + own_row(), own_chunk());
  }
};

// A warp passes eight rows of its accumulators through this shared memory, so that each thread gets
// eight neighbouring columns. The swizzle avoids bank conflicts in both the writes and the reads.
template <int kPanels>
struct Staging {
  float values[8][kPanels * kSide];

  static DEVICE int swizzled(int column) { return column ^ column / 32 % 2 * 4; }

  DEVICE float* at(int row, int column) { return &values[row][swizzled(column) ^ row % 4 * 8]; }

  // It leaves out most of the columns from `width` on.
  DEVICE void put(const Accumulator (&sums)[kPanels], int half, u32 width) {
    using Pair = Vector<Float32, 2>;
    // This is `at`, with the part that depends on the thread computed once.
    const u32 row = threadIdx.x % 32 / 4;
    const u32 own = sizeof(values[0]) * row + 4 * (Accumulator::column(0) ^ row % 4 * 8);
    __syncwarp();
    UNROLL for (int column = 0; column < kPanels * kSide; column += 8) {
      const float* pair = &sums[column / kSide].values[column % kSide / 2 + 2 * half];
      u8* to = reinterpret_cast<u8*>(values) + (own ^ 4 * (swizzled(column) % 32)) + 4 * (column / 32 * 32);
      if (column < 32 || column / 32 * 32 < width) *reinterpret_cast<Pair*>(to) = Pair::rounded({pair[0], pair[1]});
    }
    __syncwarp();
  }

  DEVICE void get(float (&results)[8], int row, int column) {
    UNROLL for (int first = 0; first < 8; first += 4) {
      const Quad quad = *reinterpret_cast<Quad*>(at(row, column + first));
      UNROLL for (int lane = 0; lane < 4; ++lane) results[first + lane] = quad[lane];
    }
  }
};

// A thread's sums of the epilogue's reduced expressions, down its eight columns.
template <int kSums>
struct ColumnSums {
  static_assert(kSums <= 2);
  float values[greater(kSums, 1)][8] = {};

  DEVICE void add(int sum, const float (&terms)[8]) {
    UNROLL for (int lane = 0; lane < 8; ++lane) values[sum][lane] += terms[lane];
  }

  // The block adds its threads' sums in a fixed order. This overwrites the start of shared memory.
  template <int kColumns>
  DEVICE void store(float* groups, u32 left, u32 columns) const {
    constexpr int kAcross = kColumns / 8;
    auto* partials = reinterpret_cast<float(*)[kSums][kColumns]>(shared_memory());
    __syncthreads();
    UNROLL for (int sum = 0; sum < kSums; ++sum) UNROLL for (int lane = 0; lane < 8; ++lane) {
      partials[threadIdx.x / kAcross][sum][threadIdx.x % kAcross * 8 + lane] = values[sum][lane];
    }
    __syncthreads();
    const u32 sum = threadIdx.x / kColumns, own = threadIdx.x % kColumns;
    if (sum >= kSums || left + own >= columns) return;
    float total = 0.f;
    UNROLL for (int row = 0; row < kThreads / kAcross; ++row) total += partials[row][sum][own];
    groups[(u64(blockIdx.x / ceil_div(columns, kColumns)) * kSums + sum) * columns + left + own] = total;
  }
};

// A thread's moments of a 16-bit result, down its eight columns. Welford's update keeps them centred
// in two registers for each column.
struct ColumnMoments {
  float means[8] = {}, squares[8] = {}, count = 0.f;

  // The next norm reads the rounded values, so the moments must be theirs.
  template <class Element>
  DEVICE void add(Element, const float (&values)[8]) {
    const auto stored = Vector<Element, 8>::rounded(values);
    const float share = __fdividef(1.f, count += 1.f);
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      const float value = stored[lane], gap = value - means[lane];
      means[lane] = fmaf(gap, share, means[lane]);
      squares[lane] = fmaf(gap, value - means[lane], squares[lane]);
    }
  }

  // The block merges its threads' moments in a fixed order. This overwrites the start of shared memory.
  template <int kColumns>
  DEVICE void store(float* groups, u32 left, u32 columns) const {
    constexpr int kAcross = kColumns / 8;
    auto* partials = reinterpret_cast<Moments(*)[kColumns]>(shared_memory());
    __syncthreads();
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      partials[threadIdx.x / kAcross][threadIdx.x % kAcross * 8 + lane] = {means[lane], squares[lane], count};
    }
    __syncthreads();
    const u32 own = threadIdx.x;
    if (own >= kColumns || left + own >= columns) return;
    Moments total{};
    for (int row = 0; row < kThreads / kAcross; ++row) total.merge(partials[row][own]);
    reinterpret_cast<Moments*>(groups)[u64(blockIdx.x / ceil_div(columns, kColumns)) * columns + left + own] = total;
  }
};

template <class Element, class Epilogue, int kGemms, Major kMajorOfB, int kPanels, int kStages, bool kKeepsB,
          bool kIm2col, bool kIsConditional, class Load>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kPanels>)
    gemm(const GemmSize size, const __grid_constant__ GemmOperands io) {
  using OwnStage = Stage<kKeepsB ? 0 : kPanels>;
  constexpr int kColumns = kPanels * kSide, kAcross = kColumns / 8, kDown = 32 / kAcross;
  constexpr int kRowsOfHalf = 8 / kDown;  // a thread has so many of each eight rows of its warp

  OwnStage* stages = reinterpret_cast<OwnStage*>(shared_memory());
  auto* staging = reinterpret_cast<Staging<kPanels>*>(stages + kStages);
  auto* barriers = reinterpret_cast<CopyBarrier*>(staging + kThreads / 32);
  using OwnCoefficients = Coefficients<kColumns, (kGemms > 1), Epilogue::kReadsVector>;
  auto& coefficients = *reinterpret_cast<OwnCoefficients*>(barriers + kMaxStages);
  constexpr int kSmallBytes = kMaxStages * sizeof(CopyBarrier) + sizeof(OwnCoefficients);
  Panel* kept = reinterpret_cast<Panel*>(reinterpret_cast<u8*>(barriers) + (kSmallBytes + 1023) / 1024 * 1024);
  const TileSchedule tile(size, kColumns);
  const u32 half = own_warpgroup(), warp = threadIdx.x / 32, down = threadIdx.x % 32 / kAcross;
  const u32 column = threadIdx.x % kAcross * 8;
  const ThreadColumns own{io.epilogue, size.rows, size.columns, tile.left + column};
  const int first_steps = ceil_div(io.a[0].columns, kSide);
  const int steps = first_steps + (kGemms - 1) * ceil_div(io.a[1].columns, kSide);

  u32 top = tile.top;
  int step = 0;
  Accumulator sums[kPanels] = {};
  typename Epilogue::Inputs inputs[2 * kRowsOfHalf];
  typename Epilogue::Sums column_sums;

  auto row_of = [&](int i) { return top + 16 * warp + i * kDown + down; };
  auto load_inputs = [&] {
    UNROLL for (int i = 0; i < 2 * kRowsOfHalf; ++i) {
      if (own.exists(row_of(i))) inputs[i] = Epilogue::load(own, row_of(i));
    }
  };
  auto set_up = [&] {
    load_inputs();
    coefficients.template compute<Element, Epilogue::kHasVector>(io.channels, tile.left, size.columns, top == 0);
  };
  // The scale for each sample applies to the first GEMM alone.
  auto rescale = [&] {
    float sample_scales[2] = {1.f, 1.f};
    if constexpr (Epilogue::kSampleScaleSlot >= 0) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const u32 row = lesser(top + half * kSide + Accumulator::row(2 * i), size.rows - 1);
        sample_scales[i] = own.sample_value(Epilogue::kSampleScaleSlot, row);
      }
    }
    UNROLL for (int i = 0; i < kPanels; ++i) UNROLL for (int at = 0; at < 32; ++at) {
      sums[i].values[at] *= coefficients.ratio()[i * kSide + Accumulator::column(at)] * sample_scales[at / 2 % 2];
    }
  };
  auto arrive = [&](OwnStage& stage) {
    if constexpr (Load::kExists) {
      static_assert(kGemms == 1);
      apply_load<Element, Load, 2>(io.load, io.a[0], top, step * kSide, stage.a());
      fence_for_tensor_cores();
    }
  };
  auto begin = [&](OwnStage& stage) {
    if (kGemms > 1 && step == first_steps) rescale();
    const Panel* b = kKeepsB ? kept + step * kPanels : stage.b();
    start_mma<Element, Major::kK, kMajorOfB>(sums, stage.a()[half], b, step > 0);
  };
  auto end = [&](OwnStage&) {
    await_mma(sums);
    if (++step < steps) return;
    ChannelFragments channel(coefficients, column);
    UNROLL for (int i = 0; i < 2 * kRowsOfHalf; ++i) {
      if (i % kRowsOfHalf == 0) staging[warp].put(sums, i / kRowsOfHalf, size.columns - tile.left);
      if (Epilogue::kNeedsWholeWarp || own.exists(row_of(i))) {
        // Beside fp32 stores or large operands, one panel's registers cannot keep the coefficients.
        if (kPanels == 1 && (Epilogue::kNeedsWholeWarp || Epilogue::kLoadedBytes > 4)) channel = {coefficients, column};
        float values[8];
        staging[warp].get(values, i % kRowsOfHalf * kDown + down, column);
        Epilogue::apply(own, row_of(i), values, inputs[i], channel, column_sums);
      }
    }
    step = 0, top += tile.stride;
    load_inputs();
  };

  const StageLoader<kGemms, kMajorOfB, kPanels, kKeepsB, kIm2col> loader{io, tile, kept};
  await_earlier_kernel();
  if (kIsConditional && !any_flagged<kColumns>(io.flags, tile.left, size.columns)) return;
  const int all_steps = steps * ceil_div(size.rows - top, tile.stride);
  pipeline<kStages, Load::kExists>(stages, barriers, all_steps, loader, set_up, arrive, begin, end);
  if constexpr (Epilogue::kHasSums) column_sums.template store<kColumns>(io.column_sums, tile.left, size.columns);
}

// An epilogue that loads all its operands, such as the output of torch's convolution. A block takes one tile.
template <class Element, class Epilogue, int kPanels>
__global__ void __launch_bounds__(kThreads, 2)
    epilogue_only(const GemmSize size, const __grid_constant__ GemmOperands io) {
  constexpr int kColumns = kPanels * kSide, kAcross = kColumns / 8, kDown = kThreads / kAcross;
  // The loads of so many rows are in flight together. The registers hold eight only of the smallest.
  constexpr int kBatch = Epilogue::kLoadedBytes > 2 ? 4 : kTileRows / kDown;

  auto& coefficients = *reinterpret_cast<Coefficients<kColumns, false, Epilogue::kReadsVector>*>(shared_memory());
  const TileSchedule tile(size, kColumns);
  const u32 column = threadIdx.x % kAcross * 8;
  const ThreadColumns own{io.epilogue, size.rows, size.columns, tile.left + column};
  typename Epilogue::Sums column_sums;
  await_earlier_kernel();
  ROLLED for (u32 down = 0; down < kTileRows; down += kBatch * kDown) {
    typename Epilogue::Inputs inputs[kBatch];
    auto row_of = [&](int i) { return tile.top + down + i * kDown + threadIdx.x / kAcross; };
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (own.exists(row_of(i))) inputs[i] = Epilogue::load(own, row_of(i));
    }
    if (down == 0) {
      coefficients.template compute<Element, Epilogue::kHasVector>(io.channels, tile.left, size.columns, tile.top == 0);
      __syncthreads();
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (Epilogue::kNeedsWholeWarp || own.exists(row_of(i))) {
        Epilogue::apply(own, row_of(i), {}, inputs[i], {coefficients, column}, column_sums);
      }
    }
  }
  if constexpr (Epilogue::kHasSums) column_sums.template store<kColumns>(io.column_sums, tile.left, size.columns);
}
