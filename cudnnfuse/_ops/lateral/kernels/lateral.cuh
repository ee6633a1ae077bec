// The gradient of convolution + bias + enlarged coarser level, for all three in one pass.
// It walks the coarser level, each of whose pixels stands for two by two of the result's.
#pragma once
#include "bias.cuh"
#include "levels.cuh"

struct LateralOperands {
  void* workspace;
  Rows grads[2];
  Rows total;  // their sum, if the convolution cannot read the first as it is
  Rows coarser;
  u32 width;  // of the coarser level
  float* partials;
};

template <class Lanes>
struct TwoByTwo {
  Lanes pixels[4];
};

template <class W, class CoarserElement, class... GradElements>
MAP_KERNEL split_gradient(const Tiling t, const LateralOperands p) {
  using Lanes = typename W::Lanes;
  const W w(t);
  Lanes bias[1] = {};
  auto pixel = [&](u32 row, int i) { return 2 * (row + (row / p.width + i / 2) * p.width) + i % 2; };
  auto load = [&](u32 row) {
    TwoByTwo<Lanes> totals{};
    UNROLL for (int i = 0; i < 4; ++i) {
      int index = 0;
      (add_lanes(totals.pixels[i], Level<GradElements>::load(w, p.grads[index++], pixel(row, i))),
       ...);
    }
    return totals;
  };
  w.template walk<8 / W::kLanes>(load, [&](u32 row, const TwoByTwo<Lanes>& totals) {
    Lanes share{};
    UNROLL for (int i = 0; i < 4; ++i) {
      if (p.total.first) Level<typename W::Element>::store(w, p.total, pixel(row, i), totals.pixels[i]);
      add_lanes(share, totals.pixels[i]);
    }
    Level<CoarserElement>::store(w, p.coarser, row, share);
    add_lanes(bias[0], share);
  });
  w.publish(bias, p.partials);
}
