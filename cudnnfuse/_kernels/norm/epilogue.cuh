// What the generated epilogues are written in terms of. _ops/norm/formula.py declares the formula,
// and writes a struct with these members for each one:
//
//   preactivation(in)       what the activation sees
//   output(in)              the result, before any pool
//   passes(in)              the element's bit in the mask
//   preactivation_grad(in)  from `in.grad`, the output's gradient
//   slope_grad(in)          likewise: the element's term of a learned slope's gradient
//   normalized_grad(in)     the first norm's result's gradient, from `in.grad`, the preactivation's
//   activate_input(x), input_grad(grad, x)  the activation before the norm, and its gradient
#pragma once
#include "mask.cuh"

// One element's operands. The compiler drops those that an epilogue does not read.
struct EpilogueInputs {
  float mean[2], scale[2], bias[2];  // of each norm
  float input, residual, sample_scale, slope, preactivation;
  float grad, output;
  bool mask;
};

enum class Branch { kAbsent, kPlain, kFrozen, kBatch };  // kBatch: statistics depend on the data

// What backward derives the activation's gradient from.
enum class GradientFrom { kNothing, kInput, kMask, kOutput };

struct NoPool {
  static constexpr int kTaps = 0;
};

template <int kHeight_, int kWidth_, int kStrideY_, int kStrideX_, int kPadY_, int kPadX_>
struct MaxPool {
  static constexpr int kHeight = kHeight_, kStrideY = kStrideY_, kPadY = kPadY_;
  static constexpr int kWidth = kWidth_, kStrideX = kStrideX_, kPadX = kPadX_;
  static constexpr int kTaps = kHeight * kWidth;
};
