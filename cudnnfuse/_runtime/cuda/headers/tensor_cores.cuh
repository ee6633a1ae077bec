// The PTX of the GEMMs, from sm_80 on: asynchronous copies, and the tensor cores.
#pragma once
#include "panel.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The shuffle tells the compiler that a warp agrees, which keeps the descriptors in uniform registers.
DEVICE u32 own_warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Sixteen bytes, of which only so many are read. The others are zeros.
DEVICE void copy_async(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

// The same through L1, for bytes that the block reads several times.
DEVICE void copy_async_again(void* to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Orders the thread's writes to shared memory before the tensor cores' reads, which are asynchronous.
DEVICE void fence_for_tensor_cores() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// All but the thread's latest kPending groups of copies are then there for the tensor cores.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(kPending) : "memory");
  fence_for_tensor_cores();
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasTma = true;
#define TMA_PTX(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kHasTma = false;
#define TMA_PTX(...) __trap()
#endif

DEVICE u32 own_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True for one thread of the warp, all of which must call it.
DEVICE bool leads_warp() {
  u32 is_elected = 0;
  TMA_PTX("{.reg .pred own; elect.sync _|own, 0xffffffff; selp.u32 %0, 1, 0, own;}" : "=r"(is_elected));
  return is_elected;
}

// The mbarrier on which a stage's TMA copies complete. Its phase flips once they all have.
struct CopyBarrier {
  u64 state;

  DEVICE void initialize(u32 threads) {
    TMA_PTX("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(threads) : "memory");
  }

  // Each of those threads calls this once in a phase.
  DEVICE void expect(u32 bytes) {
    TMA_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
            :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Elements outside the matrix arrive as zeros.
  DEVICE void copy(Panel& to, const TensorMap& from, u32 top, u32 left) {
    TMA_PTX("cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3}], [%4];"
            :: "r"(shared_address(&to)), "l"(&from), "r"(left), "r"(top), "r"(shared_address(this))
            : "memory");
  }

  // The same from images, whose pixels are the matrix's rows. The panel starts at the given one.
  DEVICE void copy(Panel& to, const TensorMap& from, u32 image, u32 y, u32 x, u32 left) {
    TMA_PTX("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %7};"
            :: "r"(shared_address(&to)), "l"(&from), "r"(left), "r"(x), "r"(y), "r"(image),
               "r"(shared_address(this)), "h"(u16(0))
            : "memory");
  }

  DEVICE void await(u32 phase) {
    constexpr u32 kMaxPolls = 1 << 23;  // of up to a microsecond: an error is better than a hung GPU
    ROLLED for (u32 polls = 0, is_done = 0;; ++polls) {
      TMA_PTX("{.reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2, 1000;"
              "selp.u32 %0, 1, 0, done;}"
              : "=r"(is_done) : "r"(shared_address(this)), "r"(phase) : "memory");
      if (is_done) return;
      if (polls == kMaxPolls) __trap();
    }
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The wgmma descriptor of a slice of 16 along K: the address, the offset of the next panel, 1024 bytes
// to the next eight rows, and the swizzle.
template <Major kMajor>
DEVICE u64 describe(const Panel& panel, int slice) {
  const u32 first = (shared_address(&panel) & 0x3ffff) / 16 | sizeof(Panel) / 16 << 16;
  return first + slice * (kMajor == Major::kK ? 2 : 128) | 64ull << 32 | 1ull << 62;
}

#define EIGHT(d, at)                                                               \
  "+f"(d[at]), "+f"(d[at + 1]), "+f"(d[at + 2]), "+f"(d[at + 3]), "+f"(d[at + 4]), \
      "+f"(d[at + 5]), "+f"(d[at + 6]), "+f"(d[at + 7])
#define TILE(d) EIGHT(d.values, 0), EIGHT(d.values, 8), EIGHT(d.values, 16), EIGHT(d.values, 24)
#define FIRST_TILE                                                          \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "  \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SECOND_TILE                                                                  \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS "l"(a), "l"(b), "r"(int(adds || slice)), "n"(int(kMajorOfA)), "n"(int(kMajorOfB))
#define WGMMA(type)                                                                        \
  if constexpr (kCount == 1) {                                                             \
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %34, 0;"                             \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type               \
                 "{" FIRST_TILE "}, %32, %33, adds, 1, 1, %35, %36;}"                      \
                 : TILE(sums[0]) : OPERANDS);                                              \
  } else {                                                                                 \
    asm volatile("{.reg .pred adds; setp.ne.b32 adds, %66, 0;"                             \
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type              \
                 "{" FIRST_TILE ", " SECOND_TILE "}, %64, %65, adds, 1, 1, %67, %68;}"     \
                 : TILE(sums[0]), TILE(sums[1]) : OPERANDS);                           \
  }

// Keeps the compiler from touching the sums while the tensor cores own them.
template <int kCount>
DEVICE void pin(Accumulator (&sums)[kCount]) {
  UNROLL for (Accumulator& each : sums) {
    UNROLL for (float& value : each.values) asm volatile("" : "+f"(value) :: "memory");
  }
}

// A warpgroup starts on sums[i] (+)= left * right[i], and may do other work until it awaits them.
template <class Element, Major kMajorOfA, Major kMajorOfB, int kCount>
DEVICE void start_mma(Accumulator (&sums)[kCount], const Panel& left, const Panel* right, bool adds) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int slice = 0; slice < 4; ++slice) {
    const u64 a = describe<kMajorOfA>(left, slice), b = describe<kMajorOfB>(*right, slice);
    if constexpr (kIsBFloat<Element>) { WGMMA("bf16") } else { WGMMA("f16") }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kCount>
DEVICE void await_mma(Accumulator (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#else

#define LDMATRIX(how)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(address) : "memory")
#define MMA(type)                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[half]), "r"(b[half + 2]))

// A 16 x 16 fragment, as four 8 x 8 blocks: first along M or N, then along K.
template <Major kMajor>
DEVICE void load_fragment(u32 (&w)[4], const Panel& panel, int lines, int slice) {
  const int lane = threadIdx.x % 32, line = 2 * lines + lane / 8 % 2, step = 2 * slice + lane / 16;
  const bool is_k_major = kMajor == Major::kK;
  const u32 address = shared_address(
      &panel.chunk(8 * (is_k_major ? line : step) + lane % 8, is_k_major ? step : line));
  if constexpr (kMajor == Major::kK) LDMATRIX(""); else LDMATRIX(".trans");
}

template <class Element, Major kMajorOfA, Major kMajorOfB, int kCount>
DEVICE void start_mma(Accumulator (&sums)[kCount], const Panel& left, const Panel* right, bool adds) {
  if (!adds) UNROLL for (Accumulator& each : sums) each = {};
  UNROLL for (int slice = 0; slice < 4; ++slice) {
    u32 a[4], b[4];
    load_fragment<kMajorOfA>(a, left, threadIdx.x / 32 % 4, slice);
    UNROLL for (int lines = 0; lines < 4 * kCount; ++lines) {
      load_fragment<kMajorOfB>(b, right[lines / 4], lines % 4, slice);
      UNROLL for (int half = 0; half < 2; ++half) {
        float* d = &sums[lines / 4].values[8 * (lines % 4) + 4 * half];
        if constexpr (kIsBFloat<Element>) MMA("bf16"); else MMA("f16");
      }
    }
  }
}

template <int kCount>
DEVICE void await_mma(Accumulator (&)[kCount]) {}

#endif
