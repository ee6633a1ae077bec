// output = activation(norm(input) + norm(residual)), or the input's moments alone.
//
// For each slice: sum, keeping what fits in shared memory; meet the team; finalize; then apply,
// walking backwards so that the rows that L2 still holds come first.
#pragma once
#include "mask.cuh"
#include "norm.cuh"
#include "op.cuh"
#include "pool.cuh"
#include "team.cuh"

// Mirrors `FORWARD` in operands.py.
struct ForwardOperands {
  Pair* workspace;
  const void* tensors[2];  // input, residual
  void* output;            // Stage::kSums: (3, channels) counts, means and variances
  float* reserve;
  Norm norms[2];
  Image image;
};

template <class Op>
class Forward {
  using Vec = typename Op::Vec;
  using Tile = typename Op::Tile;
  using Activation = typename Op::Activation;
  static constexpr int kLanes = Op::kLanes, kOwn = Tile::kChannels;
  static constexpr int kMeasured = Op::kStage == Stage::kApply ? 0 : Op::kBatchNorms;

  const Geometry& g;
  const ForwardOperands& io;
  const int slice;
  const Tile tile;
  const Team<Tile, kLanes, Op::kNorms> team;
  const Stash<Vec, kMeasured> stash;
  const Reserve<Op::kNorms> reserve;

 public:
  DEVICE Forward(const Geometry& g, const ForwardOperands& io, int slice)
      : g(g), io(io), slice(slice), tile(g, slice, g.summed), team(g, tile, slice, io.workspace),
        stash(g), reserve(g, io.reserve) {}

  DEVICE void run() const {
    if (kMeasured && g.sums) {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) {
        if (is_measured(norm)) measure(norm);
      }
      team.meet([&] { prefetch(1); });
    }
    if (!g.applies) return;
    if constexpr (Op::kStage == Stage::kSums) {
      if (tile.member == 0) report_moments();
    } else {
      UNROLL for (int norm = 0; norm < Op::kNorms; ++norm) finalize(norm);
      const Coefficients<Op> coefficients(g, tile);
      if constexpr (Op::kPools) {
        Pooling<Op>(g, io.image, slice, reserve).forward(io.tensors[0], io.output, coefficients);
      } else {
        apply(coefficients);
      }
    }
  }

 private:
  static DEVICE constexpr bool is_measured(int norm) { return kMeasured && Op::is_batch(norm); }
  static DEVICE constexpr int stash_slot(int norm) { return kMeasured == 2 ? norm : 0; }

  DEVICE void measure(int norm) const {
    if (threadIdx.x < tile.channels) io.norms[norm].prefetch(tile.first_channel + threadIdx.x);
    MomentsAccumulator moments[kOwn];
    sweep<batch_for<Vec>(1)>(
        tile.steps, tile.own_steps,
        [&](int step) {
          bool reread = Op::kStage == Stage::kWhole && step >= g.held_steps;
          return Vec::load(io.tensors[norm], tile.at(g, step), CachePolicy::keep_if(reread || g.hints & 1));
        },
        [&](int step, Vec values, bool owned) {
          if (!owned) return;
          if (step < g.held_steps) stash(step, stash_slot(norm)) = values;
          if (step == 0) {
            UNROLL for (int own = 0; own < kOwn; ++own) moments[own].centre = values[own];
          }
          UNROLL for (int lane = 0; lane < kLanes; ++lane) moments[lane % kOwn].add(values[lane]);
        },
        [&](int steps_done) {
          float count = float(greater(lesser(steps_done, tile.own_steps), 1)) * (kLanes / kOwn);
          float inverse_count = __fdividef(1.f, count);
          UNROLL for (auto& accumulator : moments) accumulator.recentre(count, inverse_count);
        });
    if (norm == Op::kNorms - 1 || kMeasured == 1) prefetch(0);
    Pair results[kOwn];
    UNROLL for (int own = 0; own < kOwn; ++own) results[own] = moments[own].result();
    team.template publish<Moments>(norm, results);
  }

  // Memory would idle while the team adds up. Ask, a dose at a time, for what it will read next:
  // a residual that has not been touched yet, or else the next slice.
  DEVICE void prefetch(int dose) const {
    const int first = dose * g.prefetch_steps;
    if constexpr (Op::kHasResidual && kMeasured == 1) {
      const void* untouched = io.tensors[is_measured(0)];
      ROLLED for (int i = first; i < lesser(first + g.prefetch_steps, tile.own_steps); ++i) {
        prefetch_to_l2(Vec::address(untouched, tile.at(g, tile.own_steps - 1 - i)));
      }
    } else if (g.prefetch_steps) {
      const Tile next(g, slice + g.teams, g.summed);
      ROLLED for (int step = first; step < lesser(first + g.prefetch_steps, next.own_steps); ++step) {
        prefetch_to_l2(Vec::address(io.tensors[0], next.at(g, step)));
      }
    }
  }

  DEVICE void report_moments() const {
    team.template collect<Moments>(0, [&](int channel, Pair total) {
      float* out = static_cast<float*>(io.output) + tile.first_channel + channel;
      out[0] = g.count;
      out[g.channels] = total.first;
      out[2 * g.channels] = total.second / g.count;
    });
  }

  DEVICE void finalize(int index) const {
    const Norm& norm = io.norms[index];
    auto settle = [&](int channel, float mean, float invstd) {
      const int at = tile.first_channel + channel;
      set_affine(g, index, channel, mean, invstd, norm.weight_of(at), norm.bias_of(at));
      if (tile.member != 0) return;
      reserve.mean(index, at) = mean;
      reserve.invstd(index, at) = invstd;
    };
    auto settle_batch = [&](int channel, Moments batch) {
      float var = __fdividef(batch.squares, greater(batch.count, 1.f));
      settle(channel, batch.mean, rsqrtf(var + norm.eps));
      if (tile.member == 0) norm.update_running(tile.first_channel + channel, batch);
    };

    if (is_measured(index)) {
      if (index == 0 || kMeasured == 1) prefetch(2);
      team.template collect<Moments>(index, [&](int channel, Pair total) {
        settle_batch(channel, {total.first, total.second, g.count});
      });
      return;
    }
    ROLLED for (int channel = threadIdx.x; channel < tile.channels; channel += blockDim.x) {
      const int at = tile.first_channel + channel;
      if (Op::is_batch(index)) {
        settle_batch(channel, norm.merged_parts(at, g.channels));
      } else {
        settle(channel, norm.mean ? norm.mean[at] : 0.f,
               norm.var ? rsqrtf(norm.var[at] + norm.eps) : 1.f);
      }
    }
  }

  DEVICE void apply(const Coefficients<Op>& coefficients) const {
    struct Item {
      Vec tensors[2];
    };
    constexpr int kTensors = 1 + Op::kHasResidual;
    const CachePolicy last_use = CachePolicy::keep_if(g.hints & 2);
    const CachePolicy written = CachePolicy::keep_if(g.hints & 4);
    const Mask<kLanes> mask{reserve.after_statistics()};

    sweep<batch_for<Vec>(kTensors), true>(
        tile.steps, tile.own_steps,
        [&](int step) {
          Item item;
          UNROLL for (int i = 0; i < kTensors; ++i) {
            item.tensors[i] = is_measured(i) && step < g.held_steps
                                  ? stash(step, stash_slot(i))
                                  : Vec::load(io.tensors[i], tile.at(g, step), last_use);
          }
          return item;
        },
        [&](int step, const Item& item, bool owned) {
          float results[kLanes];
          u32 bits = 0;
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            float value = coefficients.preactivation(item.tensors[0][lane],
                                                     item.tensors[kTensors - 1][lane], lane);
            results[lane] = Activation::apply(value, g.slope);
            if constexpr (Op::kGate == Gate::kMask) bits |= u32(Activation::passes(value)) << lane;
          }
          if (owned) Vec::rounded(results).store(io.output, tile.at(g, step), written);
          if constexpr (Op::kGate == Gate::kMask) mask.store(tile.at(g, step), bits, owned);
        });
  }
};

template <class Op>
__global__ void __launch_bounds__(kMostThreads, 1)
    forward(const __grid_constant__ Geometry g, const __grid_constant__ ForwardOperands io) {
  for_each_slice(g, [&](int slice) { Forward<Op>(g, io, slice).run(); });
}
