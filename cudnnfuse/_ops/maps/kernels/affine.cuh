// A norm whose statistics are known, as one channel of the table that affine.py describes.
#pragma once
#include "maps.cuh"
#include "norm.cuh"

// The first three of what a walk shares out.
enum { kMean, kScale, kBias };

struct Affine {
  float mean, invstd, weight, bias;

  static DEVICE Affine load(const float* table, u32 channels, u32 channel) {
    const float* entry = table + channel;
    return {entry[0], entry[channels], entry[2 * channels], entry[3 * channels]};
  }

  DEVICE float scale() const { return weight * invstd; }
};

// From the batch's statistics or, with a count of 0, from the running ones. The leading block
// writes the table, and moves the running statistics.
DEVICE Affine settle(const Norm& norm, float count, float mean, float var, bool leads, float* table,
                     u32 channels, u32 channel) {
  const bool is_frozen = count == 0.f;
  const Parameters own = norm.load(channel, is_frozen || leads);
  const Affine affine{is_frozen ? own.mean : mean, rsqrtf((is_frozen ? own.var : var) + norm.eps),
                      own.weight, own.bias};
  if (leads) {
    float* entry = table + channel;
    entry[0] = affine.mean, entry[channels] = affine.invstd;
    entry[2 * channels] = affine.weight, entry[3 * channels] = affine.bias;
    if (!is_frozen) norm.update_running(channel, own, {mean, var * count, count});
  }
  return affine;
}

// One value on its way through the norm. Both directions make one, so they agree on every kink.
struct Normalized {
  float centred, value;

  template <class Lanes>
  DEVICE Normalized(const Lanes* coefficients, int lane, float input)
      : centred(input - coefficients[kMean][lane]),
        value(fmaf(centred, coefficients[kScale][lane], coefficients[kBias][lane])) {}
};
