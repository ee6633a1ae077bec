// Which elements a thread owns.
//
// Channels are cut into slices. A team of blocks takes one slice at a time and walks down it in
// steps; at each step, every thread has one vector. Two walks cover every layout:
//
//   Columns  The tensor is a matrix whose rows are `fold` x channels x `plane` elements long, and
//            a thread keeps to one column of vectors. This serves channels-last (plane = 1), odd
//            channel counts (several rows folded into one) and small channels-first planes.
//   Planes   A slice is one channel of a channels-first tensor, and its planes are laid end to end.
#pragma once
#include "vector.cuh"

// A row count, as a team walks it: whole steps, then a step that only the first rows take.
struct Rows {
  int whole_steps, in_last_step;
};

enum class Barrier : int { kNone, kCluster, kGrid };

// Mirrors `Geometry` in geometry.py.
struct Geometry {
  u64 row_vectors;            // Columns: in a row. Planes: in a plane.
  u32 divide_multiplier;      // Planes: divides by row_vectors
  int divide_shift;
  int channels, plane, fold;
  int slice_channels, slices;
  int width, height;          // a block's threads, as vector columns by rows
  int team_size, teams;
  Rows summed, applied;       // differ only around a max-pool
  int held_steps;             // the first steps stay in shared memory between the phases
  int prefetch_steps;
  Barrier barrier;
  int sums, applies;          // the phases of this launch: both, unless a launch is the barrier
  int table_pitch, totals_offset, scratch_offset, stash_offset;  // of shared memory
  int hints;
  float count;                // values per channel
  float slope;                // leaky_relu's
};

// The part of a tile that both walks share.
struct Place {
  int member, column, row;  // the block in its team; the thread in its block
  int first_channel, channels;
  int steps, own_steps;     // the block's loop count, and how many of those the thread takes

  DEVICE Place(const Geometry& g, int slice, Rows rows, int lanes_per_column)
      : member(blockIdx.x % g.team_size), column(threadIdx.x % g.width), row(threadIdx.x / g.width) {
    first_channel = slice * g.slice_channels;
    channels = slice < g.slices ? lesser(g.slice_channels, g.channels - first_channel) : 0;
    steps = channels ? rows.whole_steps + (rows.in_last_step > 0) : 0;
    bool inside = row < g.height && column * lanes_per_column < channels * g.plane * g.fold;
    own_steps = inside ? steps_of_row(g, rows, row) : 0;
  }

  DEVICE int steps_of_row(const Geometry& g, Rows rows, int block_row) const {
    return rows.whole_steps + (member * g.height + block_row < rows.in_last_step);
  }

  template <class Index>
  DEVICE Index row_at(const Geometry& g, int step) const {
    return (Index(step) * g.team_size + member) * g.height + row;
  }
};

template <class Index, int kLanes>
struct Columns : Place {
  static constexpr int kChannels = kLanes;  // that a thread's lanes can belong to
  Index first_column, origin, stride;

  DEVICE Columns(const Geometry& g, int slice, Rows rows) : Place(g, slice, rows, kLanes) {
    first_column = Index(slice) * g.width + column;
    origin = row_at<Index>(g, 0) * Index(g.row_vectors) + first_column;
    stride = Index(g.team_size) * g.height * Index(g.row_vectors);
  }

  DEVICE Index at(const Geometry&, int step) const { return origin + step * stride; }

  // Calls visit(lane, channel in the slice), with one division for all the lanes.
  template <class Visit>
  DEVICE void for_each_channel(const Geometry& g, Visit visit) const {
    int in_plane = column * kLanes % g.plane;
    int channel = column * kLanes / g.plane % g.slice_channels;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      visit(lane, channel);
      if (++in_plane == g.plane) {
        in_plane = 0;
        if (++channel == g.slice_channels) channel = 0;
      }
    }
  }
};

template <class Index, int kLanes>
struct Planes : Place {
  static constexpr int kChannels = 1;

  DEVICE Planes(const Geometry& g, int slice, Rows rows) : Place(g, slice, rows, 1) {}

  DEVICE Index at(const Geometry& g, int step) const {
    Index vector = row_at<Index>(g, step), image;
    if constexpr (sizeof(Index) == 4) {
      image = (__umulhi(vector, g.divide_multiplier) + vector) >> g.divide_shift;
    } else {
      image = vector / g.row_vectors;
    }
    return vector + (image * (g.channels - 1) + first_channel) * Index(g.row_vectors);
  }

  template <class Visit>
  DEVICE void for_each_channel(const Geometry&, Visit visit) const { visit(0, 0); }
};

// Walks `steps` steps in batches: every load of a batch is in flight before the first is used.
// `use(step, item, owned)` runs on all threads, so it may shuffle; `owned` says if the item is real.
template <int kBatch, bool kBackwards = false, class Fetch, class Use, class AfterBatch>
DEVICE void sweep(int steps, int own_steps, Fetch fetch, Use use, AfterBatch after_batch) {
  ROLLED for (int done = 0; done < steps; done += kBatch) {
    auto step_of = [&](int i) { return kBackwards ? steps - 1 - done - i : done + i; };
    auto owns = [&](int i) { return u32(step_of(i)) < u32(own_steps); };
    decltype(fetch(0)) items[kBatch] = {};  // left unset, they would hold their registers for good
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (owns(i)) items[i] = fetch(step_of(i));
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (done + i < steps) use(step_of(i), items[i], owns(i));
    }
    after_batch(done + kBatch);
  }
}

template <int kBatch, bool kBackwards = false, class Fetch, class Use>
DEVICE void sweep(int steps, int own_steps, Fetch fetch, Use use) {
  sweep<kBatch, kBackwards>(steps, own_steps, fetch, use, [](int) {});
}

// Rows per batch, so that a thread has about 128 bytes in flight.
template <class Vec>
DEVICE constexpr int batch_for(int tensors) {
  return greater(2, (Vec::kWords == 4 ? 8 : 16) / tensors);
}

// Shared memory in which each thread keeps its own vectors from one phase to the next.
template <class Vec, int kTensors>
struct Stash {
  Vec* slots;

  DEVICE explicit Stash(const Geometry& g)
      : slots(reinterpret_cast<Vec*>(shared_memory() + g.stash_offset) + threadIdx.x) {}

  DEVICE Vec& operator()(int step, int tensor) const {
    return slots[(step * kTensors + tensor) * blockDim.x];
  }
};
