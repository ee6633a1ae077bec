// An average pool. Either direction walks the tensor that it writes, and gathers from the other.
#pragma once
#include "maps.cuh"

// The window along the height or the width.
template <int kSize_, int kStride_, int kPad_, bool kCountsPad>
struct Axis {
  static constexpr int kSize = kSize_, kStride = kStride_, kPad = kPad_;

  static DEVICE int count(int window, int side) {
    const int start = window * kStride - kPad, margin = kCountsPad ? kPad : 0;
    return lesser(start + kSize, side + margin) - greater(start, -margin);
  }
};

// A window reads its pixels, and divides by its own count.
template <class A>
struct ToWindow {
  static constexpr int kTaps = A::kSize;
  static constexpr bool kDividesEach = false;
  static DEVICE int tap(int window, int i) { return window * A::kStride - A::kPad + i; }
  static DEVICE bool reaches(int, int) { return true; }
  static DEVICE int count(int window, int, int side, int) { return A::count(window, side); }
};

// A pixel reads the windows that cover it, each divided by its count.
template <class A>
struct ToPixel {
  static constexpr int kTaps = (A::kSize + A::kStride - 1) / A::kStride;
  static constexpr bool kDividesEach = true;
  static DEVICE int tap(int pixel, int i) { return int(u32(pixel + A::kPad) / A::kStride) - i; }
  static DEVICE bool reaches(int pixel, int window) {
    return pixel + A::kPad < window * A::kStride + A::kSize;
  }
  static DEVICE int count(int, int window, int, int side) {
    return greater(A::count(window, side), 1);  // one that does not exist has been read as 0
  }
};

struct AverageOperands {
  void* workspace;
  Rows from, to;
  int from_height, from_width, to_height, to_width;
};

template <class W, class Down, class Across>
MAP_KERNEL average(const Tiling t, const AverageOperands p) {
  constexpr int kTaps = Down::kTaps * Across::kTaps;
  const W w(t);
  const auto from = w.column(p.from), to = w.column(p.to);
  const u32 from_start = w.map * p.from_height * p.from_width, to_start = w.map * t.pixels;

  struct Loaded {
    typename W::Vec taps[Down::kTaps][Across::kTaps];
    int y, x;
  };
  auto load = [&](u32 row) {
    Loaded in{{}, int((row - to_start) / p.to_width), int((row - to_start) % p.to_width)};
    UNROLL for (int i = 0; i < Down::kTaps; ++i) {
      UNROLL for (int j = 0; j < Across::kTaps; ++j) {
        const int y = Down::tap(in.y, i), x = Across::tap(in.x, j);
        const bool exists = u32(y) < u32(p.from_height) && u32(x) < u32(p.from_width);
        if (exists && Down::reaches(in.y, y) && Across::reaches(in.x, x)) {
          const u8* address = from.at(from_start + y * p.from_width + x);
          in.taps[i][j] = W::Vec::load_shared_by_neighbours(address, 0);
        }
      }
    }
    return in;
  };
  w.template walk<kTaps < 8 ? 8 / kTaps : 1>(load, [&](u32 row, const Loaded& in) {
    auto share = [&](int i, int j) {
      const int down = Down::count(in.y, Down::tap(in.y, i), p.from_height, p.to_height);
      const int across = Across::count(in.x, Across::tap(in.x, j), p.from_width, p.to_width);
      return __fdividef(1.f, float(down * across));
    };
    typename W::Lanes sum{};
    UNROLL for (int i = 0; i < Down::kTaps; ++i) {
      UNROLL for (int j = 0; j < Across::kTaps; ++j) {
        const float weight = Down::kDividesEach ? share(i, j) : 1.f;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          sum[lane] = fmaf(in.taps[i][j][lane], weight, sum[lane]);
        }
      }
    }
    const float weight = Down::kDividesEach ? 1.f : share(0, 0);
    UNROLL for (int lane = 0; lane < W::kLanes; ++lane) sum[lane] *= weight;
    to.store(row, sum);
  });
}
