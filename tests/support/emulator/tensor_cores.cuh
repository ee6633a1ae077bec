// Stands in for the kernels' tensor_cores.cuh. Copies and products are done at once.
#pragma once
#include "panel.cuh"

inline u32 own_warpgroup() { return threadIdx.x / 128; }

inline void copy_async(void* to, const void* from, int bytes) {
  memset(to, 0, 16);
  if (bytes && emulator::is_aligned(from, 16)) memcpy(to, from, bytes);
}

inline void copy_async_again(void* to, const void* from, int bytes) { copy_async(to, from, bytes); }

inline void commit_copies() {}
inline void fence_for_tensor_cores() {}

template <int kPending>
void await_copies() {}

constexpr bool kHasTma = true;

inline u32 own_warp() { return threadIdx.x / 32; }
inline bool leads_warp() { return threadIdx.x % 32 == 0; }

// `arrived` holds the number of threads, how many of them have come, and the bytes still expected.
struct CopyBarrier : emulator::Barrier {
  void initialize(u32 threads) { arrived = threads << 28, generation = 0; }
  void expect(u32 bytes) { arrived += (1 << 24) + bytes, flip_if_complete(); }

  void flip_if_complete() {
    const u32 threads = arrived >> 28;
    if (arrived == (threads << 28 | threads << 24)) arrived = threads << 28, ++generation;
  }

  void await(u32 phase) {
    if (generation % 2 == phase) emulator::wait(*this, generation);
  }

  void copy(Panel& to, const TensorMap& from, u32 top, u32 left) { copy(to, from, top, 0, 0, left); }

  // The map holds the address, the columns, and a size and a stride for the images, lines and pixels.
  void copy(Panel& to, const TensorMap& from, u32 image, u32 y, u32 x, u32 left) {
    const u64 address = from.opaque[0], columns = from.opaque[1];
    const u64 *sizes = from.opaque + 2, *strides = sizes + 3;
    for (u64 row = 0, pixel = (image * sizes[1] + y) * sizes[2] + x; row < kSide; ++row, ++pixel) {
      const u64 line = pixel / sizes[2], own_image = line / sizes[1];
      const u64 start = own_image * strides[0] + line % sizes[1] * strides[1] + pixel % sizes[2] * strides[2];
      for (u64 at = 0; at < 8; ++at) {
        const bool exists = own_image < sizes[0] && left + 8 * at < columns;
        const u64 chunk = address + start + 2 * (left + 8 * at);
        copy_async(&to.chunk(row, at), reinterpret_cast<const void*>(chunk), exists ? 16 : 0);
      }
    }
    arrived -= sizeof(Panel), flip_if_complete();
  }
};

template <class Element, Major kMajor>
void read_line(float* values, const Panel& panel, int line) {
  for (int step = 0; step < kSide; ++step) {
    const int row = kMajor == Major::kK ? line : step, column = line + step - row;
    values[step] = Element::get(panel.chunk(row, column / 8).words, column % 8);
  }
}

// One instruction's sixteen products, added as tensor cores add them: every term is cut off 25 bits
// below the largest, and the sum is rounded towards zero. The Gram route's accuracy depends on it.
inline float add_products(float sum, const float* left, const float* right) {
  double terms[17] = {sum}, largest = fabs(sum), exact = sum;
  for (int i = 1; i < 17; ++i) {
    exact += terms[i] = double(left[i - 1]) * right[i - 1];
    largest = fabs(terms[i]) > largest ? fabs(terms[i]) : largest;
  }
  if (largest == 0 || !std::isfinite(exact)) return exact;
  const double unit = std::bit_cast<double>(std::bit_cast<u64>(largest) >> 52 << 52) * 0x1p-25;
  const double inverse = 1 / unit;
  int units = 0;
  for (double term : terms) units += int(term * inverse);
  return std::bit_cast<double>(std::bit_cast<u64>(units * unit) >> 29 << 29);
}

template <class Element, Major kMajorOfA, Major kMajorOfB, int kCount>
void start_mma(Accumulator (&sums)[kCount], const Panel& left, const Panel* right, bool adds) {
  float rows[2][kSide], column[kSide];
  for (int i = 0; i < 2; ++i) read_line<Element, kMajorOfA>(rows[i], left, Accumulator::row(2 * i));
  for (int i = 0; i < kCount; ++i) {
    for (int at = 0; at < 32; ++at) {
      if (at / 2 % 2) continue;  // the second row is done with the first, as they share a column
      read_line<Element, kMajorOfB>(column, right[i], Accumulator::column(at));
      for (int row = 0; row < 2; ++row) {
        float& sum = sums[i].values[at + 2 * row];
        if (!adds) sum = 0;
        for (int step = 0; step < kSide; step += 16) sum = add_products(sum, rows[row] + step, column + step);
      }
    }
  }
}

template <int kCount>
void await_mma(Accumulator (&)[kCount]) {}
