// Moves a channels-last piece to its place in a concatenation, with each pixel repeated down and
// across, and gathers its gradient from there. A thread takes a few of the piece's vectors.
#pragma once
#include "extras.cuh"

constexpr int kPieceThreads = 256, kPieceBatch = 4;

struct PieceSizes {
  u64 vectors;
  Divisor row_vectors, line_rows;
};

struct PieceOperands {
  void* workspace;
  u8 *piece, *place;
  u32 piece_gap, place_gap;  // in bytes, after each row
};

// One vector of the piece, and its copies in the place.
template <class Element, int kLanes_, class Index_, int kDown, int kAcross>
struct Enlarging {
  using Index = Index_;
  using Vec = Vector<Element, kLanes_>;
  static constexpr int kLanes = kLanes_, kCopies = kDown * kAcross;

  const PieceSizes& size;
  const PieceOperands& io;
  Index at, row, corner;

  DEVICE Enlarging(const PieceSizes& size, const PieceOperands& io, int step) : size(size), io(io) {
    at = (Index(blockIdx.x) * kPieceBatch + step) * kPieceThreads + threadIdx.x;
    row = size.row_vectors.quotient(at);
    corner = (row + size.line_rows.quotient(row) * width() * (kDown - 1)) * kAcross;
  }

  DEVICE Index width() const { return size.line_rows.value; }
  DEVICE bool exists() const { return at < Index(size.vectors); }
  DEVICE u8* original() const { return io.piece + u64(row) * io.piece_gap + u64(at) * Vec::kBytes; }

  DEVICE u8* copy(int i) const {
    const Index copy_row = corner + i / kAcross * width() * kAcross + i % kAcross;
    const Index copy_at = at + (copy_row - row) * Index(size.row_vectors.value);
    return io.place + u64(copy_row) * io.place_gap + u64(copy_at) * Vec::kBytes;
  }
};

template <class Item>
__global__ void __launch_bounds__(kPieceThreads)
    spread(const __grid_constant__ PieceSizes size, const __grid_constant__ PieceOperands io) {
  using Vec = typename Item::Vec;
  Vec values[kPieceBatch] = {};
  UNROLL for (int step = 0; step < kPieceBatch; ++step) {
    const Item item(size, io, step);
    if (item.exists()) values[step] = Vec::load(item.original(), 0, CachePolicy::keep_if(false));
  }
  UNROLL for (int step = 0; step < kPieceBatch; ++step) {
    const Item item(size, io, step);
    if (!item.exists()) return;
    UNROLL for (int i = 0; i < Item::kCopies; ++i)
      values[step].store(item.copy(i), 0);
  }
}

template <class Item>
__global__ void __launch_bounds__(kPieceThreads)
    gather(const __grid_constant__ PieceSizes size, const __grid_constant__ PieceOperands io) {
  using Vec = typename Item::Vec;
  constexpr int kAtOnce = lesser(Item::kCopies, 4);
  sweep<kPieceBatch / kAtOnce>(
      kPieceBatch, kPieceBatch,
      [&](int step) {
        const Item item(size, io, step);
        if (!item.exists()) return Vec{};
        auto load = [&](int i) { return Vec::load(item.copy(i), 0, CachePolicy::keep_if(false)); };
        if constexpr (Item::kCopies == 1) return load(0);
        float sums[Item::kLanes] = {};
        sweep<kAtOnce>(Item::kCopies, Item::kCopies, load, [&](int, Vec grad, bool) {
          UNROLL for (int lane = 0; lane < Item::kLanes; ++lane)
            sums[lane] += grad[lane];
        });
        return Vec::rounded(sums);
      },
      [&](int step, Vec grad, bool) {
        const Item item(size, io, step);
        if (item.exists()) grad.store(item.original(), 0);
      });
}
