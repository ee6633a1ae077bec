// How a pass reduces over its pixels. A reduction has an `identity`, and `add(total, terms)`.
#pragma once
#include "operands.cuh"

template <int kCount>
struct Floats {
  float of[greater(kCount, 1)];
};

struct Sum {
  static constexpr bool kIsSum = true;

  template <int kCount>
  static DEVICE Floats<kCount> identity() {
    return {};
  }

  template <int kCount>
  static DEVICE void add(Floats<kCount>& total, const Floats<kCount>& terms) {
    UNROLL for (int i = 0; i < kCount; ++i) total.of[i] += terms.of[i];
  }
};

// Which of several equal maxima count. See `Ties` in declaration.py.
enum class Ties { first, last_nan, all };

// The first value is the maximum, and NaN beats every number. The other values are taken from the
// pixel that wins. Unless all tied pixels count, the second is that pixel's index, which breaks
// ties, so that the result does not depend on the order of the terms.
template <Ties kTies>
struct Maximum {
  static constexpr bool kIsSum = false;

  template <int kCount>
  static DEVICE Floats<kCount> identity() {
    const float infinity = __uint_as_float(0x7f800000u);
    return {{-infinity, kTies == Ties::all ? 0.f : infinity}};
  }

  template <int kCount>
  static DEVICE void add(Floats<kCount>& total, const Floats<kCount>& terms) {
    const float best = total.of[0], value = terms.of[0];
    const bool is_nan = value != value, was_nan = best != best;
    const bool is_greater = value > best || (is_nan && !was_nan);
    if constexpr (kTies == Ties::all) {
      // No pixel equals NaN, so none counts once there is one.
      total.of[0] = is_greater ? value : best;
      UNROLL for (int i = 1; i < kCount; ++i) {
        total.of[i] = (is_greater ? 0.f : total.of[i]) + (value >= best ? terms.of[i] : 0.f);
      }
    } else {
      const bool is_earlier = terms.of[1] < total.of[1];
      const bool wins_as_nan = is_nan && was_nan && is_earlier == (kTies == Ties::first);
      const bool wins = is_greater || (value == best && is_earlier) || wins_as_nan;
      UNROLL for (int i = 0; i < kCount; ++i) total.of[i] = wins ? terms.of[i] : total.of[i];
    }
  }
};

template <int kLanes, int kCount>
DEVICE void set_lane(Lanes<kLanes>* totals, int lane, const Floats<kCount>& values) {
  UNROLL for (int i = 0; i < kCount; ++i) totals[i][lane] = values.of[i];
}

template <class Reduction, int kCount, int kLanes>
DEVICE void add_to_lane(Lanes<kLanes>* totals, int lane, const Floats<kCount>& terms) {
  Floats<kCount> total;
  UNROLL for (int i = 0; i < kCount; ++i) total.of[i] = totals[i][lane];
  Reduction::add(total, terms);
  set_lane(totals, lane, total);
}
