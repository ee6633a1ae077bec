// The loaders of a dilated 3x3 convolution whose output has its input's sides. One of their two
// images is nine times as wide as the other: it has each pixel's nine taps side by side. The
// dilations are the run-time `shifts`.
#pragma once
#include "operands.cuh"

constexpr int kTaps = 9;

// Adds up what the nine input pixels of a window contribute to its output.
struct Col2im {
  template <class Element, int kLanes, class Vec = Vector<Element, kLanes>>
  struct Of {
    static constexpr int kLoads = kTaps;
    Vec taps[kTaps];

    static DEVICE Of load(const Sides& sides, Pixel at, Rows partials) {
      const int y = at.y<false>(sides), x = at.x(sides);
      Of result{};
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        const u32 from_y = y + (tap / 3 - 1) * sides.shifts[1];
        const u32 from_x = x + (tap % 3 - 1) * sides.shifts[2];
        const u32 row = ((at.sample * sides.height + from_y) * sides.width + from_x) * kTaps + tap;
        if (from_y < sides.height && from_x < sides.width) {
          result.taps[tap] = Vec::load_shared_by_neighbours(partials.address<Element>(row, at.channel), 0);
        }
      }
      return result;
    }

    DEVICE float operator[](int lane) const {
      float sum = taps[0][lane];
      UNROLL for (int tap = 1; tap < kTaps; ++tap) sum += taps[tap][lane];
      return sum;
    }
  };
};

// The gradient of the output pixel that read an input pixel with this tap, or zero if none did.
struct Im2col {
  template <class Element, int kLanes, class Vec = Vector<Element, kLanes>>
  struct Of : Vec {
    static constexpr int kLoads = 1;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows grad) {
      const u32 column = at.x(sides), width = sides.source_width;
      const int x = column / kTaps, tap = column % kTaps;
      const u32 from_y = at.y<false>(sides) - (tap / 3 - 1) * sides.shifts[1];
      const u32 from_x = x - (tap % 3 - 1) * sides.shifts[2];
      const u32 row = (at.sample * sides.height + from_y) * width + from_x;
      Vec values{};
      if (from_y < sides.height && from_x < width) {
        values = Vec::load_shared_by_neighbours(grad.address<Element>(row, at.channel), 0);
      }
      return {values};
    }
  };
};
