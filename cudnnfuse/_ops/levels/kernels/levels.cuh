// result = relu(sum of terms), each with its pixels repeated down and across; and a term's gradient.
// Either walks the tensor that it writes as one tall map: no window spans two images.
#pragma once
#include "maps.cuh"

struct LevelsOperands {
  void* workspace;
  Rows read[4];  // forward: the terms; backward: the result's gradient, then the result
  Rows written;
  u32 width;  // of the written tensor
};

template <class Lanes, class Term>
DEVICE void add_lanes(Lanes& sum, const Term& term) {
  UNROLL for (int lane = 0; lane < sizeof(Lanes) / sizeof(float); ++lane) sum[lane] += term[lane];
}

template <class Element_, u32 kDown_ = 1, u32 kAcross_ = 1>
struct Level {
  using Element = Element_;
  static constexpr u32 kDown = kDown_, kAcross = kAcross_;

  template <class W>
  using Vec = Vector<Element, W::kLanes>;

  template <class W>
  static DEVICE u8* at(const W& w, Rows rows, u32 row) {
    return rows.first + row * rows.pitch + w.channel * Element::kBytes;
  }

  template <class W>
  static DEVICE Vec<W> load(const W& w, Rows rows, u32 row) {
    return Vec<W>::load_shared_by_neighbours(at(w, rows, row), 0);
  }

  template <class W>
  static DEVICE void store(const W& w, Rows rows, u32 row, const typename W::Lanes& values) {
    Vec<W>::rounded(values.of).store(at(w, rows, row), 0, CachePolicy::keep_if(true));
  }

  // Adds its value at a pixel of the result.
  template <class W>
  static DEVICE void add(const W& w, Rows rows, u32 y, u32 x, u32 width, typename W::Lanes& total) {
    add_lanes(total, load(w, rows, y / kDown * (width / kAcross) + x / kAcross));
  }
};

template <class W, bool kRelu, class Result, class... Terms>
MAP_KERNEL add_levels(const Tiling t, const LevelsOperands p) {
  const W w(t);
  auto sum = [&](u32 row) {
    typename W::Lanes total{};
    int index = 0;
    (Terms::add(w, p.read[index++], row / p.width, row % p.width, p.width, total), ...);
    UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
      if (kRelu && total[lane] < 0.f) total[lane] = 0.f;
    }
    return total;
  };
  w.template walk<4>(
      sum, [&](u32 row, const typename W::Lanes& total) { Result::store(w, p.written, row, total); });
}

template <class W, bool kRelu, class Result, class Term>
MAP_KERNEL share_of_level(const Tiling t, const LevelsOperands p) {
  constexpr int kCopies = Term::kDown * Term::kAcross;
  constexpr int kLinesAtOnce = lesser<int>(Term::kDown, greater<int>(4 / Term::kAcross, 1));
  const W w(t);
  auto gather = [&](u32 row) {
    const u32 corner = (row + row / p.width * p.width * (Term::kDown - 1)) * Term::kAcross;
    typename W::Lanes total{};
    ROLLED for (u32 top = 0; top < Term::kDown; top += kLinesAtOnce) {
      UNROLL for (u32 i = 0; i < kLinesAtOnce * Term::kAcross; ++i) {
        const u32 copy =
            corner + (top + i / Term::kAcross) * p.width * Term::kAcross + i % Term::kAcross;
        const auto grad = Result::load(w, p.read[0], copy);
        const auto output = kRelu ? Result::load(w, p.read[1], copy) : grad;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
          total[lane] += kRelu && output[lane] <= 0.f ? 0.f : grad[lane];
      }
    }
    return total;
  };
  w.template walk<greater((kRelu ? 4 : 8) / kCopies, 1)>(
      gather, [&](u32 row, const typename W::Lanes& total) { Term::store(w, p.written, row, total); });
}
