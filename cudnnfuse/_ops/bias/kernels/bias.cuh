// A convolution's bias. Each pass can move the maps as it goes, which would take torch another.
#pragma once
#include "maps.cuh"

struct BiasOperands {
  void* workspace;
  Rows from, to;
  void* vector;  // forward: the bias; backward: the blocks' sums, as floats
};

template <class W, class BiasElement>
MAP_KERNEL add_bias(const Tiling t, const BiasOperands p) {
  const W w(t);
  typename W::Lanes bias[1];
  w.share_out(bias, [&](u32 channel) { return Floats<1>{load_element<BiasElement>(p.vector, channel)}; });
  const auto from = w.column(p.from), to = w.column(p.to);
  w.template walk<8>([&](u32 row) { return from.load_last_use(row); },
                     [&](u32 row, const typename W::Vec& values) {
                       typename W::Lanes sums;
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
                         sums[lane] = values[lane] + bias[0][lane];
                       to.store(row, sums);
                     });
}

// With no copy to write, the convolution reads the same rows next.
template <class W>
MAP_KERNEL sum_rows(const Tiling t, const BiasOperands p) {
  const W w(t);
  typename W::Lanes sums[1] = {};
  const auto from = w.column(p.from), to = w.column(p.to);
  const CachePolicy policy = CachePolicy::keep_if(!p.to.first);
  w.template walk<8>([&](u32 row) { return W::Vec::load(from.at(row), 0, policy); },
                     [&](u32 row, const typename W::Vec& grad) {
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane)
                         sums[0][lane] += grad[lane];
                       if (p.to.first) to.store(row, grad);
                     });
  w.publish(sums, static_cast<float*>(p.vector));
}

// `from` is channels-first. A thread takes one element from each of its planes.
template <class W>
MAP_KERNEL sum_planes(const Tiling t, const BiasOperands p) {
  using Picked = Gathered<typename W::Element, W::kLanes>;
  const W w(t);
  typename W::Lanes sums[1] = {};
  const auto to = w.column(p.to);
  const u64 ahead_of_row = (u64(w.map) * (t.channels - 1) + w.channel) * t.pixels;
  w.template walk<6>(
      [&](u32 row) {
        return Picked::load(p.from.first, Strided<u64>{ahead_of_row + row, t.pixels}, CachePolicy::keep_if(true));
      },
      [&](u32 row, const Picked& grad) {
        typename W::Lanes values;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) sums[0][lane] += values[lane] = grad[lane];
        to.store(row, values);
      });
  w.publish(sums, static_cast<float*>(p.vector));
}

struct BiasGradientOperands {
  void* workspace;
  const float* partials;
  void* bias_grad;
};

template <class BiasElement>
MAP_KERNEL bias_gradient(const Merge merge, const BiasGradientOperands p) {
  merge.run_on<1>(p.partials, [&](u32 channel, Floats<1> sum) {
    store_element<BiasElement>(p.bias_grad, channel, sum.of[0]);
  });
}
