// Images as matrices with a row for each pixel, and their way to the tensor cores.
#pragma once
#include "tensor_cores.cuh"

constexpr int kThreads = 256;  // two warpgroups, each with a panel of the left operand
constexpr int kTileRows = 2 * kSide;

// Of 16-bit elements, with a multiple of eight columns.
struct Matrix {
  const u8* data;
  u64 pixel_bytes, line_bytes, image_bytes;
  u32 rows, columns;
  u32 width, height;  // 0 if the rows lie evenly apart

  DEVICE const u8* row(u32 at) const {
    if (width == 0) return data + at * pixel_bytes;
    const u32 line = at / width;
    return data + at % width * pixel_bytes + line % height * line_bytes + line / height * image_bytes;
  }

  // The thread's chunks are in column `own_chunk`, from row `own_row` on.
  static constexpr int kRowsAtOnce = kThreads / 8;
  static DEVICE int own_row() { return threadIdx.x / 8; }
  static DEVICE int own_chunk() { return threadIdx.x % 8; }

  // The whole block starts to copy a panel. What lies outside the matrix arrives as zeros.
  DEVICE void copy_to(Panel& panel, u32 top, u32 left) const {
    const u32 column = left + 8 * own_chunk();
    UNROLL for (int down = 0; down < kSide; down += kRowsAtOnce) {
      const u32 at = top + down + own_row();
      const bool exists = at < rows && column < columns;
      copy_async(&panel.chunk(down + own_row(), own_chunk()), exists ? row(at) + 2 * column : data,
                 exists);
    }
  }
};

template <int kSquares>
struct Stage {
  Panel left[2], right[kSquares];
};

// Each takes a stage and its step. `fill` runs some steps ahead, while the tensor cores are busy:
// after `begin` has set them to work, and before `end` waits for them.
template <int kStages, class Stage, class Fill, class Begin, class End>
DEVICE void pipeline(Stage* stages, int steps, Fill fill, Begin begin, End end) {
  auto start = [&](int step) {
    if (step < steps) fill(stages[step % kStages], step);
    commit_copies();
  };
  ROLLED for (int step = 0; step < kStages - 1; ++step) start(step);
  ROLLED for (int step = 0; step < steps; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    begin(stages[step % kStages], step);
    start(step + kStages - 1);
    end(stages[step % kStages], step);
  }
  __syncthreads();  // the stages are free for other uses
}

DEVICE u32 ceil_div(u32 total, u32 each) { return (total + each - 1) / each; }
