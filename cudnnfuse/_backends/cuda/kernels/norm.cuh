// Per-channel operands: from the caller's vectors, through shared memory, into registers.
#pragma once
#include "sums.cuh"
#include "tile.cuh"

// Mirrors `pack_norm` in operands.py. Any pointer may be null.
struct Norm {
  const float *weight, *bias;
  float *mean, *var;
  long long* counter;
  const float* moments;  // (parts, 3, channels): counts, means and variances found beforehand
  int parts, part_stride;
  float momentum, eps;

  DEVICE float weight_of(int channel) const { return weight ? weight[channel] : 1.f; }
  DEVICE float bias_of(int channel) const { return bias ? bias[channel] : 0.f; }

  DEVICE void prefetch(int channel) const {
    const float* vectors[] = {weight, bias, mean, var};
    UNROLL for (const float* vector : vectors) {
      if (vector) prefetch_to_l2(vector + channel);
    }
  }

  DEVICE Moments merged_parts(int channel, int channels) const {
    Moments total{};
    for (int part = 0; part < parts; ++part) {
      const float* entry = moments + u64(part) * part_stride + channel;
      total.merge({entry[channels], entry[2 * channels] * entry[0], entry[0]});
    }
    return total;
  }

  // Exactly one thread of a launch calls this for each channel.
  DEVICE void update_running(int channel, Moments batch) const {
    if (counter && channel == 0) ++*counter;
    if (!mean || batch.count == 0.f) return;
    float unbiased = batch.squares / greater(batch.count - 1.f, 1.f);
    float old_mean = mean[channel], old_var = var[channel];
    mean[channel] = fmaf(momentum, batch.mean, (1.f - momentum) * old_mean);
    var[channel] = fmaf(momentum, unbiased, (1.f - momentum) * old_var);
  }
};

// Mirrors `ReserveLayout` in reserve.py.
template <int kNorms>
struct Reserve {
  float* statistics;
  int pitch;

  DEVICE Reserve(const Geometry& g, float* bytes) : statistics(bytes), pitch((g.channels + 3) & ~3) {}

  DEVICE float& mean(int norm, int channel) const { return statistics[2 * norm * pitch + channel]; }
  DEVICE float& invstd(int norm, int channel) const { return mean(norm, channel + pitch); }
  DEVICE u8* after_statistics() const { return reinterpret_cast<u8*>(&mean(kNorms, 0)); }
};

enum Coefficient { kMean, kScale, kBias, kInvstd, kSlope, kLevel, kCoefficients };

// A slice's coefficients in shared memory. Threads read them eight channels apart, hence the skew.
DEVICE float& table(const Geometry& g, int norm, Coefficient which, int channel) {
  float* entries = reinterpret_cast<float*>(shared_memory());
  return entries[(norm * kCoefficients + which) * g.table_pitch + channel + (channel >> 5)];
}

DEVICE void set_affine(const Geometry& g, int norm, int channel, float mean, float invstd,
                       float weight, float bias) {
  table(g, norm, kMean, channel) = mean;
  table(g, norm, kInvstd, channel) = invstd;
  table(g, norm, kScale, channel) = weight * invstd;
  table(g, norm, kBias, channel) = bias;
}

// The table's entries for a thread's own channels. The compiler drops those that go unused.
template <class Op>
struct Coefficients {
  static constexpr int kOwn = Op::Tile::kChannels;
  float values[Op::kNorms][kCoefficients][kOwn];

  DEVICE Coefficients(const Geometry& g, const typename Op::Tile& tile) {
    __syncthreads();
    tile.for_each_channel(g, [&](int own, int channel) {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
        UNROLL for (int which = 0; which < kCoefficients; ++which) {
          values[norm][which][own] = table(g, norm, Coefficient(which), channel);
        }
      }
      if constexpr (Op::kNorms == 2) values[0][kBias][own] += values[1][kBias][own];
    });
    __syncthreads();  // the table may be written again
  }

  DEVICE float operator()(int norm, Coefficient which, int lane) const {
    return values[norm][which][lane % kOwn];
  }

  DEVICE float centred(int norm, float value, int lane) const {
    return value - (*this)(norm, kMean, lane);
  }

  // What the activation sees. Backward calls this too, so both agree on which side of 0 it lies.
  DEVICE float preactivation(float input, float residual, int lane) const {
    float sum = fmaf(centred(0, input, lane), (*this)(0, kScale, lane), (*this)(0, kBias, lane));
    if constexpr (Op::kNorms == 2) {
      return fmaf(centred(1, residual, lane), (*this)(1, kScale, lane), sum);
    }
    return Op::kHasResidual ? sum + residual : sum;
  }
};
