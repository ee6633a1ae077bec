// The norm and its epilogue, or the input's moments alone.
//
// For each slice: sum, keeping what fits in shared memory; wait at the barrier; finalize; then
// apply, going backwards so that the rows that L2 still holds come first.
#pragma once
#include "channel_groups.cuh"
#include "coefficients.cuh"
#include "extras.cuh"
#include "group.cuh"
#include "pool.cuh"

struct ForwardOperands {
  Pair* workspace;
  const void* tensors[2];  // input, residual
  void* output;            // Stage::kSums: (3, channels) counts, means and variances
  float* reserve;
  Norm norms[2];
  Image image;
  u32 gaps[3];  // of the input, the residual and the output
  Extras extras;
};

template <class Op>
class Forward {
  using Vec = typename Op::Vec;
  using Tile = typename Op::Tile;
  using Index = typename Op::Index;
  static constexpr int kLanes = Op::kLanes, kOwn = Tile::kChannels;
  static constexpr int kSummedNorms = Op::kStage == Stage::kApply ? 0 : Op::kBatchNorms;
  // With an add before the norm, the first phase that runs writes the sum, and any second reads it.
  static constexpr bool kReadsSum = Op::kPreAdd && kSummedNorms;
  static constexpr bool kWritesSum = Op::kPreAdd && !kSummedNorms;
  // A shift moves each channel's mean and nothing else, unless it must be part of a stored sum.
  static constexpr bool kShiftsSum = Op::kPerSample && Op::kPreAdd;
  static constexpr bool kShiftsMoments = Op::kPerSample && !Op::kPreAdd;
  static constexpr int kTensors = 1 + (Op::kHasResidual || Op::kPostAdd || kWritesSum);
  static constexpr bool kCanRecompute = kSummedNorms == kTensors && !Op::kPreAdd;

  const Geometry& g;
  const ForwardOperands& io;
  const int slice;
  const Tile tile;
  const BlockGroup<Tile, kLanes, Op::kNorms> group;
  const Stash<Vec, kSummedNorms> stash;
  const Reserve<Op> reserve;

 public:
  DEVICE Forward(const Geometry& g, const ForwardOperands& io, int slice)
      : g(g),
        io(io),
        slice(slice),
        tile(g, slice, g.summed),
        group(g, tile, slice, io.workspace),
        stash(g),
        reserve(g, io.reserve) {}

  DEVICE void run() const {
    // These loads are issued now and used after the sums, so that nothing waits for them.
    Parameters parameters[Op::kNorms] = {};
    ShiftBits shifts{};
    if (Op::kStage != Stage::kSums && threadIdx.x < tile.channels) {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
        const bool reads_buffers = !Op::kPerSample && (!Op::is_batch(norm) || tile.rank == 0);
        const int at = first_entry(tile, io.extras.affine_pitch) + threadIdx.x;
        parameters[norm] = io.norms[norm].load(at, reads_buffers);
      }
      if constexpr (kShiftsMoments)
        shifts = io.extras.load_shifts(tile.sample, tile.first_channel + threadIdx.x);
    }
    if (kSummedNorms && g.sums) {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
        if (is_summed(norm)) sum_moments(norm);
      }
      group.barrier([&] { prefetch(); });
    }
    if (!g.applies) return;
    if constexpr (Op::kStage == Stage::kSums) {
      if (tile.rank == 0) report_moments();
    } else {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
        if (kCanRecompute && g.recomputes) {
          recall(norm, parameters[norm]);
        } else if constexpr (Op::kPerSample) {
          finalize_sample(norm, parameters[norm], shifts);
        } else {
          finalize(norm, parameters[norm]);
        }
      }
      const Coefficients<Op> coefficients(g, tile, io.extras.slopes);
      if constexpr (Op::kPools) {
        Pooling<Op>(g, io.image, slice, reserve)
            .forward(io.tensors[0], io.gaps[0], io.output, io.gaps[2], io.extras.ranges[0],
                     coefficients);
      } else {
        apply(coefficients);
      }
    }
  }

 private:
  static DEVICE constexpr bool is_summed(int norm) { return kSummedNorms && Op::is_batch(norm); }
  static DEVICE constexpr int stash_slot(int norm) { return kSummedNorms == 2 ? norm : 0; }

  DEVICE Index row_at(int step) const { return tile.template row_at<Index>(g, step); }

  DEVICE const void* tensor_at(int i, const Tile& of, int step) const {
    return Op::past_gaps(io.tensors[i], io.gaps[i], of.template row_at<Index>(g, step));
  }

  // The norm sees the rounded sum, as the sum's other consumers do.
  DEVICE Vec store_sum(const Vec& left, const Vec& right, int step, bool is_reread,
                       const float* shifts = nullptr) const {
    float sums[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      sums[lane] = (kShiftsSum ? left[lane] + shifts[lane % kOwn] : left[lane]) + right[lane];
    const Vec total = Vec::rounded(sums);
    total.store(io.extras.sum, tile.at(g, step), CachePolicy::keep_if(is_reread));
    return total;
  }

  DEVICE void sum_moments(int norm) const {
    constexpr int kAddends = 1 + Op::kPreAdd;
    struct Addends {
      Vec of[kAddends];
    };
    MomentsAccumulator moments[kOwn];
    float shifts[kOwn] = {};
    auto is_reread = [&](int step) { return Op::kStage == Stage::kWhole && step >= g.held_steps; };
    sweep<batch_for<Vec>(kAddends)>(
        tile.steps, tile.own_steps,
        [&](int step) {
          const CachePolicy policy = CachePolicy::keep_if(is_reread(step) && !Op::kPreAdd);
          Addends addends;
          UNROLL for (int i = 0; i < kAddends; ++i)
            addends.of[i] = Vec::load(tensor_at(norm + i, tile, step), tile.at(g, step), policy);
          return addends;
        },
        [&](int step, const Addends& addends, bool owned) {
          if (!owned) return;
          Vec values = addends.of[0];
          if constexpr (Op::kPreAdd)
            values = store_sum(values, addends.of[1], step, is_reread(step), shifts);
          if (step < g.held_steps) stash(step, stash_slot(norm)) = values;
          if (norm == 0) values = Op::activated(values);
          if (step == 0) {
            UNROLL for (int own = 0; own < kOwn; ++own)
              moments[own].centre = values[own];
            // If all lanes feed one channel, many values are summed before the centre moves. A
            // median keeps one outlier from being the centre for all of them.
            if constexpr (kLanes / kOwn > 2)
              moments[0].centre = median(values[0], values[1], values[2]);
          }
          UNROLL for (int lane = 0; lane < kLanes; ++lane)
            moments[lane % kOwn].add(values[lane]);
        },
        [&](int steps_done) {
          if constexpr (kShiftsSum) {  // loaded only now, along with the first rows
            if (steps_done > 0 || tile.own_steps == 0) return;
            UNROLL for (int own = 0; own < kOwn; ++own) {
              const int channel = tile.first_channel + tile.channel_of(g, own);
              shifts[own] = io.extras.total_shift<Op>(io.extras.load_shifts(tile.sample, channel));
            }
          }
        },
        [&](int steps_done) {
          float count = float(greater(lesser(steps_done, tile.own_steps), 1)) * (kLanes / kOwn);
          float inverse_count = __fdividef(1.f, count);
          UNROLL for (auto& accumulator : moments)
            accumulator.recentre(count, inverse_count);
        });
    Pair results[kOwn];
    UNROLL for (int own = 0; own < kOwn; ++own)
      results[own] = moments[own].result();
    group.template publish<Kind::kMoments>(norm, results);
  }

  // Memory would idle at the barrier, so this prefetches what will be read next: a residual that
  // has not been touched yet, or else the next slice.
  DEVICE void prefetch() const {
    if (!prefetches(g)) return;
    if constexpr (kTensors == 2 && kSummedNorms == 1) {
      constexpr int kUntouched = is_summed(0);
      ROLLED for (int step = greater(tile.own_steps - g.prefetch_steps, 0); step < tile.own_steps;
                  ++step) {
        prefetch_to_l2(Vec::address(tensor_at(kUntouched, tile, step), tile.at(g, step)));
      }
    } else {
      const Tile next(g, slice + g.groups, g.summed);
      ROLLED for (int step = 0; step < lesser(g.prefetch_steps, next.own_steps); ++step) {
        prefetch_to_l2(Vec::address(tensor_at(0, next, step), next.at(g, step)));
      }
    }
  }

  DEVICE void report_moments() const {
    group.template collect<Kind::kMoments>(0, [&](int channel, Pair total) {
      float* out = static_cast<float*>(io.output) + tile.first_channel + channel;
      out[0] = g.count;
      out[g.channels] = total.first;
      out[2 * g.channels] = total.second / g.count;
    });
  }

  DEVICE void finalize(int index, Parameters own) const {
    if (is_summed(index)) {  // hand each total to the thread that holds its parameters
      group.template collect<Kind::kMoments>(index, [&](int channel, Pair total) {
        table(g, index, kMean, channel) = total.first;
        table(g, index, kInvstd, channel) = total.second;
      });
      __syncthreads();
    }
    const int channel = threadIdx.x, at = tile.first_channel + channel;
    if (channel >= tile.channels) return;
    const Norm& norm = io.norms[index];
    float mean = own.mean, invstd = norm.var ? rsqrtf(own.var + norm.eps) : 1.f;
    if (Op::is_batch(index)) {
      const Moments batch = is_summed(index) ? Moments{table(g, index, kMean, channel),
                                                         table(g, index, kInvstd, channel), g.count}
                                               : norm.merged_parts(at, g.channels);
      mean = batch.mean;
      invstd = rsqrtf(__fdividef(batch.squares, fmaxf(batch.count, 1.f)) + norm.eps);
      if (tile.rank == 0) norm.update_running(at, own, batch);
    }
    keep(index, at, mean, invstd, own);
  }

  DEVICE void finalize_sample(int index, Parameters own, const ShiftBits& bits) const {
    const bool is_shifted = kShiftsMoments && index == 0;
    auto shift_of = [&](const ShiftBits& of) {
      return is_shifted ? io.extras.total_shift<Op>(of) : 0.f;
    };
    const float shift = shift_of(bits);
    const auto [of_channel, of_group] = merge_channel_groups<Kind::kMoments>(
        g, tile, group, index, shift,
        [&](int channel) { return shift_of(io.extras.load_shifts(tile.sample, channel)); });
    if (threadIdx.x >= tile.channels) return;
    const Norm& norm = io.norms[index];
    const int at = first_entry(tile, g.channels) + threadIdx.x;
    const float count = g.count * g.group_channels;
    // The input is never shifted, so its mean is. In this form a lone channel's stays exact.
    const float centred_mean = (of_channel.first + shift) - of_group.first;
    const float mean = shift == 0.f ? of_group.first : of_channel.first - centred_mean;
    keep(index, at, mean, rsqrtf(__fdividef(of_group.second, count) + norm.eps), own);
    if (tile.rank != 0) return;
    norm.update_running(at, own, {of_group.first, of_group.second, count});
    if (index == 0) reserve.centred_mean(at) = centred_mean;
  }

  DEVICE void recall(int index, Parameters own) const {
    if (threadIdx.x >= tile.channels) return;
    const int at = first_entry(tile, g.channels) + threadIdx.x;
    set_affine(g, index, threadIdx.x, reserve.mean(index, at), reserve.invstd(index, at),
               own.weight, own.bias);
  }

  // Puts the thread's channel into the table, and into entry `at` of the reserve's vectors.
  DEVICE void keep(int index, int at, float mean, float invstd, Parameters own) const {
    set_affine(g, index, threadIdx.x, mean, invstd, own.weight, own.bias);
    if (tile.rank == 0) {
      reserve.mean(index, at) = mean;
      reserve.invstd(index, at) = invstd;
      if constexpr (Reserve<Op>::kHasBiases) reserve.bias(index, at) = own.bias;
    }
  }

  DEVICE void apply(const Coefficients<Op>& coefficients) const {
    struct Item {
      Vec tensors[2];
      float sample_scale;
    };
    const CachePolicy last_use = CachePolicy::keep_if(!g.evict_first);
    const Mask<kLanes> mask{reserve.after_vectors()};

    sweep<batch_for<Vec>(kTensors), true>(
        tile.steps, tile.own_steps,
        [&](int step) {
          Item item;
          UNROLL for (int i = 0; i < kTensors; ++i) {
            const void* tensor = kReadsSum ? io.extras.sum : tensor_at(i, tile, step);
            item.tensors[i] = is_summed(i) && step < g.held_steps
                                  ? stash(step, stash_slot(i))
                                  : Vec::load(tensor, tile.at(g, step), last_use);
          }
          item.sample_scale = io.extras.scale_at<Op>(row_at(step));
          return item;
        },
        [&](int step, const Item& item, bool owned) {
          Vec input = item.tensors[0];
          if (kWritesSum && owned) input = store_sum(input, item.tensors[1], step, false);
          input = Op::activated(input);
          EpilogueInputs in[kLanes];
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            in[lane] = coefficients.inputs(g, lane, input[lane], item.tensors[kTensors - 1][lane],
                                           item.sample_scale);
          }
          float results[kLanes];
          u32 bits = 0;
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            if constexpr (Op::kGradientFrom == GradientFrom::kMask)
              bits |= u32(Op::passes(in[lane])) << lane;
            results[lane] = Op::output(in[lane]);
          }
          void* output = Op::past_gaps(io.output, io.gaps[2], row_at(step));
          if (owned) {
            const Vec rounded = Vec::rounded(results);
            if constexpr (Op::kSplits) {
              const ChannelRange& split = io.extras.split_with<Op>(tile.first_column);
              split.store<Op>(row_at(step), tile.first_column, rounded);
            } else {
              rounded.store(output, tile.at(g, step));
            }
            if constexpr (Op::kExtraOutputs)
              io.extras.ranges[0].store<Op>(row_at(step), tile.first_column, rounded);
          }
          if constexpr (Op::kGradientFrom == GradientFrom::kMask)
            mask.store(tile.at(g, step), bits, owned);
        });
  }
};

template <class Op>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward(const __grid_constant__ Geometry g, const __grid_constant__ ForwardOperands io) {
  if constexpr (Op::kPerSample) await_earlier_kernel();
  for_each_slice(g, [&](int slice) { Forward<Op>(g, io, slice).run(); });
}
