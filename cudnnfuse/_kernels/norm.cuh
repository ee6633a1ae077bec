// A norm's per-channel operands, and the update of its running statistics.
#pragma once
#include "hardware.cuh"

struct Moments {
  float mean, squares, count;

  // Chan's update. The products are ordered so that an empty side gives 0, never inf * 0.
  DEVICE void merge(Moments other) {
    float total = count + other.count;
    float share = other.count == 0.f ? 0.f : count == 0.f ? 1.f : other.count / total;
    float gap = other.mean - mean;
    mean = fmaf(gap, share, mean);
    squares += fmaf(gap * share * count, gap, other.squares);
    count = total;
  }
};

// One channel of a Norm.
struct Parameters {
  float weight, bias, mean, var;
};

// Any pointer may be null.
struct Norm {
  const float *weight, *bias;
  float *mean, *var;
  long long* counter;
  const float* moments;  // (parts, 3, channels): counts, means and variances found beforehand
  int parts, part_stride;
  float momentum, eps;

  DEVICE Parameters load(int channel, bool with_buffers) const {
    return {weight ? weight[channel] : 1.f, bias ? bias[channel] : 0.f,
            with_buffers && mean ? mean[channel] : 0.f, with_buffers && var ? var[channel] : 0.f};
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
  DEVICE void update_running(int channel, Parameters old, Moments batch) const {
    if (counter && channel == 0) increment(counter);
    if (!mean || batch.count == 0.f) return;
    float unbiased = __fdividef(batch.squares, fmaxf(batch.count - 1.f, 1.f));
    mean[channel] = fmaf(momentum, batch.mean, (1.f - momentum) * old.mean);
    var[channel] = fmaf(momentum, unbiased, (1.f - momentum) * old.var);
  }
};
