// A max-pool. Either direction walks the tensor that it writes, and gathers from the other.
//
// A tap outside the image reads the nearest one inside, to no effect. With no branch round
// them, the loads of a whole line of taps are in flight together.
#pragma once
#include "epilogue.cuh"
#include "maps.cuh"

struct MaximumOperands {
  void* workspace;
  Rows full, pooled;
  u8* places;  // of each maximum in its window, laid out as a dense pooled tensor
  int height, width, pooled_height, pooled_width;
};

template <int kLanes>
struct alignas(kLanes) Places {
  u8 of_lane[kLanes];
};

template <class W>
DEVICE Places<W::kLanes>& places_of(const W& w, const Tiling& t, u8* places, u32 row) {
  return *reinterpret_cast<Places<W::kLanes>*>(places + u64(row) * t.channels + w.channel);
}

DEVICE int nearest_inside(int at, int side) { return lesser(greater(at, 0), side - 1); }

// Only small windows are unrolled whole.
template <int kLines, int kAcross, class Visit>
DEVICE void for_each_line(Visit visit) {
  if constexpr (kLines * kAcross <= 9) {
    UNROLL for (int line = 0; line < kLines; ++line) visit(line);
  } else {
    ROLLED for (int line = 0; line < kLines; ++line) visit(line);
  }
}

template <class W, class Pool>
MAP_KERNEL select_maxima(const Tiling t, const MaximumOperands p) {
  using Vec = typename W::Vec;
  struct Found {
    typename W::Lanes values;
    Places<W::kLanes> places;
  };
  const W w(t);
  const auto input = w.column(p.full), output = w.column(p.pooled);
  const u32 start = w.map * p.height * p.width;

  auto search = [&](u32 row) {
    const u32 pixel = row - w.map * t.pixels;
    const int top = int(pixel / p.pooled_width) * Pool::kStrideY - Pool::kPadY;
    const int left = int(pixel % p.pooled_width) * Pool::kStrideX - Pool::kPadX;
    Found found;
    int best_place[W::kLanes];
    UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
      // As in torch, the first value inside the image wins if nothing beats -inf.
      found.values[lane] = __uint_as_float(0xff800000u);
      best_place[lane] = greater(-top, 0) * Pool::kWidth + greater(-left, 0);
    }
    for_each_line<Pool::kHeight, Pool::kWidth>([&](int line) {
      const int y = nearest_inside(top + line, p.height);
      UNROLL for (int step = 0; step < Pool::kWidth; ++step) {
        // A repeated tap needs no test: it names the place of the one that it repeats.
        const int x = nearest_inside(left + step, p.width);
        const int place = (y - top) * Pool::kWidth + x - left;
        const Vec values = Vec::load_shared_by_neighbours(input.at(start + y * p.width + x), 0);
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const float value = values[lane];
          if (value > found.values[lane] || value != value) {
            found.values[lane] = value;
            best_place[lane] = place;
          }
        }
      }
    });
    UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
      found.places.of_lane[lane] = u8(best_place[lane]);
    return found;
  };
  w.template walk<(Pool::kPlaces <= 4 ? 2 : 1)>(search, [&](u32 row, const Found& found) {
    output.store(row, found.values);
    places_of(w, t, p.places, row) = found.places;
  });
}

template <class W, class Pool>
MAP_KERNEL scatter_to_maxima(const Tiling t, const MaximumOperands p) {
  using Vec = typename W::Vec;
  constexpr int kDown = (Pool::kHeight + Pool::kStrideY - 1) / Pool::kStrideY;
  constexpr int kAcross = (Pool::kWidth + Pool::kStrideX - 1) / Pool::kStrideX;
  const W w(t);
  const auto result = w.column(p.full), grads = w.column(p.pooled);
  const u32 start = w.map * p.pooled_height * p.pooled_width;

  // The sum over the windows that hold the pixel, and that it won.
  auto collect = [&](u32 row) {
    const u32 pixel = row - w.map * t.pixels;
    const u32 y = pixel / p.width + Pool::kPadY, x = pixel % p.width + Pool::kPadX;
    typename W::Lanes total{};
    for_each_line<kDown, kAcross>([&](int up) {
      const int window_y = int(y / Pool::kStrideY) - up, line = y - window_y * Pool::kStrideY;
      const bool has_line = line < Pool::kHeight && u32(window_y) < u32(p.pooled_height);
      const u32 first = start + nearest_inside(window_y, p.pooled_height) * p.pooled_width;
      UNROLL for (int back = 0; back < kAcross; ++back) {
        const int window_x = int(x / Pool::kStrideX) - back, step = x - window_x * Pool::kStrideX;
        const bool holds = has_line && step < Pool::kWidth && u32(window_x) < u32(p.pooled_width);
        const int own_place = holds ? line * Pool::kWidth + step : -1;
        const u32 window = first + nearest_inside(window_x, p.pooled_width);
        const Vec grad = Vec::load_shared_by_neighbours(grads.at(window), 0);
        const Places<W::kLanes> places = places_of(w, t, p.places, window);
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          if (places.of_lane[lane] == own_place) total[lane] += grad[lane];
        }
      }
    });
    return Vec::rounded(total.of);
  };
  w.template walk<greater(4 / (kDown * kAcross), 1)>(
      collect, [&](u32 row, const Vec& total) { result.store(row, total); });
}
