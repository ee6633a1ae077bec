// outer(inner(norm(input)) * gate + residual). The inner activation is computed anew each way.
#pragma once
#include "affine.cuh"

enum { kGate = kBias + 1 };

struct Gating {
  Rows input, residual;
  const float* table;
  const void* gate;
  float inner_slope, outer_slope;

  template <class W>
  DEVICE void share_out(const W& w, const Tiling& t, typename W::Lanes (&own)[4]) const {
    w.share_out(own, [&](u32 channel) {
      const Affine affine = Affine::load(table, t.channels, channel);
      const u64 at = u64(w.map) * t.channels + channel;
      return Floats<4>{affine.mean, affine.scale(), affine.bias,
                       load_element<typename W::Element>(gate, at)};
    });
  }
};

// What the outer activation sees.
template <bool kAdds>
DEVICE float gated_sum(float activated, float gate, float residual) {
  return kAdds ? fmaf(activated, gate, residual) : activated * gate;
}

struct ExciteOperands {
  void* workspace;
  Gating gating;
  Rows output;
};

template <class W, class Inner, bool kAdds, class Outer>
MAP_KERNEL excite(const Tiling t, const ExciteOperands p) {
  const W w(t);
  const Gating& g = p.gating;
  typename W::Lanes own[4];
  g.share_out(w, t, own);

  struct Loaded {
    typename W::Vec input, residual;
  };
  const auto input = w.column(g.input), residual = w.column(g.residual);
  const auto output = w.column(p.output);
  w.template walk<kAdds ? 4 : 7>(
      [&](u32 row) {
        Loaded in{input.load_last_use(row), {}};
        if constexpr (kAdds) in.residual = residual.load_last_use(row);
        return in;
      },
      [&](u32 row, const Loaded& in) {
        typename W::Lanes result;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const Normalized x(own, lane, in.input[lane]);
          const float activated = Inner::apply(x.value, g.inner_slope);
          const float sum = gated_sum<kAdds>(activated, own[kGate][lane], in.residual[lane]);
          result[lane] = Outer::apply(sum, g.outer_slope);
        }
        output.store(row, result);
      });
}

struct ExciteGradientOperands {
  void* workspace;
  Gating gating;
  Rows grad, other_grad, product_grad;  // the second may be absent, and is unless kWrites
  float* partials;
};

// With no outer activation the product's gradient is the incoming one, and nothing is written.
template <class W, class Inner, bool kAdds, class Outer, bool kWrites>
MAP_KERNEL excite_gradient(const Tiling t, const ExciteGradientOperands p) {
  const W w(t);
  const Gating& g = p.gating;
  typename W::Lanes own[4], sums[3] = {};
  g.share_out(w, t, own);

  struct Loaded {
    typename W::Vec grad, input, other_grad, residual;
  };
  const auto input = w.column(g.input), residual = w.column(g.residual);
  const auto grad = w.column(p.grad), other_grad = w.column(p.other_grad);
  const auto product_grad = w.column(p.product_grad);
  w.template walk<kWrites ? 2 : 4>(
      [&](u32 row) {
        Loaded in{grad.load(row), input.load(row), {}, {}};
        if (kWrites && p.other_grad.first) in.other_grad = other_grad.load_last_use(row);
        if constexpr (kAdds) in.residual = residual.load_last_use(row);
        return in;
      },
      [&](u32 row, const Loaded& in) {
        typename W::Lanes passed;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const Normalized x(own, lane, in.input[lane]);
          const float activated = Inner::apply(x.value, g.inner_slope);
          const float sum = gated_sum<kAdds>(activated, own[kGate][lane], in.residual[lane]);
          const float incoming = kWrites ? in.grad[lane] + in.other_grad[lane] : in.grad[lane];
          passed[lane] = Outer::gradient(incoming, sum, g.outer_slope);
          const float inner = Inner::gradient(passed[lane], x.value, g.inner_slope);
          sums[0][lane] = fmaf(passed[lane], activated, sums[0][lane]);
          sums[1][lane] += inner;
          sums[2][lane] = fmaf(inner, x.centred, sums[2][lane]);
        }
        if constexpr (kWrites) product_grad.store(row, passed);
      });
  w.publish(sums, p.partials);
}

struct GateSumsOperands {
  void* workspace;
  const float* partials;
  const void* gate;
  void* gate_grad;
  float* gate_sums;
};

template <class Element>
MAP_KERNEL excite_sums(const Merge merge, const GateSumsOperands p) {
  merge.run_on<3>(p.partials, [&](u32 at, Floats<3> sums) {
    const float gate = load_element<Element>(p.gate, at);
    store_element<Element>(p.gate_grad, at, sums.of[0]);
    p.gate_sums[at] = gate;
    UNROLL for (int sum = 1; sum < 3; ++sum) {
      p.gate_sums[u64(sum) * merge.outputs + at] = gate * sums.of[sum];
    }
  });
}
