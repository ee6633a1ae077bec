// The loaders of the pools. Each direction loops over the tensor that it writes, and gathers from
// the other, so no two threads add to the same element.
#pragma once
#include "operands.cuh"

// The window along the depth, the height or the width.
template <int kSize_, int kStride_, int kPad_, bool kCountsPad>
struct Axis {
  static constexpr bool kExists = true;
  static constexpr int kSize = kSize_, kStride = kStride_, kPad = kPad_;
  static constexpr int kOverlap = (kSize + kStride - 1) / kStride;  // the most windows on a pixel

  static DEVICE int start(int window) { return window * kStride - kPad; }
  static DEVICE int last_window_on(int pixel) { return u32(pixel + kPad) / kStride; }

  // An average's divisor. It is at least 1, also for a window that does not exist.
  static DEVICE int count(int window, int side) {
    const int margin = kCountsPad ? kPad : 0;
    return greater(lesser(start(window) + kSize, side + margin) - greater(start(window), -margin), 1);
  }
};

// The depth of a sequence or of a 2-D image. It leaves no code behind.
struct Flat : Axis<1, 1, 0, true> {
  static constexpr bool kExists = false;
  static DEVICE int count(int, int) { return 1; }
};

// The pixels of one sample of the image that a pool reads.
template <class Element, int kLanes, bool kIsVolume>
struct Source {
  using Vec = Vector<Element, kLanes>;
  const Sides& sides;
  Pixel at;
  Rows image;

  DEVICE int depth() const { return kIsVolume ? sides.source_depth : 1; }
  DEVICE bool has(int z, int y, int x) const {
    return u32(z) < u32(depth()) && u32(y) < u32(sides.source_height) &&
           u32(x) < u32(sides.source_width);
  }
  DEVICE int nearest_z(int z) const { return lesser(greater(z, 0), depth() - 1); }
  DEVICE int nearest_y(int y) const { return lesser(greater(y, 0), sides.source_height - 1); }
  DEVICE int nearest_x(int x) const { return lesser(greater(x, 0), sides.source_width - 1); }

  DEVICE const u8* address(int z, int y, int x) const {
    const u32 line = (at.sample * depth() + z) * sides.source_height + y;
    return image.address<Element>(line * sides.source_width + x, at.channel);
  }
  DEVICE Vec load(int z, int y, int x) const {
    return Vec::load_shared_by_neighbours(address(z, y, x), 0);
  }
};

DEVICE float reciprocal_of(int count) { return __fdividef(1.f, float(count)); }

template <class Deep, class Down, class Across>
struct AvgPool {
  template <class Element, int kLanes>
  struct Of {
    static constexpr int kFace = Down::kSize * Across::kSize, kLoads = Deep::kSize * kFace;
    Vector<Element, kLanes> taps[kLoads];
    float weight;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      const Source<Element, kLanes, Deep::kExists> source{sides, at, image};
      const int window_z = at.z<Deep::kExists>(sides);
      const int window_y = at.y<Deep::kExists>(sides), window_x = at.x(sides);
      Of result{{},
                reciprocal_of(Deep::count(window_z, sides.source_depth) *
                              Down::count(window_y, sides.source_height) *
                              Across::count(window_x, sides.source_width))};
      UNROLL for (int tap = 0; tap < kLoads; ++tap) {
        const int z = Deep::start(window_z) + tap / kFace;
        const int y = Down::start(window_y) + tap % kFace / Across::kSize;
        const int x = Across::start(window_x) + tap % Across::kSize;
        if (source.has(z, y, x)) result.taps[tap] = source.load(z, y, x);
      }
      return result;
    }

    DEVICE float operator[](int lane) const {
      float sum = taps[0][lane];
      UNROLL for (int tap = 1; tap < kLoads; ++tap) sum += taps[tap][lane];
      return sum * weight;
    }
  };
};

// A pixel's gradient is the sum over the windows that cover it, each divided by its own count.
template <class Deep, class Down, class Across>
struct AvgPoolBackward {
  template <class Element, int kLanes>
  struct Of {
    static constexpr int kFace = Down::kOverlap * Across::kOverlap, kLoads = Deep::kOverlap * kFace;
    Vector<Element, kLanes> taps[kLoads];
    int last_z, last_y, last_x, depth, height, width;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows grad) {
      const Source<Element, kLanes, Deep::kExists> source{sides, at, grad};
      const int z = at.z<Deep::kExists>(sides), y = at.y<Deep::kExists>(sides), x = at.x(sides);
      Of result{{},
                Deep::last_window_on(z), Down::last_window_on(y), Across::last_window_on(x),
                int(sides.depth), int(sides.height), int(sides.width)};
      UNROLL for (int tap = 0; tap < kLoads; ++tap) {
        const int window_z = result.window_z(tap);
        const int window_y = result.window_y(tap), window_x = result.window_x(tap);
        const bool covers = z < Deep::start(window_z) + Deep::kSize &&
                            y < Down::start(window_y) + Down::kSize &&
                            x < Across::start(window_x) + Across::kSize;
        if (covers && source.has(window_z, window_y, window_x)) {
          result.taps[tap] = source.load(window_z, window_y, window_x);
        }
      }
      return result;
    }

    DEVICE int window_z(int tap) const { return last_z - tap / kFace; }
    DEVICE int window_y(int tap) const { return last_y - tap % kFace / Across::kOverlap; }
    DEVICE int window_x(int tap) const { return last_x - tap % Across::kOverlap; }

    DEVICE float operator[](int lane) const {
      float sum = 0.f;
      UNROLL for (int tap = 0; tap < kLoads; ++tap) {
        const int count = Deep::count(window_z(tap), depth) * Down::count(window_y(tap), height) *
                          Across::count(window_x(tap), width);
        sum = fmaf(taps[tap][lane], reciprocal_of(count), sum);
      }
      return sum;
    }
  };
};

// Calls visit(plane, line) in memory order. Only small windows are unrolled whole.
template <int kPlanes, int kLines, int kAcross, class Visit>
DEVICE void for_each_line(Visit visit) {
  auto visit_line = [&](int at) { kPlanes > 1 ? visit(at / kLines, at % kLines) : visit(0, at); };
  if constexpr (kPlanes * kLines * kAcross <= 9) {
    UNROLL for (int at = 0; at < kPlanes * kLines; ++at) visit_line(at);
  } else {
    ROLLED for (int at = 0; at < kPlanes * kLines; ++at) visit_line(at);
  }
}

// In both directions of a max-pool, a tap outside the image reads the nearest one inside, to no
// effect. With no branch around them, the loads of a whole line of taps are in flight together.
template <class Deep, class Down, class Across>
struct MaxPool {
  template <class Element, int kLanes>
  struct Of : Lanes<kLanes> {
    static constexpr int kLoads = greater(Deep::kSize * Down::kSize * Across::kSize, 4);
    Lanes<kLanes> indices;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      const Source<Element, kLanes, Deep::kExists> source{sides, at, image};
      const int front = Deep::start(at.z<Deep::kExists>(sides));
      const int top = Down::start(at.y<Deep::kExists>(sides)), left = Across::start(at.x(sides));
      Of best;
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        // As in torch, the first value inside the image wins if nothing beats -inf.
        best[lane] = __uint_as_float(0xff800000u);
        best.indices[lane] =
            (greater(-front, 0) * Down::kSize + greater(-top, 0)) * Across::kSize + greater(-left, 0);
      }
      for_each_line<Deep::kSize, Down::kSize, Across::kSize>([&](int plane, int line) {
        const int z = source.nearest_z(front + plane), y = source.nearest_y(top + line);
        UNROLL for (int step = 0; step < Across::kSize; ++step) {
          // A repeated tap needs no test, because it has the index of the one that it repeats.
          const int x = source.nearest_x(left + step);
          const float index = ((z - front) * Down::kSize + y - top) * Across::kSize + x - left;
          const auto values = source.load(z, y, x);
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            const float value = values[lane];
            if (value > best[lane] || value != value) best[lane] = value, best.indices[lane] = index;
          }
        }
      });
      return best;
    }
  };
};

// A pixel's gradient is the sum over the windows that cover it and that it won.
template <class Deep, class Down, class Across>
struct MaxUnpool {
  template <class Element, int kLanes>
  struct Of : Vector<Element, kLanes> {
    static constexpr int kLoads = 2 * Deep::kOverlap * Down::kOverlap * Across::kOverlap;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows grad, Rows indices) {
      const Source<Element, kLanes, Deep::kExists> grads{sides, at, grad};
      const Source<UInt8, kLanes, Deep::kExists> winners{sides, at, indices};
      const int z = at.z<Deep::kExists>(sides), y = at.y<Deep::kExists>(sides), x = at.x(sides);
      Lanes<kLanes> total{};
      for_each_line<Deep::kOverlap, Down::kOverlap, Across::kOverlap>([&](int ahead, int up) {
        const int window_z = Deep::last_window_on(z) - ahead, plane = z - Deep::start(window_z);
        const int window_y = Down::last_window_on(y) - up, line = y - Down::start(window_y);
        UNROLL for (int back = 0; back < Across::kOverlap; ++back) {
          const int window_x = Across::last_window_on(x) - back, step = x - Across::start(window_x);
          const bool covers = plane < Deep::kSize && line < Down::kSize && step < Across::kSize &&
                              grads.has(window_z, window_y, window_x);
          const int own_index = covers ? (plane * Down::kSize + line) * Across::kSize + step : -1;
          const int read_z = grads.nearest_z(window_z);
          const int read_y = grads.nearest_y(window_y), read_x = grads.nearest_x(window_x);
          const auto values = grads.load(read_z, read_y, read_x);
          const auto won =
              *reinterpret_cast<const Bytes<kLanes>*>(winners.address(read_z, read_y, read_x));
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            if (won.of[lane] == own_index) total[lane] += values[lane];
          }
        }
      });
      return {Vector<Element, kLanes>::rounded(total.of)};
    }
  };
};
