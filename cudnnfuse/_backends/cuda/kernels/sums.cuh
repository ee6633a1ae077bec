// What the two passes add up. Both kinds travel as a Pair, and merge in a fixed order.
#pragma once
#include "hardware.cuh"

struct alignas(8) Pair {
  float first, second;
};

// Mean and centred sum of squares.
struct Moments {
  static constexpr bool kCentred = true;
  float mean, squares, count;

  // Chan's update. The products are ordered so that an empty side gives 0, never inf * 0.
  DEVICE void merge(Moments other) {
    float total = count + other.count;
    float share = other.count == 0.f ? 0.f : count == 0.f ? 1.f : __fdividef(other.count, total);
    float gap = other.mean - mean;
    mean = fmaf(gap, share, mean);
    squares += fmaf(gap * share * count, gap, other.squares);
    count = total;
  }
};

// The gradient's sum, and its dot product with the centred input.
struct GradientSums {
  static constexpr bool kCentred = false;
  float sum, dot, count;

  DEVICE void merge(GradientSums other) {
    sum += other.sum;
    dot += other.dot;
  }
};

// One thread's moments, at three operations a value: sums about a centre that is moved to the
// mean after every few values, so that no outlier can stay a poor centre for long.
struct MomentsAccumulator {
  float centre = 0.f, sum = 0.f, squares = 0.f;

  DEVICE void add(float value) {
    float gap = value - centre;
    sum += gap;
    squares = fmaf(gap, gap, squares);
  }

  // What rounding keeps the centre from moving stays in `sum`, so nothing drifts.
  DEVICE void recentre(float count, float inverse_count) {
    float moved = fmaf(sum, inverse_count, centre);
    float step = moved - centre;
    float rest = fmaf(-count, step, sum);
    squares = fmaf(-step, sum + rest, squares);
    sum = rest;
    centre = moved;
  }

  DEVICE Pair result() const { return {centre, squares < 0.f ? 0.f : squares}; }
};
