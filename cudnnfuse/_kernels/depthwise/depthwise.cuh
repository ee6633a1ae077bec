// A depthwise convolution of `activation(norm(input))`, whose operand is never stored. Forward also
// takes the moments of its output. Backward finds the gradients of the input and of the filters in
// one pass, with the two sums that the norm's gradient needs. If a norm follows the convolution,
// backward can also compute that one's input gradient as it loads.
//
// launch.py writes the `Body`: the element type, the window, the strip's width, and the activations.
#pragma once
#include "merge.cuh"
#include "strip.cuh"
#include "sums.cuh"

enum class Statistics { kNone, kRunning, kBatch };  // of the norm in the load

struct ForwardOperands {
  void* workspace;
  const void *input, *weight;
  void* output;
  float* table;  // (4, channels): the norm's mean, inverse deviation, weight and bias
  Moments* partials;
  float* moments;  // (3, channels): the output's count, mean and biased variance
  Norm norm;
};

struct Sum {
  float value;

  DEVICE void merge(Sum other) { value += other.value; }
};

struct BackwardOperands {
  void* workspace;
  const void *input, *weight, *grad;
  const float* table;
  void* input_grad;  // for a norm in training, still without what flows through its statistics
  Sum* partials;
  void* weight_grad;
  float* norm_grads;  // (2, channels): of the norm's weight and bias
  // With a later norm, `grad` is the gradient of that norm's activation, and these are given too.
  const void* output;
  const float* later_table;  // (6, channels): as `table`, then its weight's and bias's gradients
};

// One channel's filter and norm.
template <class Body>
struct Channel {
  static constexpr int kTaps = Body::kHeight * Body::kWidth;
  float filter[Body::kHeight][Body::kWidth];
  float mean, scale, bias;

  DEVICE void load_filter(const void* weight, u32 channel) {
    using Single = Vector<typename Body::Element, 1>;
    UNROLL for (int tap = 0; tap < kTaps; ++tap) {
      const Single value = Single::load_shared_by_neighbours(weight, channel * kTaps + tap);
      filter[tap / Body::kWidth][tap % Body::kWidth] = value[0];
    }
  }

  DEVICE void load_norm(const float* table, u32 channel, u32 channels) {
    if constexpr (Body::kStatistics == Statistics::kNone) return;
    const float* column = table + channel;
    mean = column[0], scale = column[2 * channels] * column[channels], bias = column[3 * channels];
  }

  // Both directions compute this same `fma`, so they agree on the side of every kink.
  DEVICE float normalized(float value) const {
    return Body::kStatistics == Statistics::kNone ? value : fmaf(value - mean, scale, bias);
  }

  // The convolution pads after the activation.
  static DEVICE float activated(float normalized, bool is_inside) {
    return Body::kKeepsZero || is_inside ? Body::activate(normalized) : 0.f;
  }
};

// One channel of the norm in training that reads the convolution's output.
template <class Body>
struct LaterNorm {
  float mean, scale, bias, grad_slope, grad_offset;

  DEVICE void load(const Tiling& t, const float* table, u32 channel) {
    if constexpr (!Body::kHasLaterNorm) return;
    auto row = [&](u32 index) { return table[index * t.channels + channel]; };
    mean = row(0), scale = row(2) * row(1), bias = row(3);
    const float share = __fdividef(-scale, float(t.batch) * t.out_height * t.out_width);
    grad_slope = share * row(4) * row(1), grad_offset = share * row(5);
  }

  // The gradient of a vector of the convolution's output, rounded as if it had been stored.
  template <int kLanes, class Vec>
  static DEVICE Vec input_grad(const LaterNorm (&norms)[kLanes], Vec grad, Vec output) {
    float values[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const LaterNorm& own = norms[lane];
      const float centred = output[lane] - own.mean;
      const float inner = Body::later_activation_grad(grad[lane], fmaf(centred, own.scale, own.bias));
      values[lane] = fmaf(inner, own.scale, fmaf(centred, own.grad_slope, own.grad_offset));
    }
    return Vec::rounded(values);
  }
};

template <class Body>
DEVICE void finalize(Channel<Body>& own, const ForwardOperands& p, u32 channel, u32 channels,
                     bool leads) {
  constexpr bool kIsFrozen = Body::kStatistics == Statistics::kRunning;
  const Parameters old = p.norm.load(channel, kIsFrozen || leads);
  const float* moments = p.norm.moments;  // of the whole batch, in one part
  const float var = kIsFrozen ? old.var : moments[2 * channels + channel];
  const float invstd = rsqrtf(var + p.norm.eps);
  own.mean = kIsFrozen ? old.mean : moments[channels + channel];
  own.scale = old.weight * invstd, own.bias = old.bias;
  if (!leads) return;
  const float rows[] = {own.mean, invstd, old.weight, old.bias};
  UNROLL for (int row = 0; row < 4; ++row) p.table[row * channels + channel] = rows[row];
  if constexpr (!kIsFrozen) {
    p.norm.update_running(channel, old, {own.mean, var * moments[channel], moments[channel]});
  }
}

template <class Body>
__global__ __launch_bounds__(Body::kThreads, Body::kResident)
void depthwise_forward(const Tiling t, const ForwardOperands p) {
  constexpr int kLanes = Body::kLanes, kColumns = Body::kColumns, kBytes = Body::Element::kBytes;
  constexpr int kHeight = Body::kHeight, kDown = Body::kStrideY, kAcross = Body::kStrideX;
  constexpr int kSpan = (kColumns - 1) * kAcross + Body::kWidth;
  using Vec = Vector<typename Body::Element, kLanes>;

  const Strip<kLanes> strip(t);
  MomentsAccumulator moments[kLanes];
  float count = 0.f;
  if (strip.has_work) {
    Channel<Body> channels[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      channels[lane].load_filter(p.weight, strip.channel + lane);
      if constexpr (Body::kStatistics != Statistics::kNone) {
        finalize(channels[lane], p, strip.channel + lane, t.channels, strip.leads());
      }
    }
    const int left = strip.index * kColumns;
    const u32 pitch = t.channels * kBytes, offset = strip.channel * kBytes;
    const Columns<Vec, kSpan> in(t.height, t.width, pitch, offset, left * kAcross - int(t.pad_x));
    const Columns<Vec, kColumns> out(t.out_height, t.out_width, pitch, offset, left);
    const float stored_count = lesser(int(t.out_width) - left, kColumns);
    float window[kHeight][kSpan][kLanes] = {};
    using Loaded = typename decltype(in)::template Rows<kDown>;

    auto first_new_row = [&](Step step) { return (step.row - 1) * kDown + kHeight - int(t.pad_y); };
    auto load = [&](Step step, bool exists) {
      return in.template load<kDown>(p.input, step.sample, first_new_row(step), exists);
    };
    constexpr int kFilling = (kHeight - 1) / kDown;
    // After this many steps the window is back in its first registers, so nothing is moved.
    strip.template walk<kFilling, kFilling + 1>(load, [&](Step step, const Loaded& loaded) {
      slide<kDown>(window, [&](int i, int j, int lane) {
        const bool is_inside = has_bit(in.mask(first_new_row(step) + i), j);
        const float normalized = channels[lane].normalized(loaded.of[i][j][lane]);
        return Channel<Body>::activated(normalized, is_inside);
      });
      if (!step.has_output) return;
      UNROLL for (int column = 0; column < kColumns; ++column) {
        float sums[kLanes] = {};
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          UNROLL for (int i = 0; i < kHeight; ++i) {
            UNROLL for (int j = 0; j < Body::kWidth; ++j) {
              const float value = window[i][column * kAcross + j][lane];
              sums[lane] = fmaf(value, channels[lane].filter[i][j], sums[lane]);
            }
          }
        }
        const Vec result = Vec::rounded(sums);
        out.store(p.output, step.sample, step.row, column, result);
        // The next norm reads the rounded values, so the moments must be theirs.
        UNROLL for (int lane = 0; lane < kLanes * Body::kTakesMoments; ++lane) {
          if (column == 0 && count == 0.f) moments[lane].centre = result[lane];
          if (column == 0 || has_bit(out.mask(0), column)) moments[lane].add(result[lane]);
        }
      }
      count += stored_count;
      UNROLL for (int lane = 0; lane < kLanes * Body::kTakesMoments; ++lane) {
        moments[lane].recentre(count, __fdividef(1.f, count));
      }
    });
  }
  if constexpr (Body::kTakesMoments) {
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const float squares = moments[lane].squares;
      strip.template result<Moments>(0, lane) = {moments[lane].centre, squares < 0.f ? 0.f : squares, count};
    }
    strip.template publish<1>(p.partials);
  }
}

// The pixels that a thread owns along one axis, and all the padding on any side that they touch.
struct Span {
  int first, end;

  DEVICE Span(int index, int cells, int stride, int size, int padding) {
    first = (padding / stride + index * cells) * stride - padding, end = first + cells * stride;
    if (first <= 0) first = -padding;
    if (end >= size) end = size + padding;
  }
};

// Does a thread's share of backward again for one channel, slowly, with exactly the products that
// define the gradients. It replaces the thread's results.
template <class Body, int kSums>
DEVICE void backward_by_definition(const Tiling& t, const BackwardOperands& p, u32 thread, int lane) {
  using Single = Vector<typename Body::Element, 1>;
  constexpr int kDown = Body::kStrideY, kAcross = Body::kStrideX, kTaps = Channel<Body>::kTaps;
  const Strip<Body::kLanes> strip(t, thread);
  const u32 channel = strip.channel + lane;
  Channel<Body> own;
  own.load_norm(p.table, channel, t.channels);
  LaterNorm<Body> later[1];
  later[0].load(t, p.later_table, channel);
  auto output_grad = [&](u64 at) {
    const Single grad = Single::load_shared_by_neighbours(p.grad, at);
    if constexpr (!Body::kHasLaterNorm) return grad[0];
    else return LaterNorm<Body>::input_grad(later, grad, Single::load_shared_by_neighbours(p.output, at))[0];
  };
  auto sum = [&](int i) -> float& { return strip.template result<Sum>(i, lane).value; };
  ROLLED for (int i = 0; i < kSums; ++i) sum(i) = 0.f;

  auto add_pixel = [&](u32 sample, int y, int x) {
    const bool is_inside = u32(y) < t.height && u32(x) < t.width;
    const u64 at = u64((sample * t.height + y) * t.width + x) * t.channels + channel;
    const float input = is_inside ? Single::load_shared_by_neighbours(p.input, at)[0] : 0.f;
    const float normalized = own.normalized(input), activated = own.activated(normalized, is_inside);
    float grad = 0.f;
    ROLLED for (int tap = 0; tap < kTaps; ++tap) {
      const u32 row = y + t.pad_y - tap / Body::kWidth, column = x + t.pad_x - tap % Body::kWidth;
      if (row % kDown || row / kDown >= t.out_height || column % kAcross || column / kAcross >= t.out_width) continue;
      const u64 pixel = (sample * t.out_height + row / kDown) * t.out_width + column / kAcross;
      const float of_output = output_grad(pixel * t.channels + channel);
      sum(tap) = fmaf(of_output, activated, sum(tap));
      grad = fmaf(of_output, Single::load_shared_by_neighbours(p.weight, channel * kTaps + tap)[0], grad);
    }
    if (!is_inside) return;
    constexpr bool kIsFrozen = Body::kStatistics == Statistics::kRunning;
    grad = Body::activation_grad(grad, normalized);
    const Single stored = Single::rounded({kIsFrozen ? grad * own.scale : grad});
    stored.store(p.input_grad, at);
    if constexpr (kSums > kTaps) {
      if (!kIsFrozen) grad = stored[0];
      sum(kTaps) = fmaf(grad, input - own.mean, sum(kTaps)), sum(kTaps + 1) += grad;
    }
  };
  const Span across(strip.index, Body::kColumns, kAcross, t.width, t.pad_x);
  strip.template walk<0, 1>([](Step, bool) { return 0; }, [&](Step step, int) {
    const Span down(step.row, 1, kDown, t.height, t.pad_y);
    ROLLED for (int y = down.first; y < down.end; ++y) {
      ROLLED for (int x = across.first; x < across.end; ++x) add_pixel(step.sample, y, x);
    }
  });
}

// The steps and the strips tile the padded input in cells of one stride by one stride. So which
// taps reach a pixel of a cell is known at compile time, whatever the padding.
template <class Body>
__global__ __launch_bounds__(Body::kThreads, Body::kResident)
void depthwise_backward(const Tiling t, const BackwardOperands p) {
  constexpr int kLanes = Body::kLanes, kColumns = Body::kColumns, kBytes = Body::Element::kBytes;
  constexpr int kDown = Body::kStrideY, kAcross = Body::kStrideX, kTaps = Channel<Body>::kTaps;
  constexpr int kAbove = (Body::kHeight - 1) / kDown, kBefore = (Body::kWidth - 1) / kAcross;
  constexpr bool kHasNorm = Body::kStatistics != Statistics::kNone;
  constexpr bool kIsFrozen = Body::kStatistics == Statistics::kRunning;
  using Vec = Vector<typename Body::Element, kLanes>;

  const Strip<kLanes> strip(t);
  constexpr int kSums = kTaps + 2 * kHasNorm;  // for each tap, then for the norm's weight and bias
  Sum sums[kSums][kLanes] = {};
  float probe = 0.f;  // is not finite if one of the thread's filters or of its sums is not
  if (strip.has_work) {
    Channel<Body> channels[kLanes];
    LaterNorm<Body> later[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      channels[lane].load_filter(p.weight, strip.channel + lane);
      channels[lane].load_norm(p.table, strip.channel + lane, t.channels);
      later[lane].load(t, p.later_table, strip.channel + lane);
    }
    const int top = t.pad_y / kDown, left = t.pad_x / kAcross + strip.index * kColumns;
    const u32 pitch = t.channels * kBytes, offset = strip.channel * kBytes;
    const Columns<Vec, kColumns + kBefore> out(t.out_height, t.out_width, pitch, offset,
                                               left - kBefore);
    const Columns<Vec, kColumns * kAcross> in(t.height, t.width, pitch, offset,
                                              left * kAcross - int(t.pad_x));
    float window[kAbove + 1][kColumns + kBefore][kLanes] = {};
    struct Loaded {
      typename decltype(out)::template Rows<1> grad, output;
      typename decltype(in)::template Rows<kDown> input;
    };

    auto first_row = [&](Step step) { return (top + step.row) * kDown - int(t.pad_y); };
    auto load = [&](Step step, bool exists) -> Loaded {
      const bool needs_input = exists && step.has_output;
      const auto grad = out.template load<1>(p.grad, step.sample, top + step.row, exists);
      return {grad,
              Body::kHasLaterNorm ? out.template load<1>(p.output, step.sample, top + step.row, exists) : grad,
              in.template load<kDown>(p.input, step.sample, first_row(step), needs_input)};
    };
    // Unrolling this longer loop was slower.
    strip.template walk<kAbove, 1>(load, [&](Step step, const Loaded& loaded) {
      auto of_output = loaded.grad;
      UNROLL for (int j = 0; j < (kColumns + kBefore) * Body::kHasLaterNorm; ++j) {
        const Vec grad = LaterNorm<Body>::input_grad(later, loaded.grad.of[0][j], loaded.output.of[0][j]);
        of_output.of[0][j].words[0] = has_bit(out.mask(top + step.row), j) ? grad.words[0] : 0;
      }
      slide<1>(window, [&](int, int j, int lane) { return of_output.of[0][j][lane]; });
      if (!step.has_output) return;
      UNROLL for (int y = 0; y < kDown; ++y) {
        UNROLL for (int x = 0; x < kColumns * kAcross; ++x) {
          const bool is_inside = has_bit(in.mask(first_row(step) + y), x);
          const Vec input = loaded.input.of[y][x];
          float grads[kLanes] = {};
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            const float normalized = channels[lane].normalized(input[lane]);
            const float activated = Channel<Body>::activated(normalized, is_inside);
            UNROLL for (int i = y; i < Body::kHeight; i += kDown) {
              UNROLL for (int j = x % kAcross; j < Body::kWidth; j += kAcross) {
                const int column = x / kAcross + kBefore - j / kAcross;
                const float grad = window[kAbove - i / kDown][column][lane];
                float& total = sums[i * Body::kWidth + j][lane].value;
                total = fmaf(grad, activated, total);
                grads[lane] = fmaf(grad, channels[lane].filter[i][j], grads[lane]);
              }
            }
            grads[lane] = Body::activation_grad(grads[lane], normalized);
          }
          Vec result = Vec::rounded(grads);
          if constexpr (kHasNorm) {
            UNROLL for (int lane = 0; lane < kLanes; ++lane) {
              // A later pass subtracts the mean of what is stored, so these sums must be of that.
              const float grad = kIsFrozen ? grads[lane] : result[lane];
              float& centred = sums[kTaps][lane].value;
              if (is_inside) {
                centred = fmaf(grad, input[lane] - channels[lane].mean, centred);
                sums[kTaps + 1][lane].value += grad;
              }
              grads[lane] *= channels[lane].scale;
            }
          }
          if constexpr (kIsFrozen) result = Vec::rounded(grads);
          in.store(p.input_grad, step.sample, first_row(step) + y, x, result);
        }
      }
    });
    UNROLL for (const auto& own : channels) UNROLL for (const auto& row : own.filter) {
      UNROLL for (float tap : row) probe += tap;
    }
  }
  UNROLL for (int i = 0; i < kSums; ++i) UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    strip.template result<Sum>(i, lane) = sums[i][lane];
    probe += sums[i][lane].value;
  }
  // The compiler cannot see through this, so it keeps nothing for the slow path in the loop's registers.
  const u32 thread = __shfl_xor_sync(~0u, threadIdx.x, 0);
  // The loop takes zeros for outputs that do not exist, and leaves out most of the padding. Both are
  // wrong beside a NaN or an infinity, and a test for each product would slow it down.
  if (probe - probe != 0.f) {
    ROLLED for (int lane = 0; lane < kLanes; ++lane) backward_by_definition<Body, kSums>(t, p, thread, lane);
  }
  strip.template publish<kSums>(p.partials);
}

template <class Element>
__global__ __launch_bounds__(kMergeThreads)
void merge_gradients(const MergeSizes sizes, const BackwardOperands p) {
  merge_partials(sizes, p.partials, [&](u32 output, Sum total) {
    const u32 sum = output / sizes.channels, channel = output % sizes.channels;
    if (sum < sizes.taps) {
      const auto value = Vector<Element, 1>::rounded({total.value});
      value.store(p.weight_grad, channel * sizes.taps + sum, CachePolicy::keep_if(true));
    } else {
      const float factor = sum == sizes.taps ? p.table[sizes.channels + channel] : 1.f;
      p.norm_grads[output - sizes.taps * sizes.channels] = total.value * factor;
    }
  });
}
