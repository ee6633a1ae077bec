// Sums in a fixed order and with no atomics, so that the same input gives the same bits.
#pragma once
#include "vector.cuh"

enum class Kind {
  kMoments,   // a Pair is a mean and a centred sum of squares
  kGradient,  // a Pair is the gradient's sum and its dot product with the centred input
};

struct alignas(8) Pair {
  float first, second;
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

  DEVICE Pair result() const { return {centre, squares}; }
};

// A row of Pairs to merge. Entry i stands for unit * (whole + saturate(edge - i)) values: all took
// the same whole steps, and the last step reached only as far as `edge`.
struct Entries {
  int size;
  float unit, whole, edge;

  DEVICE float weight(int i) const { return whole + __saturatef(edge - float(i)); }
  DEVICE float total_weight() const { return whole * size + fminf(fmaxf(edge, 0.f), size); }
  DEVICE int last_with_values() const {
    return whole > 0.f ? size - 1 : greater(lesser(int(ceilf(edge)), size) - 1, 0);
  }
};

DEVICE float median(float a, float b, float c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// Merges a row of entries for each of `outputs` results; 2^shift neighbouring threads share a row.
// load(output, i) gives a Pair, and one thread for each result calls store(output, total).
// Memory idles while this runs, so it is straight-line code with all its loads issued first.
template <Kind kKind, int kBatch, class Load, class Store>
DEVICE void reduce(int outputs, Entries entries, int shift, Load load, Store store) {
  constexpr bool kMoments = kKind == Kind::kMoments;
  const int sharer = threadIdx.x & ((1 << shift) - 1), first_of_warp = (threadIdx.x & ~31) >> shift;

  ROLLED for (int base = 0; base + first_of_warp < outputs; base += blockDim.x >> shift) {
    const int wanted = base + (threadIdx.x >> shift), output = lesser(wanted, outputs - 1);
    Pair batch[kBatch];
    auto load_batch = [&](int first) {
      UNROLL for (int b = 0; b < kBatch; ++b) {
        const int i = first + (b << shift);
        batch[b] = i < entries.size ? load(output, i) : Pair{};
      }
    };
    load_batch(sharer);

    // Means are summed as offsets from a pivot among them. A median: an outlier is a poor one.
    float pivot = 0.f, sum = 0.f, squares = 0.f;
    if constexpr (kMoments) {
      const int last = entries.last_with_values();
      pivot = median(load(output, 0).first, load(output, last / 2).first, load(output, last).first);
    }
    ROLLED for (int first = sharer;;) {
      UNROLL for (int b = 0; b < kBatch; ++b) {
        const int i = first + (b << shift);
        const float gap = batch[b].first - pivot;
        const float weighted = kMoments ? (i < entries.size ? entries.weight(i) : 0.f) * gap : gap;
        sum += weighted;
        squares += kMoments ? fmaf(weighted * entries.unit, gap, batch[b].second) : batch[b].second;
      }
      first += kBatch << shift;
      if (first - sharer >= entries.size) break;
      load_batch(first);
    }
    ROLLED for (int distance = 1 << shift >> 1; distance; distance >>= 1) {
      sum += __shfl_xor_sync(~0u, sum, distance);
      squares += __shfl_xor_sync(~0u, squares, distance);
    }

    if constexpr (kMoments) {
      const float offset = __fdividef(sum, fmaxf(entries.total_weight(), 1e-9f));
      squares = fmaf(-offset * entries.unit, sum, squares);
      squares = squares < 0.f ? 0.f : squares;
      sum = pivot + offset;
    }
    if (wanted < outputs && sharer == 0) store(output, Pair{sum, squares});
  }
}
