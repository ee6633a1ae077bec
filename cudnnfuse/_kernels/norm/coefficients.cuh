// Per-channel operands: from the caller's vectors, through shared memory, into registers.
#pragma once
#include "norm.cuh"
#include "op.cuh"
#include "sums.cuh"
#include "tile.cuh"

// Mirrors `ReserveLayout` in _ops/norm/reserve.py.
template <class Op>
struct Reserve {
  static constexpr int kNorms = Op::kNorms;
  static constexpr bool kHasBiases = Op::kGradientFrom == GradientFrom::kInput;
  float* statistics;
  int pitch;

  DEVICE Reserve(const Geometry& g, float* bytes)
      : statistics(bytes),
        pitch(((Op::kPerSample ? g.samples * g.channels : g.channels) + 3) & ~3) {}

  DEVICE float& mean(int norm, int channel) const { return statistics[2 * norm * pitch + channel]; }
  DEVICE float& invstd(int norm, int channel) const { return mean(norm, channel + pitch); }
  DEVICE float& bias(int norm, int channel) const { return mean(kNorms, norm * pitch + channel); }
  DEVICE float& centred_mean(int channel) const { return bias(kHasBiases * kNorms, channel); }
  DEVICE u8* after_vectors() const {
    return reinterpret_cast<u8*>(&bias(kHasBiases * kNorms + Op::kPerSample, 0));
  }
};

// Backward adds centred * kGradSlope + kGradOffset to the input's gradient.
enum Coefficient { kMean, kScale, kBias, kInvstd, kGradSlope, kGradOffset, kCoefficients };

// A slice's coefficients in shared memory, skewed against bank conflicts. A block has a thread
// for each channel of its slice.
DEVICE float& table(const Geometry& g, int norm, Coefficient which, int channel) {
  float* entries = reinterpret_cast<float*>(shared_memory());
  return entries[(norm * kCoefficients + which) * g.table_pitch + channel + (channel >> 5) * 4];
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
  using Tile = typename Op::Tile;
  static constexpr int kOwn = Tile::kChannels;

  struct alignas(lesser(4 * kOwn, 16)) Run {
    float of[kOwn];
  };
  Run values[Op::kNorms][kCoefficients] = {};
  float slopes[kOwn] = {};  // the activation's, if it learns them

  Coefficients() = default;

  DEVICE Coefficients(const Geometry& g, const Tile& tile, const float* learned = nullptr) {
    if constexpr (Op::kLearnsSlope) {
      UNROLL for (int own = 0; own < kOwn; ++own)
        slopes[own] = learned[lesser(tile.first_channel + tile.channel_of(g, own), g.channels - 1)];
    }
    __syncthreads();
    UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
      UNROLL for (int which = 0; which < kCoefficients; ++which) {
        auto entry = [&](int own) {
          return &table(g, norm, Coefficient(which), tile.channel_of(g, own));
        };
        if constexpr (Tile::kInterleaved) {
          UNROLL for (int own = 0; own < kOwn; ++own)
            values[norm][which].of[own] = *entry(own);
        } else {
          values[norm][which] = *reinterpret_cast<const Run*>(entry(0));
        }
      }
    }
    // One bias for both norms saves a register in each lane. The sum is taken here because the
    // compiler does not hoist it out of the generated epilogue, and backward then spills more.
    if constexpr (Op::kNorms == 2 && !Op::kScalesSamples) {
      UNROLL for (int own = 0; own < kOwn; ++own)
        values[0][kBias].of[own] += values[1][kBias].of[own];
    }
    __syncthreads();  // the table may be written again
  }

  DEVICE float operator()(int norm, Coefficient which, int lane) const {
    return values[norm][which].of[lane % kOwn];
  }

  DEVICE float centred(int norm, float value, int lane) const {
    return value - (*this)(norm, kMean, lane);
  }

  // Forward and backward both call this, so they agree on which side of a kink a value lies.
  DEVICE EpilogueInputs inputs(const Geometry& g, int lane, float input, float residual,
                               float sample_scale) const {
    EpilogueInputs in{};
    UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
      in.mean[norm] = (*this)(norm, kMean, lane);
      in.scale[norm] = (*this)(norm, kScale, lane);
      in.bias[norm] = (*this)(norm, kBias, lane);
    }
    in.input = input;
    in.residual = residual;
    in.sample_scale = sample_scale;
    in.slope = Op::kLearnsSlope ? slopes[lane % kOwn] : g.slope;
    in.preactivation = Op::preactivation(in);
    return in;
  }
};
