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

template <int kPending>
void await_copies() {}

template <class Element, Depth kDepth>
void read_line(float* values, const Panel& panel, int line) {
  for (int step = 0; step < kSide; ++step) {
    const int row = kDepth == Depth::kAcross ? line : step, column = line + step - row;
    values[step] = Element::get(panel.chunk(row, column / 8).words, column % 8);
  }
}

template <class Element, Depth kLeft, Depth kRight, int kCount>
void multiply(Square (&sums)[kCount], const Panel& left, const Panel* right, bool adds) {
  float rows[2][kSide], column[kSide];
  for (int i = 0; i < 2; ++i) read_line<Element, kLeft>(rows[i], left, Square::row(2 * i));
  for (int i = 0; i < kCount; ++i) {
    for (int at = 0; at < 32; ++at) {
      read_line<Element, kRight>(column, right[i], Square::column(at));
      double sum = adds ? sums[i].values[at] : 0;
      for (int step = 0; step < kSide; ++step) sum += double(rows[at / 2 % 2][step]) * column[step];
      sums[i].values[at] = sum;
    }
  }
}

template <int kCount>
void await_products(Square (&)[kCount]) {}
