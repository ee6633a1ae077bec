// The loaders of linear interpolation and of padding. Each direction loops over the tensor that it
// writes, and gathers from the other, so no two threads add to the same element. Sizes, scales and
// margins are run-time arguments. Axis 0 is the depth and axis 2 the width, and an image with
// `kAxes` spatial axes has the last of them.
#pragma once
#include "operands.cuh"

template <int kAxes>
struct Grids {
  static constexpr int kFirst = 3 - kAxes;
  int own[3], side[3], source_side[3];  // the pixel's coordinates, and the sides of both images

  DEVICE Grids(const Sides& s, Pixel at)
      : own{at.z<kAxes == 3>(s), kAxes > 1 ? at.y<kAxes == 3>(s) : 0, at.x(s)},
        side{kAxes == 3 ? int(s.depth) : 1, kAxes > 1 ? int(s.height) : 1, int(s.width)},
        source_side{kAxes == 3 ? s.source_depth : 1, kAxes > 1 ? s.source_height : 1,
                    s.source_width} {}

  // Counts the source's pixels from the start of the batch.
  DEVICE u32 source_row(u32 sample, int z, int y, int x) const {
    return ((sample * source_side[0] + z) * source_side[1] + y) * source_side[2] + x;
  }
};

template <class Element, int kLanes>
DEVICE Vector<Element, kLanes> load_row(Rows image, u32 row, Pixel at) {
  return Vector<Element, kLanes>::load_shared_by_neighbours(image.address<Element>(row, at.channel), 0);
}

// ---- Linear interpolation ----

// Where a pixel of the result lies in the input, in torch's fp32 arithmetic.
template <bool kAlignsCorners>
struct LinearAxis {
  static constexpr float kHalf = kAlignsCorners ? 0.f : 0.5f;
  float scale;
  int input_side;

  DEVICE float position(int pixel) const {
    return fminf(fmaxf(fmaf(scale, pixel + kHalf, -kHalf), 0.f), float(input_side - 1));
  }

  // The first of the result's pixels that lies at or after an input pixel, or else `result_side`.
  // A division finds it to within rounding, and forward's own arithmetic has the last word.
  DEVICE int first_from(int input, int result_side) const {
    if (input <= 0) return 0;
    if (input >= input_side) return result_side;
    int pixel = fminf(ceilf(__fdividef(input + kHalf, scale) - kHalf), float(result_side));
    ROLLED while (pixel > 0 && position(pixel - 1) >= input) --pixel;
    ROLLED while (pixel < result_side && position(pixel) < input) ++pixel;
    return pixel;
  }

  // The share of an input pixel in one of the result's pixels that reads it.
  DEVICE float weight(int pixel, int input) const { return 1.f - fabsf(position(pixel) - input); }
};

template <int kAxes, bool kAlignsCorners>
struct Interpolate {
  template <class Element, int kLanes>
  struct Of {
    static constexpr int kTaps = 1 << kAxes;
    static constexpr int kLoads = kLanes > 2 ? kTaps : kTaps / 2;  // Short vectors leave room for more.
    Vector<Element, kLanes> taps[kTaps];  // Bit 0 of a tap's number steps along the width.
    float fractions[3];

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      const Grids<kAxes> grids(sides, at);
      Of result;
      int lower[3] = {}, upper[3] = {};
      UNROLL for (int axis = grids.kFirst; axis < 3; ++axis) {
        const LinearAxis<kAlignsCorners> along{sides.scales[axis], grids.source_side[axis]};
        const float position = along.position(grids.own[axis]);
        lower[axis] = position;
        upper[axis] = lesser(lower[axis] + 1, along.input_side - 1);
        result.fractions[axis] = position - lower[axis];
      }
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        const u32 row = grids.source_row(at.sample, tap & 4 ? upper[0] : lower[0],
                                         tap & 2 ? upper[1] : lower[1], tap & 1 ? upper[2] : lower[2]);
        result.taps[tap] = load_row<Element, kLanes>(image, row, at);
      }
      return result;
    }

    DEVICE float operator[](int lane) const {
      float sum = 0.f;
      UNROLL for (int tap = 0; tap < kTaps; ++tap) {
        float weight = 1.f;
        UNROLL for (int bit = 0; bit < kAxes; ++bit) {
          weight *= tap >> bit & 1 ? fractions[2 - bit] : 1.f - fractions[2 - bit];
        }
        sum = fmaf(weight, taps[tap][lane], sum);
      }
      return sum;
    }
  };
};

// A pixel's gradient is a weighted sum over the box of the result's pixels that read it. The box is
// twice the scale factor wide, so neighbouring threads share their loads through L1.
template <int kAxes, bool kAlignsCorners>
struct InterpolateBackward {
  template <class Element, int kLanes, bool kIsChannelsFirst = false>
  struct Of : Lanes<kLanes> {
    static constexpr int kLoads = 8;  // The loop below keeps its own loads in flight.
    static constexpr int kBatch = kLanes > 2 ? 4 : 8;

    static DEVICE auto tap(const Sides& sides, Pixel at, Rows grad, u32 row) {
      if constexpr (kIsChannelsFirst) {
        const u64 plane = u32(sides.source_depth * sides.source_height * sides.source_width);
        const u64 first = (u64(at.sample) * (sides.channels - 1) + at.channel) * plane + row;
        Gathered<Element, kLanes> values;
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          values.singles[lane] =
              Vector<Element, 1>::load_shared_by_neighbours(grad.data, first + lane * plane);
        }
        return values;
      } else {
        return load_row<Element, kLanes>(grad, row, at);
      }
    }

    static DEVICE Of load(const Sides& sides, Pixel at, Rows grad) {
      const Grids<kAxes> grids(sides, at);
      LinearAxis<kAlignsCorners> along[3];
      int begin[3] = {}, end[3] = {1, 1, 1};
      UNROLL for (int axis = grids.kFirst; axis < 3; ++axis) {
        along[axis] = {sides.scales[axis], grids.side[axis]};
        begin[axis] = along[axis].first_from(grids.own[axis] - 1, grids.source_side[axis]);
        end[axis] = along[axis].first_from(grids.own[axis] + 1, grids.source_side[axis]);
      }
      auto weight = [&](int axis, int pixel) {
        return axis < grids.kFirst ? 1.f : along[axis].weight(pixel, grids.own[axis]);
      };
      Of total{};
      // The width is the outer loop, so that its weights are computed once for all the lines.
      ROLLED for (int left = begin[2]; left < end[2]; left += kBatch) {
        float across[kBatch];
        UNROLL for (int b = 0; b < kBatch; ++b) across[b] = weight(2, left + b);
        ROLLED for (int z = begin[0]; z < end[0]; ++z) {
          ROLLED for (int y = begin[1]; y < end[1]; ++y) {
            const u32 start = grids.source_row(at.sample, z, y, 0);
            const float of_line = weight(0, z) * weight(1, y);
            decltype(tap(sides, at, grad, 0)) taps[kBatch];
            UNROLL for (int b = 0; b < kBatch; ++b) {
              taps[b] = tap(sides, at, grad, start + lesser(left + b, end[2] - 1));
            }
            UNROLL for (int b = 0; b < kBatch; ++b) {
              // A weight of zero would not do for a tap past the end, which may be infinite.
              const bool counts = left + b < end[2];
              UNROLL for (int lane = 0; lane < kLanes; ++lane) {
                const float sum = fmaf(of_line * across[b], taps[b][lane], total[lane]);
                total[lane] = counts ? sum : total[lane];
              }
            }
          }
        }
      }
      return total;
    }
  };
};

// ---- Padding ----
//
// A mode maps a coordinate, which may lie outside the input, to the input's pixel. For backward,
// `copy(k, ...)` is the k-th of the `copies(...)` coordinates that map to a pixel, itself first.

struct Reflect {
  static DEVICE int inside(int at, int side) {
    return at < 0 ? -at : at >= side ? 2 * (side - 1) - at : at;
  }
  static DEVICE int in_front(int at, int before) { return at > 0 && at <= before; }
  static DEVICE int copies(int at, int side, int before, int after) {
    return 1 + in_front(at, before) + in_front(side - 1 - at, after);
  }
  static DEVICE int copy(int k, int at, int side, int before) {
    return k == 0 ? at : k <= in_front(at, before) ? -at : 2 * (side - 1) - at;
  }
};

struct Replicate {
  static DEVICE int inside(int at, int side) { return lesser(greater(at, 0), side - 1); }
  static DEVICE int in_front(int at, int before) { return at == 0 ? before : 0; }
  static DEVICE int copies(int at, int side, int before, int after) {
    return 1 + in_front(at, before) + in_front(side - 1 - at, after);
  }
  static DEVICE int copy(int k, int at, int, int before) {
    return k <= in_front(at, before) ? at - k : at + k - in_front(at, before);
  }
};

// With `kFills`, a pixel outside the input is `fill`. It still loads one, so that no branch comes
// between the loads. The gradient of that padding is the padding with the opposite margins.
template <int kAxes, class Mode, bool kFills>
struct Pad {
  template <class Element, int kLanes>
  struct Of {
    static constexpr int kLoads = kFills ? 2 : 1;
    Vector<Element, kLanes> values;
    bool is_outside;
    float fill;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows image) {
      const Grids<kAxes> grids(sides, at);
      int from[3] = {};
      bool is_outside = false;
      UNROLL for (int axis = grids.kFirst; axis < 3; ++axis) {
        const int shifted = grids.own[axis] - sides.shifts[axis];
        from[axis] = Mode::inside(shifted, grids.source_side[axis]);
        is_outside |= from[axis] != shifted;
      }
      const u32 row = grids.source_row(at.sample, from[0], from[1], from[2]);
      return {load_row<Element, kLanes>(image, row, at), is_outside, sides.fill};
    }

    DEVICE float operator[](int lane) const { return kFills && is_outside ? fill : values[lane]; }
  };
};

// Most pixels have one copy, whose load stays in flight. Those near an edge add up several.
template <int kAxes, class Mode>
struct PadBackward {
  template <class Element, int kLanes, class Vec = Vector<Element, kLanes>>
  struct Of : Vec {
    static constexpr int kLoads = 2;

    static DEVICE Of load(const Sides& sides, Pixel at, Rows grad) {
      const Grids<kAxes> grids(sides, at);
      int copies[3] = {1, 1, 1};
      UNROLL for (int axis = grids.kFirst; axis < 3; ++axis) {
        const int before = sides.shifts[axis];
        const int after = grids.source_side[axis] - grids.side[axis] - before;
        copies[axis] = Mode::copies(grids.own[axis], grids.side[axis], before, after);
      }
      auto coordinate = [&](int axis, int k) {
        const int before = sides.shifts[axis];
        return axis < grids.kFirst ? 0 : Mode::copy(k, grids.own[axis], grids.side[axis], before) + before;
      };
      auto tap = [&](int i, int j, int k) {
        const u32 row = grids.source_row(at.sample, coordinate(0, i), coordinate(1, j), coordinate(2, k));
        return load_row<Element, kLanes>(grad, row, at);
      };
      Vec values = tap(0, 0, 0);
      if (copies[0] + copies[1] + copies[2] > 3) {
        Lanes<kLanes> total{};
        ROLLED for (int i = 0; i < copies[0]; ++i) {
          ROLLED for (int j = 0; j < copies[1]; ++j) {
            ROLLED for (int k = 0; k < copies[2]; ++k) {
              const Vec copy = tap(i, j, k);
              UNROLL for (int lane = 0; lane < kLanes; ++lane) total[lane] += copy[lane];
            }
          }
        }
        values = Vec::rounded(total.of);
      }
      return {values};
    }
  };
};
