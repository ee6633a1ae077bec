// Stands in for the kernels' hardware.cuh, so that g++ can build them and a CPU can run them.
// Every CUDA thread is a fibre that runs until it meets a barrier. Shared memory starts as NaN,
// and the fibres' order flips at every turn, so that a missing barrier shows as a wrong result.
// g++ is given standard.h first.
#pragma once

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Dim {
  u32 x;
};
static Dim threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Fault { kNone, kDeadlock, kMisaligned, kSharedOverrun };
constexpr int kGuardBytes = 4096, kStackBytes = 32768;

struct Barrier {
  u32 arrived = 0, generation = 0;
};

struct Block {
  std::vector<u8> shared;
  Barrier barrier, warps[32];
  u32 lanes[1024];
};

struct Fibre {
  ucontext_t context;
  u32 block, thread;
  const Barrier* waits_at = nullptr;
  u32 ticket = 0;
  bool done = false;
};

static ucontext_t scheduler;
static Fibre* fibre;
static Block* block;
static Barrier residents;  // the blocks of a cluster, or of a cooperative grid
static u32 resident_threads;
static Fault fault;
static std::function<void()> kernel;

inline u32 arrive(Barrier& barrier, u32 expected) {
  u32 ticket = barrier.generation;
  if (++barrier.arrived == expected) barrier = {0, ticket + 1};
  return ticket;
}

inline void wait(const Barrier& barrier, u32 ticket) {
  fibre->waits_at = &barrier;
  fibre->ticket = ticket;
  swapcontext(&fibre->context, &scheduler);
}

inline void sync(Barrier& barrier, u32 expected) { wait(barrier, arrive(barrier, expected)); }

inline void run_together(u32 first_block, u32 count, u32 shared_bytes) {
  resident_threads = count * blockDim.x;
  residents = {};
  std::vector<Block> blocks(count);
  std::vector<Fibre> fibres(resident_threads);
  std::unique_ptr<char[]> stacks(new char[u64(resident_threads) * kStackBytes]);
  for (Block& each : blocks) each.shared.assign(shared_bytes + kGuardBytes, 0xff);
  for (u32 i = 0; i < resident_threads; ++i) {
    Fibre& each = fibres[i];
    each.block = i / blockDim.x;
    each.thread = i % blockDim.x;
    getcontext(&each.context);
    each.context.uc_stack = {&stacks[u64(i) * kStackBytes], 0, kStackBytes};
    each.context.uc_link = &scheduler;
    makecontext(&each.context, [] { kernel(), fibre->done = true; }, 0);
  }
  for (u32 left = resident_threads, turn = 0; left && !fault; ++turn) {
    bool moved = false;
    for (u32 i = 0; i < resident_threads; ++i) {
      fibre = &fibres[turn % 2 ? resident_threads - 1 - i : i];
      if (fibre->done || (fibre->waits_at && fibre->waits_at->generation == fibre->ticket))
        continue;
      block = &blocks[fibre->block];
      blockIdx.x = first_block + fibre->block;
      threadIdx.x = fibre->thread;
      swapcontext(&scheduler, &fibre->context);
      left -= fibre->done;
      moved = true;
    }
    if (!moved) fault = kDeadlock;
  }
  for (Block& each : blocks) {
    for (int i = 0; i < kGuardBytes; ++i) {
      if (each.shared[shared_bytes + i] != 0xff) fault = kSharedOverrun;
    }
  }
}

template <class Constants, class Operands>
int launch(void (*function)(Constants, Operands), const void* constants, const void* operands,
           u32 blocks, u32 threads, u32 shared_bytes, u32 together) {
  Constants first;
  Operands second;
  memcpy(&first, constants, sizeof first);
  memcpy(&second, operands, sizeof second);
  kernel = [&] { function(first, second); };
  gridDim.x = blocks;
  blockDim.x = threads;
  fault = kNone;
  for (u32 start = 0; start < blocks; start += together)
    run_together(start, together, shared_bytes);
  return fault;
}

template <class Constants, class Operands>
int size_of(void (*)(Constants, Operands), int which) {
  return which ? sizeof(Operands) : sizeof(Constants);
}

inline bool is_aligned(const void* address, int bytes) {
  if (reinterpret_cast<u64>(address) % bytes) fault = kMisaligned;
  return !fault;
}

}  // namespace emulator

inline u8* shared_memory() { return emulator::block->shared.data(); }
inline void __syncthreads() { emulator::sync(emulator::block->barrier, blockDim.x); }

inline void __syncwarp() { emulator::sync(emulator::block->warps[threadIdx.x / 32], 32); }

template <class T>
T __shfl_xor_sync(u32, T value, int distance) {
  emulator::Barrier& warp = emulator::block->warps[threadIdx.x / 32];
  emulator::block->lanes[threadIdx.x] = std::bit_cast<u32>(value);
  emulator::sync(warp, 32);
  T result = std::bit_cast<T>(emulator::block->lanes[threadIdx.x ^ distance]);
  emulator::sync(warp, 32);
  return result;
}

inline u32 grid_arrive() {
  return emulator::arrive(emulator::residents, emulator::resident_threads);
}
inline void grid_wait(u32 ticket) { emulator::wait(emulator::residents, ticket); }
inline void cluster_arrive() { emulator::fibre->ticket = grid_arrive(); }
inline void cluster_wait() { grid_wait(emulator::fibre->ticket); }

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
inline float __fdividef(float a, float b) { return a * (1.f / b); }
inline float __saturatef(float value) { return fminf(fmaxf(value, 0.f), 1.f); }
inline float rsqrtf(float value) { return 1.f / sqrtf(value); }
inline float logistic(float x) { return 1.f / (1.f + expf(-x)); }
#define __expf expf
#define OFFSET_OF __builtin_offsetof

inline float half_to_float(u16 bits) { return std::bit_cast<_Float16>(bits); }

inline u32 round_to_halves(float low, float high) {
  return std::bit_cast<u16>(_Float16(low)) | u32(std::bit_cast<u16>(_Float16(high))) << 16;
}

inline u32 round_to_bfloats(float low, float high) {
  auto to_even = [](float value) {
    u32 bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return to_even(low) | to_even(high) << 16;
}

struct CachePolicy {
  static CachePolicy keep_if(bool) { return {}; }
};

template <int kBytes>
void load_words(u32* words, const void* from, CachePolicy) {
  words[0] = 0;
  if (emulator::is_aligned(from, kBytes)) memcpy(words, from, kBytes);
}

template <int kBytes>
void store_words(void* to, const u32* words, CachePolicy) {
  if (emulator::is_aligned(to, kBytes)) memcpy(to, words, kBytes);
}

template <int kBytes>
u32 load_if(u32 bits, u32 bit, const void* address) {
  u32 word = 0;
  if (bits & bit) load_words<kBytes>(&word, address, {});
  return word;
}

template <int kBytes>
void store_if(u32 bits, u32 bit, void* address, u32 word) {
  if (bits & bit) store_words<kBytes>(address, &word, {});
}

inline void prefetch_to_l2(const void*) {}

inline void await_earlier_kernel() {}
inline void start_next_kernel() {}
inline void increment(long long* counter) { ++*counter; }
