// The compile-time description of a launch. variant.py writes the arguments.
#pragma once
#include "activation.cuh"
#include "tile.cuh"

enum class Branch { kAbsent, kPlain, kFrozen, kBatch };  // kBatch: statistics depend on the data
enum class Gate { kOpen, kInput, kMask, kOutput };       // what the activation's gradient reads
enum class Stage { kWhole, kSums, kApply };

struct NoPool {
  static constexpr int kPlaces = 0;
};

template <int kHeight_, int kWidth_, int kStrideY_, int kStrideX_, int kPadY_, int kPadX_>
struct MaxPool {
  static constexpr int kHeight = kHeight_, kStrideY = kStrideY_, kPadY = kPadY_;
  static constexpr int kWidth = kWidth_, kStrideX = kStrideX_, kPadX = kPadX_;
  static constexpr int kPlaces = kHeight * kWidth;
};

template <class Element, int kLanes_, template <class, int> class Walk, class Index_,
          class Activation_, Branch kInput, Branch kResidual, Gate kGate_, Stage kStage_,
          bool kTwoGradients_, class Pool_>
struct Op {
  using Index = Index_;
  using Tile = Walk<Index, kLanes_>;
  using Vec = typename Tile::template VectorOf<Element>;
  using Activation = Activation_;
  using Pool = Pool_;

  static constexpr int kLanes = kLanes_;
  static constexpr Gate kGate = kGate_;
  static constexpr Stage kStage = kStage_;
  static constexpr bool kTwoGradients = kTwoGradients_;
  static constexpr bool kPools = Pool::kPlaces > 0;
  static constexpr bool kHasResidual = kResidual != Branch::kAbsent;
  static constexpr bool kPlainResidual = kResidual == Branch::kPlain;
  static constexpr int kNorms = kHasResidual && !kPlainResidual ? 2 : 1;
  static constexpr int kBatchNorms = (kInput == Branch::kBatch) + (kResidual == Branch::kBatch);

  static DEVICE constexpr bool is_batch(int norm) {
    return (norm ? kResidual : kInput) == Branch::kBatch;
  }
};

constexpr int kMostThreads = 512;
