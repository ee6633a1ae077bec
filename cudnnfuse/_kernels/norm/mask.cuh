// One bit per element that says whether the activation passes its gradient unchanged. The bits are
// in memory order, least significant first.
#pragma once
#include "vector.cuh"

template <int kLanes>
struct Mask {
  static constexpr int kSharers = 8 / kLanes;  // neighbouring threads whose vectors fill a byte
  u8* bytes;

  // The whole warp must call this.
  template <class Index>
  DEVICE void store(Index at, u32 bits, bool owned) const {
    const int sharer = threadIdx.x % kSharers;
    bits <<= sharer * kLanes;
    UNROLL for (int distance = 1; distance < kSharers; distance *= 2) {
      bits |= __shfl_xor_sync(~0u, bits, distance);
    }
    if (owned && sharer == 0) bytes[at / kSharers] = u8(bits);
  }

  template <class Index>
  DEVICE const u8* address(Index at) const {
    return bytes + at / kSharers;
  }

  static DEVICE bool passes(u32 byte, int lane) {
    return byte >> (threadIdx.x % kSharers * kLanes) & 1u << lane;
  }
};
