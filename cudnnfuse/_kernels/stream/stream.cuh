// The streaming skeleton: a loop over the pixels, and a merge of the partial sums that it leaves.
// codegen.py writes the `Body` of each from a pass's expressions.
#pragma once
#include "operands.cuh"
#include "reductions.cuh"

constexpr int kThreads = 256, kResident = 2;  // blocks on a multiprocessor
constexpr int kLoadsInFlight = 8;              // of each thread
#define STREAM_KERNEL __global__ __launch_bounds__(kThreads, kResident) void

// A block takes one slice of the channels of one sample, and every `parts`-th step of its rows.
struct Tiling {
  u32 samples, rows;  // a row is a pixel, or a window of pixels if the pass sums over windows
  u32 channels, slices, parts;
  u32 width, height;  // of a step, in vectors and in rows
};

// A thread's share of the loop. It keeps to one vector of channels.
template <int kLanes>
class Walker {
 public:
  u32 sample, part, channel;  // the first of the thread's channels

  DEVICE explicit Walker(const Tiling& tiling) : t(tiling) {
    const u32 tile = blockIdx.x / t.slices;
    sample = t.samples - 1 - tile / t.parts;
    part = tile % t.parts;
    slice_start = blockIdx.x % t.slices * t.width * kLanes;
    slice_size = lesser(t.width * kLanes, t.channels - slice_start);
    row_in_step = threadIdx.x / t.width;
    in_slice = threadIdx.x % t.width * kLanes;
    channel = slice_start + in_slice;
  }

  // True for one block of each slice.
  DEVICE bool leads() const { return blockIdx.x < t.slices; }

  // One thread for each channel of the slice calls compute(channel). Every thread then reads the
  // results for its own channels from shared memory.
  template <int kCount, class Compute>
  DEVICE void broadcast(Lanes<kLanes>* own, Compute compute) const {
    float* table = reinterpret_cast<float*>(shared_memory());
    if (threadIdx.x < slice_size) {
      const Floats<kCount> found = compute(slice_start + threadIdx.x);
      UNROLL for (int i = 0; i < kCount; ++i) table[i * kThreads + threadIdx.x] = found.of[i];
    }
    if constexpr (kCount > 0) __syncthreads();
    UNROLL for (int i = 0; i < kCount; ++i) {
      own[i] = *reinterpret_cast<const Lanes<kLanes>*>(table + i * kThreads + in_slice);
    }
  }

  // Calls use(row, load(row)) for the thread's rows, with kBatch rows in flight. It goes backwards,
  // because L2 still holds the end of a tensor just written, and the next kernel starts at the front.
  template <int kBatch, class Load, class Use>
  DEVICE void walk(Load load, Use use) const {
    if (!has_rows()) return;
    const u32 last = (sample + 1) * t.rows - 1, stride = t.parts * t.height;
    ROLLED for (u32 done = part * t.height + row_in_step; done < t.rows; done += kBatch * stride) {
      decltype(load(0u)) batch[kBatch];
      UNROLL for (int b = 0; b < kBatch; ++b) {
        // Past the end it reads a row again: a predicate would keep the batch's old values alive.
        batch[b] = load(last - (done + b * stride < t.rows ? done + b * stride : done));
      }
      UNROLL for (int b = 0; b < kBatch; ++b) {
        if (done + b * stride < t.rows) use(last - done - b * stride, batch[b]);
      }
    }
  }

  // Adds the threads' sums over the block, into partials of shape (kSums, parts, samples, channels).
  template <int kSums, class Reduction>
  DEVICE void publish(const Lanes<kLanes>* own, float* partials) const {
    float* cells = reinterpret_cast<float*>(shared_memory());
    const u32 pitch = t.width * kLanes, plane = pitch * t.height;
    __syncthreads();  // the coefficients have been read
    if (has_rows()) {
      UNROLL for (int sum = 0; sum < kSums; ++sum) {
        float* cell = cells + sum * plane + row_in_step * pitch + in_slice;
        *reinterpret_cast<Lanes<kLanes>*>(cell) = own[sum];
      }
    }
    __syncthreads();
    // A thread merges one sum of one channel, or a maximum and the values that go with it.
    constexpr int kTogether = Reduction::kIsSum ? 1 : kSums;
    ROLLED for (u32 i = threadIdx.x; i < kSums / kTogether * slice_size; i += kThreads) {
      const u32 first = i / slice_size, at = i % slice_size;
      Floats<kTogether> total = Reduction::template identity<kTogether>();
      for (u32 row = 0; row < t.height; ++row) {
        Floats<kTogether> terms;
        UNROLL for (int k = 0; k < kTogether; ++k) {
          terms.of[k] = cells[(first + k) * plane + row * pitch + at];
        }
        Reduction::add(total, terms);
      }
      UNROLL for (int k = 0; k < kTogether; ++k) {
        const u64 entry = u64((first + k) * t.parts + part) * t.samples + sample;
        partials[entry * t.channels + slice_start + at] = total.of[k];
      }
    }
  }

 private:
  DEVICE bool has_rows() const { return row_in_step < t.height && in_slice < slice_size; }

  const Tiling t;
  u32 slice_start, slice_size, row_in_step, in_slice;
};

template <class Body>
STREAM_KERNEL stream(const Tiling t, const typename Body::Arguments p) {
  using Values = Lanes<Body::kLanes>;
  using Reduction = typename Body::Reduction;
  // A window is read in groups of pixels, so that a large one needs no more registers.
  constexpr int kFace = Body::kDown * Body::kAcross, kWindow = Body::kDeep * kFace;
  constexpr int kPixelsInFlight = (kLoadsInFlight + Body::kLoads - 1) / Body::kLoads;
  constexpr int kGroup = lesser(kWindow, kPixelsInFlight >= 8 ? 8 : kPixelsInFlight >= 4 ? 4 : 2);
  struct Group {
    typename Body::Loaded pixels[kGroup];
  };

  const Walker<Body::kLanes> w(t);
  Values coefficients[greater(Body::kCoefficients, 1)], sums[greater(Body::kSums, 1)];
  UNROLL for (int lane = 0; lane < Body::kLanes; ++lane) {
    set_lane(sums, lane, Reduction::template identity<Body::kSums>());
  }
  w.template broadcast<Body::kCoefficients>(coefficients, [&](u32 channel) {
    return Body::coefficients(p, {w.sample, channel}, w.leads());
  });

  auto pixel = [&](u32 row, u32 in_window) -> Pixel {
    if constexpr (kWindow > 1) {
      const u32 width = p.sides.width, line = p.sides.by_width(row * Body::kAcross);
      row = row * Body::kAcross + in_window % Body::kAcross +
            (line * (Body::kDown - 1) + in_window / Body::kAcross) * width;
      if constexpr (Body::kDeep > 1) {
        const u32 plane = p.sides.by_height(line * Body::kDown), height = p.sides.height;
        row += (plane * (Body::kDeep - 1) * height + in_window / kFace * (height - Body::kDown)) * width;
      }
    }
    return {{w.sample, w.channel}, row};
  };
  auto load = [&](u32 row, u32 first = 0) {
    Group group;
    UNROLL for (int i = 0; i < kGroup; ++i) group.pixels[i] = Body::load(p, pixel(row, first + i));
    return group;
  };
  w.template walk<greater(kPixelsInFlight / kGroup, 1)>(load, [&](u32 row, const Group& loaded) {
    Values windows[greater(Body::kWindowSums, 1)] = {};
    auto compute = [&](const Group& group, u32 first) {
      UNROLL for (int i = 0; i < kGroup; ++i) {
        Body::compute(p, pixel(row, first + i), group.pixels[i], coefficients, sums, windows);
      }
    };
    compute(loaded, 0);
    ROLLED for (u32 first = kGroup; first < kWindow; first += kGroup) {
      compute(load(row, first), first);
    }
    Body::store_windows(p, {{w.sample, w.channel}, row}, windows);
  });
  if constexpr (Body::kSums > 0) w.template publish<Body::kSums, Reduction>(sums, p.partials);
}

// Each of `outputs` results is a sum of `entries` terms, which `threads` threads divide.
struct Merge {
  u32 outputs, entries, threads;

  DEVICE float partial(const float* partials, int sum, u32 output, u32 entry) const {
    return partials[(u64(sum) * entries + entry) * outputs + output];
  }
};

template <class Body>
STREAM_KERNEL merge_sums(const Merge merge, const typename Body::Arguments p) {
  using Sums = Floats<Body::kSums>;
  constexpr int kBatch = 4;
  const u32 columns = kThreads / merge.threads, rank = threadIdx.x / columns;
  const u32 output = blockIdx.x * columns + threadIdx.x % columns;
  const Channel at{output / p.sides.channels, output % p.sides.channels};
  Sums total = Body::Reduction::template identity<Body::kSums>();
  auto add = [&](const Sums& terms) { Body::Reduction::add(total, terms); };
  const u32 entries = output < merge.outputs ? merge.entries : 0;
  ROLLED for (u32 first = rank; first < entries; first += kBatch * merge.threads) {
    Sums batch[kBatch];
    UNROLL for (int b = 0; b < kBatch; ++b) {
      const u32 entry = lesser(first + b * merge.threads, entries - 1);
      batch[b] = Body::terms(p, merge, {entry, at.channel}, output, entry);
    }
    UNROLL for (int b = 0; b < kBatch; ++b) {
      if (first + b * merge.threads < entries) add(batch[b]);
    }
  }
  Sums* cells = reinterpret_cast<Sums*>(shared_memory());
  cells[threadIdx.x] = total;
  __syncthreads();
  if (rank > 0 || entries == 0) return;
  for (u32 other = 1; other < merge.threads; ++other) add(cells[other * columns + threadIdx.x]);
  Body::finish(p, at, total);
}
