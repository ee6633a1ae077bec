// The compile-time description of a launch. variant.py writes the arguments.
#pragma once
#include "epilogue.cuh"
#include "tile.cuh"

enum class Stage { kWhole, kSums, kApply };

template <class Element, int kLanes_, template <class, int> class Tiling, class Index_,
          Branch kInput, class Ending, Stage kStage_, bool kTwoGradients_, bool kPitched,
          int kPieces_ = 0, bool kAddsFirst_ = false, int kParts_ = 0>
struct Op : Ending {
  using Index = Index_;
  using Tile = Tiling<Index, kLanes_>;
  using Vec = typename Tile::template VectorOf<Element>;

  static constexpr int kLanes = kLanes_;
  static constexpr Stage kStage = kStage_;
  static constexpr bool kTwoGradients = kTwoGradients_;
  static constexpr int kPieces = kPieces_, kParts = kParts_;
  static constexpr bool kAddsFirst = kAddsFirst_;  // the second addend is in the residual's place
  static constexpr bool kSkipsPool = Ending::kPools && kPieces;  // its input is a result too
  static constexpr int kNorms = Ending::kHasResidual && !Ending::kPlainResidual ? 2 : 1;
  static constexpr int kBatchNorms =
      (kInput == Branch::kBatch) + (Ending::kResidual == Branch::kBatch);

  static DEVICE constexpr bool is_batch(int norm) {
    return (norm ? Ending::kResidual : kInput) == Branch::kBatch;
  }

  // A slice of a wider channels-last tensor has a gap, in bytes, after each row. Moving its start
  // past the gaps before a row lets that row be indexed as a dense tensor's would be.
  template <class Void>
  static DEVICE Void* past_gaps(Void* tensor, u32 gap, Index row) {
    if constexpr (kPitched) return (u8*)tensor + u64(row) * gap;
    return tensor;
  }
};

constexpr int kMostThreads = 512;
