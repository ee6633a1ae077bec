// How the depthwise kernels share out their work. A thread keeps to one vector of channels and to
// a strip of a few columns, and walks down it. It holds the filters and a window of rows in
// registers, so it loads each row once and computes that row's load expression once.
#pragma once
#include "vector.cuh"

struct Tiling {
  u32 batch, channels, height, width, out_height, out_width, pad_y, pad_x;
  // The samples are stacked into one tall image, in which each takes `steps` steps of the window.
  // That image is cut into `strips` across and `parts` down, and its channels into `slices`.
  // A block works on one slice. It has `vectors` threads for each of `depth` (strip, part) tiles.
  u32 steps, strips, parts, slices, vectors, depth;
};

struct Step {
  u32 sample;
  int row;          // negative while the window fills at the top of a sample
  bool has_output;  // true once the window is full
};

template <int kLanes>
class Strip {
 public:
  u32 index, channel;  // the first of the thread's channels
  bool has_work;

  DEVICE explicit Strip(const Tiling& tiling, u32 thread = threadIdx.x) : t(tiling) {
    group = blockIdx.x / t.slices;
    slice_start = blockIdx.x % t.slices * t.vectors * kLanes;
    channel = slice_start + thread % t.vectors * kLanes;
    const u32 in_block = thread / t.vectors, entry = group * t.depth + in_block;
    index = entry % t.strips;
    part = entry / t.strips;
    has_work = in_block < t.depth && part < t.parts && channel < t.channels;
  }

  // True for one thread of each channel.
  DEVICE bool leads() const { return index == 0 && part == 0; }

  // Calls use(step, load(step, exists)) for the thread's steps, and loads one step ahead. Before
  // the first, and again at the top of each sample, `kFilling` more steps fill the window.
  template <int kFilling, int kUnroll, class Load, class Use>
  DEVICE void walk(Load load, Use use) const {
    const u64 total = u64(t.batch) * t.steps;
    const u32 first = total * part / t.parts;
    u32 left = u32(total * (part + 1) / t.parts) - first;
    int filling = kFilling;
    Step next{first / t.steps, int(first % t.steps) - kFilling, kFilling == 0};
    auto ahead = load(next, true);
    ROLLED for (;;) UNROLL for (int repeat = 0; repeat < kUnroll; ++repeat) {
      if (left == 0) return;
      const Step now = next;
      const auto loaded = ahead;
      left -= now.has_output;
      filling -= !now.has_output;
      if (++next.row == int(t.steps)) next = {next.sample + 1, -kFilling}, filling = kFilling;
      next.has_output = filling == 0;
      ahead = load(next, left > 0);
      use(now, loaded);
    }
  }

  // The place in shared memory where the thread leaves its i-th result for one of its channels.
  template <class Total>
  DEVICE Total& result(int i, int lane) const {
    return reinterpret_cast<Total*>(shared_memory())[(i * blockDim.x + threadIdx.x) * kLanes + lane];
  }

  // Merges the threads' results over the block, into partials of shape (groups, kCount, channels).
  template <int kCount, class Total>
  DEVICE void publish(Total* partials) const {
    const Total* cells = reinterpret_cast<Total*>(shared_memory());
    const u32 plane = blockDim.x * kLanes, pitch = t.vectors * kLanes;
    __syncthreads();
    const u32 size = lesser(pitch, t.channels - slice_start);
    ROLLED for (u32 cell = threadIdx.x; cell < kCount * size; cell += blockDim.x) {
      const u32 i = cell / size, at = cell % size;
      Total total{};
      for (u32 row = 0; row < t.depth; ++row) total.merge(cells[i * plane + row * pitch + at]);
      partials[(u64(group) * kCount + i) * t.channels + slice_start + at] = total;
    }
  }

 private:
  const Tiling t;
  u32 group, part, slice_start;
};

// The `kSpan` columns that a thread reads or writes, in dense channels-last tensors of one shape.
template <class Vec, int kSpan>
class Columns {
 public:
  static_assert(Vec::kWords == 1 && kSpan < 32);

  template <int kRows>
  struct Rows {
    Vec of[kRows][kSpan];
  };

  // `left` may lie outside the image. The pitch and the channel's offset are in bytes.
  DEVICE Columns(u32 height, u32 width, u32 pitch, u32 offset, int left)
      : height(height), pitch(pitch), row_pitch(width * pitch), start(left * int(pitch) + offset) {
    auto below = [](int column) { return (1u << lesser(greater(column, 0), kSpan)) - 1; };
    inside = below(int(width) - left) & ~below(-left);
  }

  // A bit for each of the row's pixels that lie in the image.
  DEVICE u32 mask(int row) const { return u32(row) < height ? inside : 0; }

  // Pixels outside the image are zero.
  template <int kRows>
  DEVICE Rows<kRows> load(const void* tensor, u32 sample, int top, bool is_wanted) const {
    Rows<kRows> rows;
    UNROLL for (int i = 0; i < kRows; ++i) {
      const u8* row = address(tensor, sample, top + i);
      const u32 bits = is_wanted ? mask(top + i) : 0;
      UNROLL for (int j = 0; j < kSpan; ++j) {
        rows.of[i][j] = {{load_if<Vec::kBytes>(bits, 1u << j, row + u64(pitch) * j)}};
      }
    }
    return rows;
  }

  DEVICE void store(void* tensor, u32 sample, int row, int column, const Vec& value) const {
    u8* first = const_cast<u8*>(address(tensor, sample, row));
    store_if<Vec::kBytes>(mask(row), 1u << column, first + u64(pitch) * column, value.words[0]);
  }

 private:
  DEVICE const u8* address(const void* tensor, u32 sample, int row) const {
    return static_cast<const u8*>(tensor) + start + u64(sample * height + row) * row_pitch;
  }

  const u32 height, pitch, row_pitch;
  const int start;
  u32 inside;
};

DEVICE bool has_bit(u32 bits, int index) { return (bits & 1u << index) != 0; }

// Moves a window down by `kNew` rows, and takes those from value(row, column, lane).
template <int kNew, int kRows, int kSpan, int kLanes, class Value>
DEVICE void slide(float (&window)[kRows][kSpan][kLanes], Value value) {
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int j = 0; j < kSpan; ++j) {
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const bool is_kept = i + kNew < kRows;
        window[i][j][lane] = is_kept ? window[is_kept ? i + kNew : 0][j][lane]
                                     : value(greater(i + kNew - kRows, 0), j, lane);
      }
    }
  }
}
