// The steps that end an op: pool(activation(sample_scale * value + residual) + post_add).
// See description.py.
#pragma once
#include "mask.cuh"

enum class Branch { kAbsent, kPlain, kFrozen, kBatch };  // kBatch: statistics depend on the data
enum class Gate { kOpen, kInput, kMask, kOutput };       // what the activation's gradient reads

struct NoPool {
  static constexpr int kPlaces = 0;
};

template <int kHeight_, int kWidth_, int kStrideY_, int kStrideX_, int kPadY_, int kPadX_>
struct MaxPool {
  static constexpr int kHeight = kHeight_, kStrideY = kStrideY_, kPadY = kPadY_;
  static constexpr int kWidth = kWidth_, kStrideX = kStrideX_, kPadX = kPadX_;
  static constexpr int kPlaces = kHeight * kWidth;
};

template <Branch kResidual_, class Activation_, Gate kGate_, class Pool_,
          bool kScalesSamples_ = false, bool kAddsAfter_ = false, bool kLearnsSlope_ = false>
struct Epilogue {
  using Activation = Activation_;
  using Pool = Pool_;

  static constexpr Branch kResidual = kResidual_;
  static constexpr Gate kGate = kGate_;
  static constexpr bool kPools = Pool::kPlaces > 0;
  static constexpr bool kHasResidual = kResidual != Branch::kAbsent;
  static constexpr bool kPlainResidual = kResidual == Branch::kPlain;
  static constexpr bool kScalesSamples = kScalesSamples_;
  static constexpr bool kAddsAfter = kAddsAfter_;  // the addend comes in the residual's place
  static constexpr bool kLearnsSlope = kLearnsSlope_;

  // Activates a vector's values in place, and returns their bits of the mask, if there is one.
  template <int kLanes>
  static DEVICE u32 activate(float (&values)[kLanes], float slope) {
    u32 bits = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      if constexpr (kGate == Gate::kMask) bits |= u32(Activation::passes(values[lane])) << lane;
      values[lane] = Activation::apply(values[lane], slope);
    }
    return bits;
  }
};
