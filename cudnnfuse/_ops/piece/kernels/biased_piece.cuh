// A piece that a convolution left without its bias. Moving it adds the bias, and gathering its
// gradient sums the bias's, for each of which torch would make a pass.
#pragma once
#include "maps.cuh"

struct BiasedOperands {
  void* workspace;
  Rows from, to;
  float* vector;  // forward: the bias; backward: the blocks' sums
};

template <class W>
MAP_KERNEL place_with_bias(const Tiling t, const BiasedOperands p) {
  const W w(t);
  typename W::Lanes bias[1];
  w.share_out(bias, [&](u32 channel) { return Floats<1>{p.vector[channel]}; });
  const auto from = w.column(p.from), to = w.column(p.to);
  w.template walk<8>([&](u32 row) { return from.load_last_use(row); },
                     [&](u32 row, const typename W::Vec& values) {
                       typename W::Lanes sums;
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
                         sums[lane] = values[lane] + bias[0][lane];
                       to.store(row, sums);
                     });
}

template <class W>
MAP_KERNEL gather_and_sum(const Tiling t, const BiasedOperands p) {
  const W w(t);
  typename W::Lanes sums[1] = {};
  const auto from = w.column(p.from), to = w.column(p.to);
  w.template walk<8>([&](u32 row) { return from.load_last_use(row); },
                     [&](u32 row, const typename W::Vec& grad) {
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
                         sums[0][lane] += grad[lane];
                       to.store(row, grad);
                     });
  w.publish(sums, p.vector);
}

struct BiasGradientOperands {
  void* workspace;
  const float* partials;
  float* bias_grad;
};

template <class Element>
MAP_KERNEL bias_gradient(const Merge merge, const BiasGradientOperands p) {
  merge.run_on<1>(p.partials, [&](u32 channel, Floats<1> sum) { p.bias_grad[channel] = sum.of[0]; });
}
