// The mean over each map of activation(norm(input)). problem.py names its tensors.
#pragma once
#include "affine.cuh"

struct SqueezeOperands {
  void* workspace;
  Rows input;
  const float* moments;  // null on running statistics
  float *table, *partials;
  Norm norm;
  float slope;
};

template <class W, class Activation>
MAP_KERNEL squeeze(const Tiling t, const SqueezeOperands p) {
  const W w(t);
  typename W::Lanes own[3], sums[3] = {};
  w.share_out(own, [&](u32 channel) {
    auto moment = [&](int which) { return p.moments ? p.moments[which * t.channels + channel] : 0.f; };
    const Affine affine =
        settle(p.norm, moment(0), moment(1), moment(2), w.leads(), p.table, t.channels, channel);
    return Floats<3>{affine.mean, affine.scale(), affine.bias};
  });

  const auto input = w.column(p.input);
  w.template walk<7>([&](u32 row) { return input.load(row); },
                     [&](u32, const typename W::Vec& vector) {
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
                         const Normalized x(own, lane, vector[lane]);
                         const float derivative = Activation::gradient(1.f, x.value, p.slope);
                         sums[0][lane] += Activation::apply(x.value, p.slope);
                         sums[1][lane] += derivative;
                         sums[2][lane] = fmaf(derivative, x.centred, sums[2][lane]);
                       }
                     });
  w.publish(sums, p.partials);
}

struct MeansOperands {
  void* workspace;
  const float* partials;
  void* means;
  float* averages;
  float pixels;
};

template <class Element>
MAP_KERNEL squeeze_means(const Merge merge, const MeansOperands p) {
  merge.run_on<3>(p.partials, [&](u32 at, Floats<3> sums) {
    store_element<Element>(p.means, at, sums.of[0] / p.pixels);
    UNROLL for (int sum = 0; sum < 3; ++sum) {
      p.averages[u64(sum) * merge.outputs + at] = sums.of[sum] / p.pixels;
    }
  });
}

struct NormSumsOperands {
  void* workspace;
  const void* means_grad;
  const float *gate_sums, *averages, *table;  // with no gate, the first is null
  float *weight_grad, *bias_grad;
};

// The norm's sums over the batch, from those of each map.
template <class Element>
MAP_KERNEL squeeze_sums(const Merge merge, const NormSumsOperands p) {
  const u64 plane = u64(merge.outputs) * merge.entries;
  merge.run<2>(
      [&](u32 channel, u32 map) {
        const u64 at = u64(map) * merge.outputs + channel;
        const float mean_grad = load_element<Element>(p.means_grad, at);
        Floats<2> terms;
        UNROLL for (int sum = 0; sum < 2; ++sum) {
          const u64 entry = (sum + 1) * plane + at;
          const float average = p.averages[entry];
          // A map whose every ReLU is closed stops an infinite gradient too.
          terms.of[sum] = average == 0.f ? 0.f : average * mean_grad;
          if (p.gate_sums) terms.of[sum] += p.gate_sums[entry];
        }
        return terms;
      },
      [&](u32 channel, Floats<2> sums) {
        p.bias_grad[channel] = sums.of[0];
        p.weight_grad[channel] = sums.of[1] * Affine::load(p.table, merge.outputs, channel).invstd;
      });
}

struct SqueezeGradientOperands {
  void* workspace;
  Rows product_grad, input, input_grad;  // with no gate, the first is absent
  const void* means_grad;
  const float *gate_sums, *table, *weight_grad, *bias_grad;
  float inverse_count;  // 0 on running statistics
  float slope;
};

template <class W, class Activation>
MAP_KERNEL squeeze_gradient(const Tiling t, const SqueezeGradientOperands p) {
  enum { kGate = kBias + 1, kFromMean, kLevel, kSlope };
  const W w(t);
  const bool is_frozen = p.inverse_count == 0.f;
  typename W::Lanes own[7];
  w.share_out(own, [&](u32 channel) {
    const Affine affine = Affine::load(p.table, t.channels, channel);
    const u64 at = u64(w.map) * t.channels + channel;
    const float share = -affine.scale() * p.inverse_count;
    return Floats<7>{affine.mean,
                     affine.scale(),
                     affine.bias,
                     p.gate_sums ? p.gate_sums[at] : 0.f,
                     load_element<typename W::Element>(p.means_grad, at) / float(t.pixels),
                     share * p.bias_grad[channel],
                     share * p.weight_grad[channel] * affine.invstd};
  });

  struct Loaded {
    typename W::Vec input, product_grad;
  };
  const auto input = w.column(p.input), product_grad = w.column(p.product_grad);
  const auto input_grad = w.column(p.input_grad);
  w.template walk<4>(
      [&](u32 row) {
        Loaded in{input.load_last_use(row), {}};
        if (p.product_grad.first) in.product_grad = product_grad.load_last_use(row);
        return in;
      },
      [&](u32 row, const Loaded& in) {
        typename W::Lanes result;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const Normalized x(own, lane, in.input[lane]);
          const float grad = fmaf(in.product_grad[lane], own[kGate][lane], own[kFromMean][lane]);
          const float shared =
              is_frozen ? 0.f : fmaf(x.centred, own[kSlope][lane], own[kLevel][lane]);
          result[lane] =
              fmaf(Activation::gradient(grad, x.value, p.slope), own[kScale][lane], shared);
        }
        input_grad.store(row, result);
      });
}
