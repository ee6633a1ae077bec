// Channels-last images as matrices with a row for each pixel, and the pipeline that copies them to
// shared memory for the tensor cores.
#pragma once
#include "divider.cuh"
#include "tensor_cores.cuh"

constexpr int kThreads = 256;  // two warpgroups, each of which multiplies one panel of A
constexpr int kTileRows = 2 * kSide;

DEVICE u32 ceil_div(u32 total, u32 each) { return (total + each - 1) / each; }

// A block copies 32 rows of a panel at once, and each thread one chunk of eight elements.
constexpr int kRowsAtOnce = kThreads / 8;
DEVICE int own_row() { return threadIdx.x / 8; }
DEVICE int own_chunk() { return threadIdx.x % 8; }

// A matrix of 16-bit elements, with a multiple of eight columns. Reads outside it give zeros.
struct Matrix {
  const u8* data;
  u64 pixel_bytes, line_gap, image_gap;  // a gap is in bytes, and wraps round if it is negative
  u32 rows, columns, width, height;
  Divider by_width, by_height;
  // In an im2col view, a row is a convolution's window. Each line of the window is a contiguous run
  // of columns, of which only the first `used` count.
  Divider by_run;
  u16 run, used;
  u32 run_gap;

  struct Chunk {
    u32 offset;
    int bytes;
  };

  DEVICE const u8* row(u32 at) const {
    const u32 line = by_width(at);
    return data + at * pixel_bytes + line * line_gap + by_height(line) * image_gap;
  }

  // The addresses of the rows that this thread copies, from `top` on. Rows past the end repeat the last.
  template <int kCount>
  DEVICE void find_rows(const u8* (&starts)[kCount], u32 top) const {
    auto own = [&](int i) { return lesser(top + i * kRowsAtOnce + own_row(), rows - 1); };
    if (line_gap | image_gap) {
      UNROLL for (int i = 0; i < kCount; ++i) starts[i] = row(own(i));
    } else {
      UNROLL for (int i = 0; i < kCount; ++i) starts[i] = data + own(i) * pixel_bytes;
    }
  }

  DEVICE void copy_with_tma(Panel& to, const TensorMap& map, CopyBarrier& barrier, u32 top, u32 left) const {
    if (!(line_gap | image_gap)) return barrier.copy(to, map, top, left);
    const u32 line = by_width(top), image = by_height(line);
    barrier.copy(to, map, image, line - image * height, top - line * width, left);
  }

  // This thread's chunk within any row of the panel that starts at column `left`.
  template <bool kIm2col>
  DEVICE Chunk chunk(u32 left) const {
    const u32 column = left + 8 * own_chunk(), runs = by_run(column);
    if (column >= columns) return {0, 0};
    if (!kIm2col) return {2 * column, 16};
    return {2 * column + runs * run_gap, lesser(int(used + runs * run - column) * 2, 16)};
  }
};

// A conditional launch has a flag for each chunk of columns, which an earlier kernel sets if the
// chunk is needed. The decision stays on the GPU, so the host never waits and graphs can replay it.
constexpr int kColumnsOfFlag = 8;

template <int kColumns>
DEVICE bool any_flagged(const u8* flags, u32 left, u32 columns) {
  u32 any = 0;
  UNROLL for (u32 at = 0; at < kColumns; at += kColumnsOfFlag) {
    any |= flags[lesser(left + at, columns - 1) / kColumnsOfFlag];
  }
  return any;
}

// The rows of an im2col view overlap, so they are read through L1.
template <bool kIm2col>
DEVICE void copy_chunk(Panel::Chunk& to, const u8* from, int bytes) {
  kIm2col ? copy_async_again(&to, from, bytes) : copy_async(&to, from, bytes);
}

// The registers allow so many blocks on a multiprocessor, if a tile is kPanels wide.
template <int kPanels>
constexpr int kBlocksPerSm = 2 / kPanels;

template <int kPanelsOfB>
struct Stage {
  Panel panels[2 + kPanelsOfB];

  DEVICE Panel* a() { return panels; }
  DEVICE Panel* b() { return panels + 2; }
};

constexpr int kMaxStages = 8;

// The main loop. In each step, `begin` starts the tensor cores on a stage, the loader starts the
// copies for a later step, and `end` waits for the tensor cores. `set_up` overlaps the first copies.
// `arrive` comes first in a step, and may rewrite the stage if kArriveWrites.
//
// With TMA one thread starts each panel's copy. Otherwise all threads copy with cp.async.
template <int kStages, bool kArriveWrites, class Stage, class Loader, class SetUp, class Arrive, class Begin,
          class End>
DEVICE void pipeline(Stage* stages, CopyBarrier* barriers, int steps, Loader loader, SetUp set_up,
                     Arrive arrive, Begin begin, End end) {
  static_assert(kStages <= kMaxStages);
  const bool uses_tma = loader.uses_tma();
  // Where the block's barrier only frees the last stage, a warpgroup starts its tensor cores first.
  // They then work while the other warpgroup finishes that stage.
  const bool syncs_late = uses_tma && !kArriveWrites;
  constexpr u32 kCopies = Loader::kPanelsOfStep;
  const u32 panel = own_warp() - 2;  // These warps have different schedulers, and span both warpgroups.
  auto start = [&](int step, int slot) {
    if (uses_tma) {
      if (step < steps && panel < kCopies && leads_warp()) loader.copy_with_tma(stages[slot], panel, barriers[slot]);
    } else {
      if (step < steps) loader.copy(stages[slot]);
      commit_copies();
    }
    loader.advance();
  };
  if (uses_tma) {
    if (threadIdx.x < kStages) barriers[threadIdx.x].initialize(kCopies);
    fence_for_tensor_cores();
    __syncthreads();
  }
  ROLLED for (int step = 0; step < kStages - 1; ++step) start(step, step);
  set_up();
  ROLLED for (int step = 0, now = 0, phase = 0; step < steps; ++step) {
    uses_tma ? barriers[now].await(phase) : await_copies<kStages - 2>();
    if (kArriveWrites && !uses_tma) __syncthreads();
    arrive(stages[now]);
    if (!syncs_late) __syncthreads();
    begin(stages[now]);
    if (syncs_late) __syncthreads();
    start(step + kStages - 1, now == 0 ? kStages - 1 : now - 1);
    end(stages[now]);
    if (++now == kStages) now = 0, phase ^= 1;
  }
}
