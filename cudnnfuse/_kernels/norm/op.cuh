// The compile-time description of a launch. _ops/norm/variant.py writes the arguments.
#pragma once
#include "epilogue.cuh"
#include "tile.cuh"

enum class Stage { kWhole, kSums, kApply };

template <class Element_, int kLanes_, template <class, int> class Tiling, class Index_,
          bool kPitched, class Fusion>
struct Op : Fusion {
  using Element = Element_;
  using Index = Index_;
  using Tile = Tiling<Index, kLanes_>;
  using Vec = typename Tile::template VectorOf<Element>;

  static constexpr int kLanes = kLanes_;
  static constexpr bool kPerSample = Tile::kPerSample;  // a group or instance norm
  static constexpr bool kPools = Fusion::Pool::kTaps > 0;
  static constexpr bool kKeepsPoolInput = kPools && Fusion::kExtraOutputs;
  static constexpr bool kHasResidual = Fusion::kResidual != Branch::kAbsent;
  static constexpr bool kPlainResidual = Fusion::kResidual == Branch::kPlain;
  static constexpr int kNorms = kHasResidual && !kPlainResidual ? 2 : 1;
  static constexpr int kBatchNorms =
      (Fusion::kInput == Branch::kBatch) + (Fusion::kResidual == Branch::kBatch);

  static DEVICE constexpr bool is_batch(int norm) {
    return (norm ? Fusion::kResidual : Fusion::kInput) == Branch::kBatch;
  }

  // What the first norm sees of a vector of the input. It is rounded, as a stored tensor would be.
  static DEVICE Vec activated(const Vec& input) {
    float values[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; ++lane)
      values[lane] = Fusion::activate_input(input[lane]);
    return Fusion::kActivatesInput ? Vec::rounded(values) : input;
  }

  // A slice of a wider channels-last tensor has a gap, in bytes, after each row. Moving its start
  // past the gaps before a row lets that row be indexed as a dense tensor's would be.
  template <class Void>
  static DEVICE Void* past_gaps(Void* tensor, u32 gap, Index row) {
    if constexpr (kPitched) return (u8*)tensor + u64(row) * gap;
    return tensor;
  }
};

constexpr int kMaxThreads = 512;
