#pragma once
#include "vector.cuh"

// Division of a number below 2^31 by a constant of the plan, in three instructions.
struct Divider {
  u32 multiplier, shift;

  DEVICE u32 operator()(u32 number) const {
    return (__umulhi(number, multiplier) + number) >> shift;
  }
};
