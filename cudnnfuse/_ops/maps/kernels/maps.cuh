// The two shapes of kernel over channels-last maps: a walk, and a merge of the sums that it leaves.
#pragma once
#include "vector.cuh"

constexpr int kThreads = 256, kResident = 2;  // blocks on a multiprocessor
#define MAP_KERNEL __global__ __launch_bounds__(kThreads, kResident) void

// A tensor as one row of channels for each pixel.
struct Rows {
  u8* first;  // null if the tensor is absent
  u64 pitch;  // in bytes
};

// A block takes one slice of the channels of one map, and every `parts`-th step of its rows.
struct Tiling {
  u32 maps, pixels;  // pixels of one map
  u32 channels, slices, parts;
  u32 width, height;  // of a step, in vectors and in rows
};

template <int kCount>
struct Floats {
  float of[kCount];
};

template <class Element>
DEVICE float load_element(const void* tensor, u64 at) {
  return Vector<Element, 1>::load_shared_by_neighbours(tensor, at)[0];
}

template <class Element>
DEVICE void store_element(void* tensor, u64 at, float value) {
  Vector<Element, 1>::rounded({value}).store(tensor, at, CachePolicy::keep_if(true));
}

// A thread's place in a walk. It keeps to one vector of channels.
template <class Element_, int kLanes_>
class Walker {
 public:
  using Element = Element_;
  static constexpr int kLanes = kLanes_;
  using Vec = Vector<Element, kLanes>;

  struct alignas(kLanes < 4 ? 4 * kLanes : 16) Lanes {
    float of[kLanes];
    DEVICE float& operator[](int lane) { return of[lane]; }
    DEVICE float operator[](int lane) const { return of[lane]; }
  };

  // The thread's own vector in each row of a tensor.
  struct Column {
    u8* first;
    u32 pitch;

    DEVICE u8* at(u32 row) const { return first + u64(row) * pitch; }
    DEVICE Vec load(u32 row) const { return Vec::load(at(row), 0, CachePolicy::keep_if(true)); }
    DEVICE Vec load_last_use(u32 row) const {
      return Vec::load(at(row), 0, CachePolicy::keep_if(false));
    }
    DEVICE void store(u32 row, const Vec& vector) const {
      vector.store(at(row), 0, CachePolicy::keep_if(true));
    }
    DEVICE void store(u32 row, const Lanes& values) const { store(row, Vec::rounded(values.of)); }
  };

  u32 map, part, channel;  // the first of the thread's channels

  DEVICE explicit Walker(const Tiling& tiling) : t(tiling) {
    const u32 tile = blockIdx.x / t.slices;
    map = t.maps - 1 - tile / t.parts;
    part = tile % t.parts;
    slice_start = blockIdx.x % t.slices * t.width * kLanes;
    slice_size = lesser(t.width * kLanes, t.channels - slice_start);
    row_in_step = threadIdx.x / t.width;
    in_slice = threadIdx.x % t.width * kLanes;
    channel = slice_start + in_slice;
  }

  // True for one block of each slice.
  DEVICE bool leads() const { return blockIdx.x < t.slices; }

  // For a tensor whose channels begin at the walk's channel `start`.
  DEVICE Column column(Rows rows, u32 start = 0) const {
    return {rows.first + u64(channel - start) * Element::kBytes, u32(rows.pitch)};
  }

  // One thread for each channel of the slice works out compute(channel), and each gets its own.
  template <int kCount, class Compute>
  DEVICE void share_out(Lanes (&own)[kCount], Compute compute) const {
    float* table = reinterpret_cast<float*>(shared_memory());
    if (threadIdx.x < slice_size) {
      const Floats<kCount> found = compute(slice_start + threadIdx.x);
      UNROLL for (int i = 0; i < kCount; ++i) table[i * kThreads + threadIdx.x] = found.of[i];
    }
    __syncthreads();
    UNROLL for (int i = 0; i < kCount; ++i) {
      own[i] = *reinterpret_cast<const Lanes*>(table + i * kThreads + in_slice);
    }
  }

  // Calls use(row, load(row)) for the thread's rows, with kBatch loads in flight. It starts from
  // the end, which L2 still holds of a tensor just written, and stops where the next kernel starts.
  template <int kBatch, class Load, class Use>
  DEVICE void walk(Load load, Use use) const {
    if (!has_rows()) return;
    const u32 last = (map + 1) * t.pixels - 1, stride = t.parts * t.height;
    ROLLED for (u32 done = part * t.height + row_in_step; done < t.pixels; done += kBatch * stride) {
      decltype(load(0u)) batch[kBatch];
      UNROLL for (int b = 0; b < kBatch; ++b) {
        // Past the end it reads a row again: a predicate would keep the batch's old values alive.
        batch[b] = load(last - (done + b * stride < t.pixels ? done + b * stride : done));
      }
      UNROLL for (int b = 0; b < kBatch; ++b) {
        if (done + b * stride < t.pixels) use(last - done - b * stride, batch[b]);
      }
    }
  }

  // Adds the threads' sums over the block, into partials of shape (parts, kSums, maps, channels).
  template <int kSums>
  DEVICE void publish(const Lanes (&own)[kSums], float* partials) const {
    float* cells = reinterpret_cast<float*>(shared_memory());
    const u32 pitch = t.width * kLanes, plane = pitch * t.height;
    __syncthreads();  // the table has been read
    if (has_rows()) {
      UNROLL for (int sum = 0; sum < kSums; ++sum) {
        *reinterpret_cast<Lanes*>(cells + sum * plane + row_in_step * pitch + in_slice) = own[sum];
      }
    }
    __syncthreads();
    ROLLED for (u32 i = threadIdx.x; i < kSums * slice_size; i += kThreads) {
      const u32 sum = i / slice_size, at = i % slice_size;
      float total = 0.f;
      for (u32 row = 0; row < t.height; ++row) total += cells[sum * plane + row * pitch + at];
      partials[(u64(part * kSums + sum) * t.maps + map) * t.channels + slice_start + at] = total;
    }
  }

 private:
  DEVICE bool has_rows() const { return row_in_step < t.height && in_slice < slice_size; }

  const Tiling t;
  u32 slice_start, slice_size, row_in_step, in_slice;
};

// Each of `outputs` results is a sum of `entries` terms, which `sharers` threads divide.
struct Merge {
  u32 outputs, entries, sharers;

  // load(output, entry) gives kSums terms, and one thread calls finish(output, their sums).
  template <int kSums, class Load, class Finish>
  DEVICE void run(Load load, Finish finish) const {
    constexpr int kBatch = 4;
    const u32 columns = kThreads / sharers, sharer = threadIdx.x / columns;
    const u32 output = blockIdx.x * columns + threadIdx.x % columns;
    Floats<kSums> total{};
    auto add = [&](const Floats<kSums>& terms) {
      UNROLL for (int sum = 0; sum < kSums; ++sum) total.of[sum] += terms.of[sum];
    };
    ROLLED for (u32 first = sharer; first < entries && output < outputs; first += kBatch * sharers) {
      Floats<kSums> batch[kBatch];
      UNROLL for (int b = 0; b < kBatch; ++b) {
        batch[b] = load(output, lesser(first + b * sharers, entries - 1));
      }
      UNROLL for (int b = 0; b < kBatch; ++b) {
        if (first + b * sharers < entries) add(batch[b]);
      }
    }
    auto* cells = reinterpret_cast<Floats<kSums>*>(shared_memory());
    cells[threadIdx.x] = total;
    __syncthreads();
    if (sharer > 0 || output >= outputs) return;
    for (u32 other = 1; other < sharers; ++other) add(cells[other * columns + threadIdx.x]);
    finish(output, total);
  }

  // The same for what a walk has published, with an output for each channel of each map.
  template <int kSums, class Finish>
  DEVICE void run_on(const float* partials, Finish finish) const {
    auto load = [&](u32 output, u32 part) {
      Floats<kSums> terms;
      UNROLL for (int sum = 0; sum < kSums; ++sum) {
        terms.of[sum] = partials[u64(part * kSums + sum) * outputs + output];
      }
      return terms;
    };
    run<kSums>(load, finish);
  }
};
