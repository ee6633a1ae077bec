// The gradients of the norm and its epilogue.
//
// With g the preactivation's gradient, a batch norm's input gets
//   scale * (g - mean(g) - (x - mean) * invstd^2 * mean(g * (x - mean))),
// which takes the same two phases as forward. A frozen norm's gets scale * g, in one.
// A scale for each sample multiplies the first norm's g, and not the residual's.
//
// In a group norm, the two means are those of weight * g, over a sample's group of channels. The
// vectors' gradients are then written for each sample, and sum_rows.cuh adds them up.
#pragma once
#include "channel_groups.cuh"
#include "coefficients.cuh"
#include "extras.cuh"
#include "group.cuh"
#include "pool.cuh"

struct BackwardOperands {
  Pair* workspace;
  const void* grads[2];
  const void* tensors[2];  // input, residual
  const void* output;
  float* reserve;
  void* tensor_grads[2];
  const float* means;  // Stage::kApply: (2 * norms, channels), the parameters' gradients / count
  const float* weights[2];
  struct {
    float *weight, *bias;
  } norm_grads[2];  // learned slopes take the place of a second norm's weight
  Image image;
  u32 grad_gaps[2], tensor_gaps[2], output_gap;
  Extras extras;
};

template <class Op>
class Backward {
  using Vec = typename Op::Vec;
  using Index = typename Op::Index;
  using Position = typename Op::Tile::Position;
  using Tile = typename Op::Tile;
  static constexpr int kLanes = Op::kLanes, kOwn = Tile::kChannels, kNorms = Op::kNorms;
  static constexpr GradientFrom kGradientFrom = Op::kGradientFrom;

  static constexpr bool kWhole = Op::kStage == Stage::kWhole;
  static constexpr bool kOnlyPools = Op::kPools && !Op::kKeepsPoolInput;
  static constexpr bool kOnePass = kWhole && Op::kBatchNorms == 0 && !kOnlyPools;
  static constexpr bool kTwoPasses = kWhole && !kOnePass;
  static constexpr int kTensors =
      kNorms == 2 || (Op::kHasResidual && kGradientFrom == GradientFrom::kInput) ? 2 : 1;
  static constexpr int kGradients = 1 + Op::kTwoGradients + Op::kExtraOutputs;
  static constexpr int kReads = kTensors + kGradients + (kGradientFrom == GradientFrom::kOutput);
  // A plain residual's gradient is g. It is written unless it equals the one incoming gradient.
  static constexpr bool kWritesResidualGrad =
      Op::kPlainResidual && (kGradientFrom != GradientFrom::kNothing || kGradients > 1);
  // Where the activation's gradient is the incoming one or 0, g is exact in the element type. The
  // first pass then keeps g in the stash, and the second can read it from the residual's gradient.
  static constexpr bool kKeepsPreactivationGrad = kTwoPasses && Op::kSelects;
  static constexpr bool kRereadsResidualGrad = kKeepsPreactivationGrad && kWritesResidualGrad;
  // An addend after the activation gets the sum of the incoming gradients. The second pass reads
  // that sum, which is one tensor and not several.
  static constexpr bool kWritesGradSum = Op::kPostAdd && kGradients > 1;
  static constexpr bool kRereadsOwn = kRereadsResidualGrad || kWritesGradSum;

  // The shifts' gradient follows from the first pass's sums, unless the sum's own is part of it.
  static constexpr bool kSumsInputGrad = Op::kPerSample && Op::kPreAdd;

  struct Item {
    Vec tensors[2], raw_input, grads[kGradients], output, sum_grad;
    u32 mask_byte;
    float sample_scale;
    WindowShare<Op> window;
  };

  struct Saved {  // one channel
    struct {
      float mean, invstd, weight, bias;
    } norms[kNorms];
  };

  const Geometry& g;
  const BackwardOperands& io;
  const int slice;
  const Tile tile;
  const BlockGroup<Tile, kLanes, kNorms + Op::kLearnsSlope> group;
  const Stash<Vec, kTensors + 1> stash;
  const Reserve<Op> reserve;
  const Mask<kLanes> mask;

 public:
  DEVICE Backward(const Geometry& g, const BackwardOperands& io, int slice)
      : g(g),
        io(io),
        slice(slice),
        tile(g, slice, g.summed),
        group(g, tile, slice, io.workspace),
        stash(g),
        reserve(g, io.reserve),
        mask{reserve.after_vectors()} {}

  DEVICE void run() const {
    const Saved saved = load_saved();
    if (Op::kStage != Stage::kApply && g.sums) {
      sum(saved);
      group.barrier([&] { prefetch_next_slice(); });
    } else {
      fill_table(saved);
      __syncthreads();
    }
    if (!g.applies) return;
    if (Op::kStage != Stage::kApply && (kTwoPasses || tile.rank == 0)) collect();
    if constexpr (kOnlyPools) {
      const Coefficients<Op> coefficients(g, tile);
      Pooling<Op>(g, io.image, slice, reserve)
          .backward(io.tensors[0], io.tensor_gaps[0], io.grads[0], io.grad_gaps[0],
                    [&](Position at, Vec input, float (&grad)[kLanes]) {
                      const Item loaded{{input, input}};
                      const Item& item = with_activated_input(loaded);
                      activation_backward(item, coefficients, grad);
                      write_gradients(at, item, grad, coefficients);
                    });
    } else if constexpr (kTwoPasses || Op::kStage == Stage::kApply) {
      apply(Coefficients<Op>(g, tile, io.extras.slopes));
    } else {
      __syncthreads();  // the next slice writes the table
    }
  }

 private:
  DEVICE Index row_at(int step) const { return tile.template row_at<Index>(g, step); }

  DEVICE const void* tensor_at(int i, Index row) const {
    return Op::past_gaps(io.tensors[i], io.tensor_gaps[i], row);
  }

  DEVICE const void* grad_at(int i, Index row) const {
    return Op::past_gaps(io.grads[i], io.grad_gaps[i], row);
  }

  // Around a max-pool, only the values that won a window have a gradient to sum.
  DEVICE const void* summed_tensor(int i, Index row) const {
    return kOnlyPools ? reserve.after_vectors() : tensor_at(i, row);
  }

  // This keeps memory busy while the block waits at the barrier.
  DEVICE void prefetch_next_slice() const {
    if (!prefetches(g)) return;
    const Tile next(g, slice + g.groups, g.summed);
    ROLLED for (int step = 0; step < lesser(g.prefetch_steps, next.own_steps); ++step) {
      const Index row = next.template row_at<Index>(g, step);
      prefetch_to_l2(Vec::address(summed_tensor(0, row), next.at(g, step)));
      if (!Op::kKeepsPoolInput && !Op::kSplits)
        prefetch_to_l2(Vec::address(grad_at(0, row), next.at(g, step)));
    }
  }

  DEVICE Saved load_saved() const {
    Saved saved{};
    if (threadIdx.x >= tile.channels) return saved;
    const int at = first_entry(tile, g.channels) + threadIdx.x;
    const int affine_at = first_entry(tile, io.extras.affine_pitch) + threadIdx.x;
    UNROLL for (int norm = 0; norm < kNorms; ++norm) {
      const float* weight = io.weights[norm];
      saved.norms[norm] = {reserve.mean(norm, at), reserve.invstd(norm, at),
                           weight ? weight[affine_at] : 1.f,
                           Reserve<Op>::kHasBiases ? reserve.bias(norm, at) : 0.f};
    }
    return saved;
  }

  DEVICE void fill_table(const Saved& saved) const {
    const int channel = threadIdx.x;
    if (channel >= tile.channels) return;
    UNROLL for (int norm = 0; norm < kNorms; ++norm) {
      const auto [mean, invstd, weight, bias] = saved.norms[norm];
      set_affine(g, norm, channel, mean, invstd, weight, bias);
      // Until the slope is known its entry holds the weight, which saves a register.
      if constexpr (Op::kPerSample) table(g, norm, kGradSlope, channel) = weight;
      if constexpr (Op::kStage == Stage::kApply) {
        const float* means = io.means + 2 * norm * g.channels + tile.first_channel + channel;
        set_correction(norm, channel, means[0], means[g.channels]);
      }
    }
  }

  // The terms that come from the statistics depending on the input.
  DEVICE void set_correction(int norm, int channel, float weight_grad_mean, float grad_mean) const {
    const float scale = table(g, norm, kScale, channel);
    table(g, norm, kGradSlope, channel) =
        -scale * (weight_grad_mean * table(g, norm, kInvstd, channel));
    table(g, norm, kGradOffset, channel) = -scale * grad_mean;
  }

  DEVICE void load_mask_or_output(Item& item, Position at, Index row, CachePolicy policy) const {
    if constexpr (kGradientFrom == GradientFrom::kMask) item.mask_byte = *mask.address(at);
    if constexpr (kGradientFrom == GradientFrom::kOutput) {
      item.output = Vec::load(Op::past_gaps(io.output, io.output_gap, row), at, policy);
    }
  }

  DEVICE void load_grads(Item& item, Position at, Index row, CachePolicy policy) const {
    if constexpr (Op::kKeepsPoolInput) {
      const Index pooled = item.window.find(row, io.extras.line_rows, io.image.pooled_width);
      const Index window = pooled * Index(g.row_vectors) + tile.first_column;
      item.grads[0] = Vec::load_shared_by_neighbours(grad_at(0, pooled), window);
      item.window.winners =
          reinterpret_cast<WindowTaps<kLanes>*>(reserve.after_vectors())[window];
    } else if constexpr (Op::kSplits) {
      const ChannelRange& split = io.extras.split_with<Op>(tile.first_column);
      item.grads[0] = split.load<Op>(row, tile.first_column, policy);
    } else {
      item.grads[0] = Vec::load(grad_at(0, row), at, policy);
    }
    if constexpr (Op::kTwoGradients) item.grads[1] = Vec::load(grad_at(1, row), at, policy);
    if constexpr (Op::kExtraOutputs) {
      UNROLL for (int i = 0; i < Op::kExtraOutputs; ++i) {
        item.grads[kGradients - 1 - i] =
            io.extras.ranges[i].load<Op>(row, tile.first_column, policy);
      }
    }
    load_mask_or_output(item, at, row, policy);
  }

  // With an add before the norm, the sum's other consumers send a gradient too.
  DEVICE void load_sum_grad(Item& item, Position at) const {
    if constexpr (Op::kPreAdd)
      item.sum_grad = Vec::load(io.extras.sum, at, CachePolicy::keep_if(false));
  }

  // Several gradients are rounded after adding, as autograd's own add would round them.
  static DEVICE Vec incoming(const Item& item) {
    float sums[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] =
          Op::kKeepsPoolInput ? item.window.of(item.grads[0][lane], lane) : item.grads[0][lane];
      UNROLL for (int i = 1; i < kGradients; ++i)
        sums[lane] += item.grads[i][lane];
    }
    return kGradients > 1 ? Vec::rounded(sums) : item.grads[0];
  }

  // The activation before the norm is recomputed from the raw input wherever that has been read.
  // Other variants use the item in place, because a copy costs them registers.
  static DEVICE decltype(auto) with_activated_input(const Item& loaded) {
    if constexpr (Op::kActivatesInput) {
      Item item = loaded;
      item.raw_input = loaded.tensors[0];
      item.tensors[0] = Op::activated(item.raw_input);
      return item;
    } else {
      return loaded;
    }
  }

  DEVICE EpilogueInputs inputs(const Item& item, const Coefficients<Op>& coefficients, int lane,
                               float grad) const {
    EpilogueInputs in = coefficients.inputs(g, lane, item.tensors[0][lane],
                                            item.tensors[kTensors - 1][lane], item.sample_scale);
    in.grad = grad;
    in.output = item.output[lane];
    in.mask = mask.passes(item.mask_byte, lane);
    return in;
  }

  // The gradient of a norm's result, from the preactivation's.
  static DEVICE float normalized_grad(int norm, const Item& item, float grad) {
    return norm ? grad : Op::normalized_grad({.sample_scale = item.sample_scale, .grad = grad});
  }

  // Turns the output's gradient into the preactivation's.
  DEVICE void activation_backward(const Item& item, const Coefficients<Op>& coefficients,
                         float (&grad)[kLanes]) const {
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      grad[lane] = Op::preactivation_grad(inputs(item, coefficients, lane, grad[lane]));
  }

  DEVICE void sum(const Saved& saved) const {
    Coefficients<Op> coefficients;
    Pair sums[kNorms][kOwn] = {}, slope_sums[kOwn] = {};
    constexpr int kPlainSums = Op::kScalesSamples ? kNorms : 1;  // norms with equal g share it
    auto is_reread = [&](int step) { return kTwoPasses && !kOnlyPools && step >= g.held_steps; };
    sweep<batch_for<Vec>(kReads + (kOnePass && Op::kPreAdd) + Op::kLearnsSlope)>(
        tile.steps, tile.own_steps,
        [&](int step) {
          const Position at = tile.at(g, step);
          const Index row = row_at(step);
          Item item{};
          UNROLL for (int i = 0; i < kTensors; ++i) {
            item.tensors[i] =
                Vec::load(summed_tensor(i, row), at, CachePolicy::keep_if(is_reread(step)));
          }
          load_grads(item, at, row, CachePolicy::keep_if(is_reread(step) && !kRereadsOwn));
          if constexpr (kOnePass) load_sum_grad(item, at);
          item.sample_scale = io.extras.scale_at<Op>(row);
          return item;
        },
        [&](int step, const Item& loaded, bool owned) {
          if (!owned) return;
          const Item& item = with_activated_input(loaded);
          const Vec arrived = incoming(item);
          float grad[kLanes];
          unpack(arrived, grad);
          activation_backward(item, coefficients, grad);
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            UNROLL for (int norm = 0; norm < kNorms; ++norm) {
              auto& [total, dot] = sums[norm][lane % kOwn];
              const float own = normalized_grad(norm, item, grad[lane]);
              if (norm < kPlainSums) total += own;
              dot = fmaf(own, coefficients.centred(norm, item.tensors[norm][lane], lane), dot);
            }
            if constexpr (Op::kLearnsSlope) {
              slope_sums[lane % kOwn].first +=
                  Op::slope_grad(inputs(item, coefficients, lane, arrived[lane]));
            }
          }
          const Position at = tile.at(g, step);
          if constexpr (kOnePass) write_gradients(at, item, grad, coefficients);
          const Vec kept = kKeepsPreactivationGrad ? Vec::rounded(grad) : arrived;
          if constexpr (kRereadsOwn) {
            (kWritesGradSum ? arrived : kept)
                .store(io.tensor_grads[1], at, CachePolicy::keep_if(is_reread(step)));
          }
          if (kTwoPasses && step < g.held_steps) {
            UNROLL for (int i = 0; i < kTensors; ++i)
              stash(step, i) = loaded.tensors[i];
            stash(step, kTensors) = kept;
          }
        },
        [&](int steps_done) {
          // The table is filled only now, so that the first rows load along with the statistics.
          if (steps_done > 0) return;
          fill_table(saved);
          coefficients = Coefficients<Op>(g, tile, io.extras.slopes);
        });
    UNROLL for (int norm = 0; norm < kNorms; ++norm) {
      UNROLL for (int own = 0; own < kOwn; ++own)
        sums[norm][own].first = sums[norm % kPlainSums][own].first;
      group.template publish<Kind::kGradient>(norm, sums[norm]);
    }
    if constexpr (Op::kLearnsSlope) group.template publish<Kind::kGradient>(kNorms, slope_sums);
  }

  DEVICE void collect() const {
    UNROLL for (int norm = 0; norm < kNorms; ++norm) {
      if constexpr (Op::kPerSample) {
        collect_sample(norm);
        continue;
      }
      group.template collect<Kind::kGradient>(norm, [&](int channel, Pair total) {
        const float weight_grad = total.second * table(g, norm, kInvstd, channel);
        const float inverse_count = __fdividef(1.f, g.count);
        set_correction(norm, channel, weight_grad * inverse_count, total.first * inverse_count);
        if (tile.rank != 0) return;
        io.norm_grads[norm].weight[tile.first_channel + channel] = weight_grad;
        io.norm_grads[norm].bias[tile.first_channel + channel] = total.first;
      });
    }
    if (Op::kLearnsSlope && tile.rank == 0) {
      group.template collect<Kind::kGradient>(kNorms, [&](int channel, Pair total) {
        io.norm_grads[1].weight[first_entry(tile, g.channels) + channel] = total.first;
      });
    }
  }

  DEVICE void collect_sample(int norm) const {
    const int channel = threadIdx.x, at = first_entry(tile, g.channels) + channel;
    const bool is_own = channel < tile.channels;
    float* const shift_grads = static_cast<float*>(io.extras.shifts[0].data);
    const bool has_shift_grad = !kSumsInputGrad && norm == 0 && shift_grads;
    const float centred_mean = has_shift_grad && is_own ? reserve.centred_mean(at) : 0.f;
    const float* const weights = io.weights[norm];
    const auto [of_channel, of_group] = merge_channel_groups<Kind::kGradient>(
        g, tile, group, norm, is_own ? table(g, norm, kGradSlope, channel) : 0.f, [&](int other) {
          return weights ? weights[tile.sample * io.extras.affine_pitch + other] : 1.f;
        });
    if (!is_own) return;
    const float invstd = table(g, norm, kInvstd, channel);
    const float share = __fdividef(-invstd, g.count * g.group_channels);
    const float slope = of_group.second * invstd * share * invstd, offset = of_group.first * share;
    table(g, norm, kGradSlope, channel) = slope;
    table(g, norm, kGradOffset, channel) = offset;
    if (tile.rank != 0) return;
    io.norm_grads[norm].weight[at] = of_channel.second * invstd;
    io.norm_grads[norm].bias[at] = of_channel.first;
    if (!has_shift_grad) return;
    // An instance norm subtracts a shift again, so the gradient is exactly 0.
    const float through_statistics = fmaf(slope, centred_mean, offset) * g.count;
    const float total = fmaf(table(g, norm, kScale, channel), of_channel.first, through_statistics);
    shift_grads[at] = g.group_channels == 1 ? 0.f : total;
  }

  // Each block of the group writes a row of its own, which spares them a second barrier.
  DEVICE void write_shift_grads(const Pair (&sums)[kOwn]) const {
    float* const rows = static_cast<float*>(io.extras.shifts[0].data);
    if (!rows) return;
    const u64 first = (u64(tile.sample) * g.group_size + tile.rank) * g.channels;
    group.template merge<Kind::kGradient>(sums, [&](int channel, Pair total) {
      rows[first + tile.first_channel + channel] = total.first;
    });
  }

  DEVICE void apply(const Coefficients<Op>& coefficients) const {
    const CachePolicy last_use = CachePolicy::keep_if(!g.evict_first);
    auto is_held = [&](int step) { return kTwoPasses && step < g.held_steps; };
    Pair input_grad_sums[kOwn] = {};
    sweep<batch_for<Vec>(kRereadsOwn ? kTensors + 1 : kReads + Op::kPreAdd), true>(
        tile.steps, tile.own_steps,
        [&](int step) {
          const Position at = tile.at(g, step);
          const Index row = row_at(step);
          Item item{};
          load_sum_grad(item, at);
          item.sample_scale = io.extras.scale_at<Op>(row);
          if (is_held(step)) {
            UNROLL for (int i = 0; i < kTensors; ++i)
              item.tensors[i] = stash(step, i);
            item.grads[0] = stash(step, kTensors);
            if constexpr (!kKeepsPreactivationGrad) load_mask_or_output(item, at, row, last_use);
            return item;
          }
          UNROLL for (int i = 0; i < kTensors; ++i) {
            item.tensors[i] = Vec::load(tensor_at(i, row), at, last_use);
          }
          if constexpr (kRereadsOwn) {
            item.grads[0] = Vec::load(io.tensor_grads[1], at, last_use);
          } else {
            load_grads(item, at, row, last_use);
          }
          return item;
        },
        [&](int step, const Item& loaded, bool owned) {
          if (!owned) return;
          const Item& item = with_activated_input(loaded);
          const bool is_fresh = !kRereadsOwn && !is_held(step);
          const bool is_preactivation_grad =
              kRereadsResidualGrad || (kKeepsPreactivationGrad && is_held(step));
          float grad[kLanes];
          unpack(is_fresh ? incoming(item) : item.grads[0], grad);
          if (!is_preactivation_grad) activation_backward(item, coefficients, grad);
          write_gradients(tile.at(g, step), item, grad, coefficients, input_grad_sums);
        });
    if constexpr (kSumsInputGrad) write_shift_grads(input_grad_sums);
  }

  DEVICE void write_gradients(Position at, const Item& item, const float (&grad)[kLanes],
                              const Coefficients<Op>& c, Pair* input_grad_sums = nullptr) const {
    UNROLL for (int norm = 0; norm < kNorms; ++norm) {
      float results[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const float centred = c.centred(norm, item.tensors[norm][lane], lane);
        const float slope = c(norm, kGradSlope, lane), offset = c(norm, kGradOffset, lane);
        const float correction = Op::is_batch(norm) ? fmaf(centred, slope, offset) : 0.f;
        const float own = normalized_grad(norm, item, grad[lane]);
        results[lane] = fmaf(own, c(norm, kScale, lane), correction);
        if constexpr (Op::kPreAdd) results[lane] += item.sum_grad[lane];
        if constexpr (kSumsInputGrad) input_grad_sums[lane % kOwn].first += results[lane];
        if (norm == 0) results[lane] = Op::input_grad(results[lane], item.raw_input[lane]);
      }
      Vec::rounded(results).store(io.tensor_grads[norm], at);
    }
    if (kWritesResidualGrad && !kRereadsResidualGrad)
      Vec::rounded(grad).store(io.tensor_grads[1], at);
  }
};

template <class Op>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward(const __grid_constant__ Geometry g, const __grid_constant__ BackwardOperands io) {
  if constexpr (Op::kPerSample) {
    await_earlier_kernel();
    start_next_kernel();  // which is always sum_rows
  }
  for_each_slice(g, [&](int slice) { Backward<Op>(g, io, slice).run(); });
}
