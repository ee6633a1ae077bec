// Images as matrices with a row for each pixel, and their way to the tensor cores.
#pragma once
#include "tensor_cores.cuh"

constexpr int kThreads = 256;  // two warpgroups, each with a panel of the left operand
constexpr int kTileRows = 2 * kSide;

DEVICE u32 ceil_div(u32 total, u32 each) { return (total + each - 1) / each; }

// A block copies 32 rows of a panel at once, and each thread one chunk of eight elements.
constexpr int kRowsAtOnce = kThreads / 8;
DEVICE int own_row() { return threadIdx.x / 8; }
DEVICE int own_chunk() { return threadIdx.x % 8; }

// Of 16-bit elements, with a multiple of eight columns. What lies outside it is read as zeros.
struct Matrix {
  const u8* data;
  u64 pixel_bytes, line_bytes, image_bytes;
  u32 rows, columns;
  u32 width, height;  // 0 if the rows lie evenly apart
  // If a row is a convolution's window, it has a run of columns for each line of the image, and
  // only the first few of a run are used. If not, these are 0.
  u16 run, used;
  u32 run_bytes;

  struct Chunk {
    u32 offset;
    int bytes;
  };

  DEVICE const u8* row(u32 at) const {
    if (width == 0) return data + at * pixel_bytes;
    const u32 line = at / width;
    return data + at % width * pixel_bytes + line % height * line_bytes + line / height * image_bytes;
  }

  // The thread's own in any row of the panel that starts at that column.
  DEVICE Chunk chunk(u32 left) const {
    const u32 column = left + 8 * own_chunk();
    if (column >= columns) return {0, 0};
    if (run == 0) return {2 * column, 16};
    return {column / run * run_bytes + column % run * 2, lesser(int(used - column % run) * 2, 16)};
  }

  // Windows overlap.
  DEVICE void copy(Panel::Chunk& to, const u8* from, int bytes) const {
    run ? copy_async_again(&to, from, bytes) : copy_async(&to, from, bytes);
  }

  // The whole block starts to copy panels that lie side by side.
  template <int kCount>
  DEVICE void copy_to(Panel* panels, u32 top, u32 left) const {
    Chunk chunks[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) chunks[i] = chunk(left + i * kSide);
    UNROLL for (int down = 0; down < kSide; down += kRowsAtOnce) {
      const u32 at = top + down + own_row();
      const u8* start = row(lesser(at, rows - 1));
      UNROLL for (int i = 0; i < kCount; ++i) {
        copy(panels[i].chunk(down + own_row(), own_chunk()), start + chunks[i].offset,
             at < rows ? chunks[i].bytes : 0);
      }
    }
  }
};

// Blocks on a multiprocessor, for tiles so many squares wide. The registers allow no more.
template <int kSquares>
constexpr int kResident = 2 / kSquares;

template <int kRights>
struct Stage {
  Panel panels[2 + kRights];

  DEVICE Panel* left() { return panels; }
  DEVICE Panel* right() { return panels + 2; }
};

// Each function takes a stage. `fill` runs some steps ahead, while the tensor cores are busy: after
// `begin` has set them to work, and before `end` waits for them.
template <int kStages, class Stage, class Fill, class Begin, class End>
DEVICE void pipeline(Stage* stages, int steps, Fill fill, Begin begin, End end) {
  auto start = [&](int step, Stage& stage) {
    if (step < steps) fill(stage);
    commit_copies();
  };
  ROLLED for (int step = 0; step < kStages - 1; ++step) start(step, stages[step]);
  Stage *now = stages, *spent = stages + kStages - 1;
  ROLLED for (int step = 0; step < steps; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    begin(*now);
    start(step + kStages - 1, *spent);
    end(*now);
    spent = now;
    now = now == stages + kStages - 1 ? stages : now + 1;
  }
}
