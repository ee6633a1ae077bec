// A layer of a dense block. problem.py names its tensors.
//
// A norm's input gradient is scale * grad, plus what flows through its mean and variance. The
// second share is affine in the input, but known only once the whole channel has been summed. So it
// is handed on as the moments' gradient, and the layer before adds it in the pass that it makes
// anyway. No tensor is read twice.
#pragma once
#include "affine.cuh"

// Where the feature lies among the channels.
struct Growth {
  u32 start, added;

  DEVICE bool is_added(u32 channel) const { return channel - start < added; }
  DEVICE u32 among_earlier(u32 channel) const { return start ? channel : channel - added; }
};

// What the moments' gradient adds to an element's: level + slope * (input - mean).
struct ThroughMoments {
  float level = 0.f, slope = 0.f;

  DEVICE ThroughMoments(const float* moments_grad, const Tiling& t, u32 channel) {
    if (!moments_grad) return;
    const float share = 1.f / float(t.pixels);
    level = share * moments_grad[channel];
    slope = 2.f * share * moments_grad[t.channels + channel];
  }
};

struct LayerOperands {
  void* workspace;
  Rows joined, feature, output;
  const float *earlier_moments, *feature_moments;  // null on running statistics
  float *moments, *table;
  Norm norm;
  Growth growth;
  float slope;
};

template <class W, class Activation>
MAP_KERNEL dense_layer(const Tiling t, const LayerOperands p) {
  const W w(t);
  const Growth growth = p.growth;
  typename W::Lanes own[3];
  w.share_out(own, [&](u32 channel) {
    float count = 0.f, mean = 0.f, var = 0.f;
    if (p.feature_moments) {
      const bool is_added = growth.is_added(channel);
      const u32 pitch = is_added ? growth.added : t.channels - growth.added;
      const float* entry = is_added ? p.feature_moments + pitch + (channel - growth.start)
                                    : p.earlier_moments + growth.among_earlier(channel);
      count = float(t.pixels), mean = entry[0], var = entry[pitch];
      if (w.leads()) p.moments[channel] = mean, p.moments[t.channels + channel] = var;
    }
    const Affine affine = settle(p.norm, count, mean, var, w.leads(), p.table, t.channels, channel);
    return Floats<3>{affine.mean, affine.scale(), affine.bias};
  });

  const bool is_added = growth.is_added(w.channel);
  const auto joined = w.column(p.joined), output = w.column(p.output);
  const auto input = is_added ? w.column(p.feature, growth.start) : joined;
  w.template walk<8>([&](u32 row) { return input.load(row); },
                     [&](u32 row, const typename W::Vec& x) {
                       typename W::Lanes y;
                       UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
                         y[lane] = Activation::apply(Normalized(own, lane, x[lane]).value, p.slope);
                       }
                       output.store(row, y);
                       if (is_added) joined.store(row, x);
                     });
}

struct AccumulateOperands {
  void* workspace;
  Rows grad, joined_grad, joined, total;
  const float *moments_grad, *table;
  float* partials;
  float slope;
};

// total = joined_grad + the later layer's share through its moments + this layer's direct share.
template <class W, class Activation>
MAP_KERNEL dense_accumulate(const Tiling t, const AccumulateOperands p) {
  enum { kLevel = kBias + 1, kSlope };
  const W w(t);
  typename W::Lanes own[5], sums[2] = {};
  w.share_out(own, [&](u32 channel) {
    const Affine affine = Affine::load(p.table, t.channels, channel);
    const ThroughMoments later(p.moments_grad, t, channel);
    return Floats<5>{affine.mean, affine.scale(), affine.bias, later.level, later.slope};
  });

  struct Loaded {
    typename W::Vec grad, input, so_far;
  };
  const auto grad = w.column(p.grad), joined = w.column(p.joined);
  const auto joined_grad = w.column(p.joined_grad), total = w.column(p.total);
  w.template walk<3>(
      [&](u32 row) {
        Loaded in{grad.load_last_use(row), joined.load(row), {}};
        if (p.joined_grad.first) in.so_far = joined_grad.load(row);
        return in;
      },
      [&](u32 row, const Loaded& in) {
        typename W::Lanes result;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const Normalized x(own, lane, in.input[lane]);
          const float gated = Activation::gradient(in.grad[lane], x.value, p.slope);
          sums[0][lane] += gated;
          sums[1][lane] = fmaf(gated, x.centred, sums[1][lane]);
          float so_far = in.so_far[lane];
          if (p.moments_grad) so_far += fmaf(x.centred, own[kSlope][lane], own[kLevel][lane]);
          result[lane] = fmaf(gated, own[kScale][lane], so_far);
        }
        total.store(row, result);
      });
  w.publish(sums, p.partials);
}

struct LayerSumsOperands {
  void* workspace;
  const float *partials, *table;
  float *weight_grad, *bias_grad;
  float *earlier_moments_grad, *feature_moments_grad;  // null on running statistics
  Growth growth;
};

MAP_KERNEL dense_sums(const Merge merge, const LayerSumsOperands p) {
  merge.run_on<2>(p.partials, [&](u32 channel, Floats<2> sums) {
    const Affine affine = Affine::load(p.table, merge.outputs, channel);
    const float bias_grad = sums.of[0], weight_grad = sums.of[1] * affine.invstd;
    p.weight_grad[channel] = weight_grad;
    p.bias_grad[channel] = bias_grad;
    if (!p.feature_moments_grad) return;
    const bool is_added = p.growth.is_added(channel);
    float* entry = is_added ? p.feature_moments_grad + (channel - p.growth.start)
                            : p.earlier_moments_grad + p.growth.among_earlier(channel);
    entry[0] = -affine.scale() * bias_grad;
    entry[is_added ? p.growth.added : merge.outputs - p.growth.added] =
        -.5f * affine.scale() * affine.invstd * weight_grad;
  });
}

struct FeatureOperands {
  void* workspace;
  Rows total, feature, feature_grad;
  const float *moments_grad, *mean;
};

// No layer before this one has read the feature, so its gradient is completed here.
template <class W>
MAP_KERNEL dense_feature_gradient(const Tiling t, const FeatureOperands p) {
  enum { kLevel = kMean + 1, kSlope };
  const W w(t);
  typename W::Lanes own[3];
  w.share_out(own, [&](u32 channel) {
    const ThroughMoments last(p.moments_grad, t, channel);
    return Floats<3>{p.mean[channel], last.level, last.slope};
  });

  struct Loaded {
    typename W::Vec so_far, input;
  };
  const auto total = w.column(p.total), feature = w.column(p.feature);
  const auto feature_grad = w.column(p.feature_grad);
  w.template walk<4>(
      [&](u32 row) { return Loaded{total.load_last_use(row), feature.load_last_use(row)}; },
      [&](u32 row, const Loaded& in) {
        typename W::Lanes result;
        UNROLL for (int lane = 0; lane < W::kLanes; ++lane) {
          const float centred = in.input[lane] - own[kMean][lane];
          result[lane] = in.so_far[lane];
          if (p.moments_grad) result[lane] += fmaf(centred, own[kSlope][lane], own[kLevel][lane]);
        }
        feature_grad.store(row, result);
      });
}
