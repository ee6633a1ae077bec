// With tensor_cores.cuh, all the PTX. The rest is portable C++, so tests can run it on a CPU.
#pragma once

#define DEVICE __device__ __forceinline__
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)  // NVRTC has no offsetof

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 bytes[];
  return bytes;
}

// ---- 16-bit floats, two to a word ----

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u32 round_to_halves(float low, float high) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(word) : "f"(low), "f"(high));
#endif
  return word;
}

DEVICE u32 round_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
  return word;
#else
  auto to_even = [](float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return to_even(low) | to_even(high) << 16;
#endif
}

// ---- Arithmetic ----

// 1 / (1 + exp(-x)). A subnormal exponential vanishes in the sum, so it may be flushed to zero,
// which saves three of the seven instructions.
DEVICE float logistic(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  return __fdividef(1.f, 1.f + power);
}

// ---- Global memory, with a say in what L2 keeps ----

struct CachePolicy {
  u64 bits;

  // Data that will not be touched again must not push out data that will.
  static DEVICE CachePolicy keep_if(bool reused) {
    u64 normal = 0, first_out = 0;
#if __CUDA_ARCH__ >= 800
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first_out));
#endif
    return {reused ? normal : first_out};
  }
};

#if __CUDA_ARCH__ >= 800
#define HINTED(op, type, operands, policy) \
  op ".global.L1::no_allocate.L2::cache_hint" type " " operands ", " policy ";"
#else
#define HINTED(op, type, operands, policy) op ".global.cg" type " " operands ";"
#endif

template <int kBytes>
DEVICE void load_words(u32* w, const void* from, CachePolicy policy) {
  if constexpr (kBytes == 16) {
    asm volatile(HINTED("ld", ".v4.b32", "{%0, %1, %2, %3}, [%4]", "%5")
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from), "l"(policy.bits));
  } else if constexpr (kBytes == 8) {
    asm volatile(HINTED("ld", ".v2.b32", "{%0, %1}, [%2]", "%3")
                 : "=r"(w[0]), "=r"(w[1]) : "l"(from), "l"(policy.bits));
  } else if constexpr (kBytes == 4) {
    asm volatile(HINTED("ld", ".b32", "%0, [%1]", "%2") : "=r"(w[0]) : "l"(from), "l"(policy.bits));
  } else {
    asm volatile(HINTED("ld", ".u16", "%0, [%1]", "%2") : "=r"(w[0]) : "l"(from), "l"(policy.bits));
  }
}

template <int kBytes>
DEVICE void store_words(void* to, const u32* w, CachePolicy policy) {
  if constexpr (kBytes == 16) {
    asm volatile(HINTED("st", ".v4.b32", "[%0], {%1, %2, %3, %4}", "%5")
                 :: "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(policy.bits));
  } else if constexpr (kBytes == 8) {
    asm volatile(HINTED("st", ".v2.b32", "[%0], {%1, %2}", "%3")
                 :: "l"(to), "r"(w[0]), "r"(w[1]), "l"(policy.bits));
  } else if constexpr (kBytes == 4) {
    asm volatile(HINTED("st", ".b32", "[%0], %1", "%2") :: "l"(to), "r"(w[0]), "l"(policy.bits));
  } else {
    asm volatile(HINTED("st", ".u16", "[%0], %1", "%2") :: "l"(to), "r"(w[0]), "l"(policy.bits));
  }
}

// These two make an access if `bits & bit` is not zero. Written in C++, each got a branch and its
// own 64-bit multiplication, which took more instructions than a depthwise convolution does.
#define IF_BIT(access) \
  "{.reg .pred p; .reg .b32 b; and.b32 b, %2, %3; setp.ne.b32 p, b, 0; @p " access ";}"
#define IF_BIT_OPERANDS "l"(address), "r"(bits), "r"(bit)

// Zero if the bit is not set.
template <int kBytes>
DEVICE u32 load_if(u32 bits, u32 bit, const void* address) {
  u32 word = 0;
  if constexpr (kBytes == 4) {
    asm volatile(IF_BIT("ld.global.nc.b32 %0, [%1]") : "+r"(word) : IF_BIT_OPERANDS);
  } else {
    asm volatile(IF_BIT("ld.global.nc.u16 %0, [%1]") : "+r"(word) : IF_BIT_OPERANDS);
  }
  return word;
}

template <int kBytes>
DEVICE void store_if(u32 bits, u32 bit, void* address, u32 word) {
  if constexpr (kBytes == 4) {
    asm volatile(IF_BIT("st.global.b32 [%1], %0") :: "r"(word), IF_BIT_OPERANDS);
  } else {
    asm volatile(IF_BIT("st.global.u16 [%1], %0") :: "r"(word), IF_BIT_OPERANDS);
  }
}

DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

DEVICE void increment(long long* counter) { atomicAdd(reinterpret_cast<u64*>(counter), 1); }

// ---- Launches that overlap ----

// A grid that `starts_early` must call this before it touches global memory.
DEVICE void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have called this, a next grid that `starts_early` is launched, and waits.
DEVICE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Barriers between blocks, split so that there is time to prefetch in between ----

DEVICE void cluster_arrive() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

DEVICE void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// The driver gives every cooperative launch a counter of its own, the one behind
// cooperative_groups' grid.sync(). Using it leaves no state to share between streams or graph
// replays, and reaching it directly spares users the CUDA headers.
DEVICE u32* grid_counter() {
  u32 high, low;
  asm("mov.u32 %0, %%envreg1;" : "=r"(high));
  asm("mov.u32 %0, %%envreg2;" : "=r"(low));
  return reinterpret_cast<u32*>(u64(high) << 32 | low) + 1;
}

// The arrivals of one barrier add up to 2^31: the top bit flips, and the rest is as it was.
// The block must have synchronised since the writes that it wants seen.
DEVICE u32 grid_arrive() {
  u32 ticket = 0;
  if (threadIdx.x == 0) {
    u32 share = blockIdx.x == 0 ? 0x80000000u - (gridDim.x - 1) : 1;
    asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;"
                 : "=r"(ticket) : "l"(grid_counter()), "r"(share) : "memory");
  }
  return ticket;
}

DEVICE void grid_wait(u32 ticket) {
  constexpr u32 kMaxPolls = 1 << 25;  // many seconds: an error is better than a hung GPU
  if (threadIdx.x == 0) {
    u32 now, polls = 0;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                   : "=r"(now) : "l"(grid_counter()) : "memory");
      if (++polls == kMaxPolls) __trap();
    } while (((now ^ ticket) & 0x80000000u) == 0);
  }
  __syncthreads();
}
