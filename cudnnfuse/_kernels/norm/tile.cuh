// Which elements a thread owns.
//
// Channels are cut into slices. A group of blocks takes one slice at a time and goes down it in
// steps; at each step, every thread has one vector. Four tilings cover every layout:
//
//   Columns      Channels-last. A thread keeps to one column of vectors, and a lane to a channel.
//   Interleaved  The same on rows of `fold` x channels x `plane` elements, where several lanes feed
//                each channel: odd channel counts, with rows folded into one until whole vectors
//                fit, and small channels-first planes.
//   Planes       Channels-first. A slice is one channel, and its planes are laid end to end.
//   OddPlanes    The same where no vector fits a plane: the lanes come from different images.
//
// A group or instance norm's slice lies in one sample, and has two more:
//
//   SampleColumns  Columns, on that sample's rows.
//   SamplePlanes   Channels-first. A thread keeps to one channel, and its neighbours in the warp
//                  take the next vectors of that channel's plane.
#pragma once
#include "divider.cuh"
#include "vector.cuh"

// A row count, as a group takes it: whole steps, then a step that only the first rows take.
struct Rows {
  int whole_steps, in_last_step;
};

enum class Barrier : int { kNone, kCluster, kGrid };

struct Geometry {
  u64 row_vectors;  // for Planes and OddPlanes, in a plane
  u64 lane_stride;  // OddPlanes: elements from one lane's image to the next's
  Divider by_row_vectors, by_width, by_group_size, by_plane, by_slice_channels;
  int channels, plane, fold;
  int slice_channels, slices;
  int width, height;  // a block's threads, as vector columns by rows
  int group_size, groups;
  Rows summed, applied;  // differ only around a max-pool
  int held_steps;        // the first steps stay in shared memory between the phases
  int prefetch_steps;    // prefetched at the barrier
  int evict_first;         // L2 evicts the second phase's reads first, which spares unread rows
  Barrier barrier;
  int sums, applies;  // the phases of this launch: both, unless a launch is the barrier
  int table_pitch, totals_offset, scratch_offset, stash_offset;  // of shared memory
  int row_sharers, spread_sharers, block_sharers;  // log2 of the threads that share a sum
  float blocks_in_last_step;
  float count;  // values per channel
  float slope;  // the activation's parameter
  // Only group and instance norms read the fields from here to `channel_sharers`.
  Divider by_height, by_sample_slices, by_group_channels;
  int samples, sample_slices, group_channels;
  int straddles;        // a group of channels may lie in several slices
  int reach;            // the most channels that the groups of one slice have
  int channel_sharers;  // log2 of the threads that add up a group's channels
  int recomputes;       // forward reads an earlier call's statistics from the reserve
};

// The part of a tile that all tilings share.
struct TileBase {
  static constexpr bool kPerSample = false;
  int rank, column, row;  // the block in its group; the thread in its block
  int first_channel, channels;
  int steps, own_steps;  // the block's loop count, and how many of those the thread takes

  DEVICE TileBase(const Geometry& g, int slice, Rows rows, int lanes_per_column,
                  bool rows_first = false) {
    rank = blockIdx.x - g.by_group_size(blockIdx.x) * g.group_size;
    row = g.by_width(threadIdx.x);
    column = threadIdx.x - row * g.width;
    if (rows_first) {
      const int quotient = g.by_height(threadIdx.x);
      row = quotient < g.width ? threadIdx.x - quotient * g.height : g.height;
      column = lesser(quotient, g.width - 1);
    }
    first_channel = slice * g.slice_channels;
    channels = slice < g.slices ? lesser(g.slice_channels, g.channels - first_channel) : 0;
    steps = channels ? rows.whole_steps + (rows.in_last_step > 0) : 0;
    bool inside = row < g.height && column * lanes_per_column < channels * g.plane * g.fold;
    own_steps = inside ? rows.whole_steps + (rank * g.height + row < rows.in_last_step) : 0;
  }

  template <class Index>
  DEVICE Index row_at(const Geometry& g, int step) const {
    return (Index(step) * g.group_size + rank) * g.height + row;
  }
};

template <class Index, int kLanes>
struct Columns : TileBase {
  template <class Element>
  using VectorOf = Vector<Element, kLanes>;
  using Position = Index;
  static constexpr int kChannels = kLanes;  // that a thread's lanes can belong to
  static constexpr bool kInterleaved = false;
  Index first_column, origin, stride;

  DEVICE Columns(const Geometry& g, int slice, Rows rows) : TileBase(g, slice, rows, kLanes) {
    first_column = Index(slice) * g.width + column;
    origin = row_at<Index>(g, 0) * Index(g.row_vectors) + first_column;
    stride = Index(g.group_size) * g.height * Index(g.row_vectors);
  }

  DEVICE Index at(const Geometry&, int step) const { return origin + step * stride; }

  DEVICE int channel_of(const Geometry&, int lane) const { return column * kLanes + lane; }
};

template <class Index, int kLanes>
struct Interleaved : Columns<Index, kLanes> {
  static constexpr bool kInterleaved = true;
  using Columns<Index, kLanes>::Columns;

  DEVICE int channel_of(const Geometry& g, int lane) const {
    const u32 unfolded = g.by_plane(this->column * kLanes + lane);
    return unfolded - g.by_slice_channels(unfolded) * g.slice_channels;
  }
};

template <class Index, int kLanes>
struct Planes : TileBase {
  template <class Element>
  using VectorOf = Vector<Element, kLanes>;
  using Position = Index;
  static constexpr int kChannels = 1;
  static constexpr bool kInterleaved = false;

  DEVICE Planes(const Geometry& g, int slice, Rows rows) : TileBase(g, slice, rows, 1) {}

  DEVICE Index at(const Geometry& g, int step) const {
    Index vector = row_at<Index>(g, step), image;
    if constexpr (sizeof(Index) == 4) {
      image = g.by_row_vectors(vector);
    } else {
      image = vector / g.row_vectors;
    }
    return vector + (image * (g.channels - 1) + first_channel) * Index(g.row_vectors);
  }

  DEVICE int channel_of(const Geometry&, int) const { return 0; }
};

template <class Index, int kLanes>
struct OddPlanes : Planes<Index, kLanes> {
  template <class Element>
  using VectorOf = Gathered<Element, kLanes>;
  using Position = Strided<Index>;
  using Planes<Index, kLanes>::Planes;

  DEVICE Position at(const Geometry& g, int step) const {
    return {Planes<Index, kLanes>::at(g, step), Index(g.lane_stride)};
  }
};

// A tiling of one sample. Slices are numbered through the batch, and so are the rows of `row_at`.
template <class Tiling, class Index>
struct InSample : Tiling {
  static constexpr bool kPerSample = true;
  int sample;
  Index first_row;

  template <class... More>
  DEVICE InSample(const Geometry& g, int slice, Rows rows, More... more)
      : Tiling(g, slice - (slice < g.slices) * g.by_sample_slices(slice) * g.sample_slices, rows,
               more...),
        sample(g.by_sample_slices(slice)),
        first_row(sample *
                  (Index(rows.whole_steps) * g.group_size * g.height + rows.in_last_step)) {}

  template <class>
  DEVICE Index row_at(const Geometry& g, int step) const {
    return first_row + Tiling::template row_at<Index>(g, step);
  }
};

template <class Index, int kLanes>
struct SampleColumns : InSample<Columns<Index, kLanes>, Index> {
  DEVICE SampleColumns(const Geometry& g, int slice, Rows rows)
      : InSample<Columns<Index, kLanes>, Index>(g, slice, rows) {
    this->origin += this->first_row * Index(g.row_vectors);
  }
};

template <class Index, int kLanes>
struct SamplePlanes : InSample<TileBase, Index> {
  template <class Element>
  using VectorOf = Vector<Element, kLanes>;
  using Position = Index;
  static constexpr int kChannels = 1;
  static constexpr bool kInterleaved = false;
  Index origin;

  DEVICE SamplePlanes(const Geometry& g, int slice, Rows rows)
      : InSample<TileBase, Index>(g, slice, rows, 1, true) {
    const Index plane = Index(this->sample) * g.channels + this->first_channel + this->column;
    origin = plane * Index(g.row_vectors) + this->rank * g.height + this->row;
  }

  DEVICE Index at(const Geometry& g, int step) const {
    return origin + Index(step) * (g.group_size * g.height);
  }

  DEVICE int channel_of(const Geometry&, int) const { return this->column; }
};

// Where a slice starts in a vector with `pitch` entries for each sample. 0 shares it among them.
template <class Tile>
DEVICE int first_entry(const Tile& tile, int pitch) {
  if constexpr (Tile::kPerSample) return tile.sample * pitch + tile.first_channel;
  return tile.first_channel;
}

// One thread in four prefetches: more of them measured no faster.
DEVICE bool prefetches(const Geometry& g) { return g.prefetch_steps && threadIdx.x % 4 == 0; }

struct Nothing {
  DEVICE void operator()(int) const {}
};

// Takes `steps` steps in batches: every load of a batch is in flight before the first is used.
// `use(step, item, owned)` runs on all threads, so it may shuffle; `owned` says if the item is
// real. `before` and `after` surround a batch's uses, and are told how many steps are done.
template <int kBatch, bool kBackwards = false, class Fetch, class Use, class Before = Nothing,
          class After = Nothing>
DEVICE void sweep(int steps, int own_steps, Fetch fetch, Use use, Before before = {},
                  After after = {}) {
  ROLLED for (int done = 0; done < steps; done += kBatch) {
    auto step_of = [&](int i) { return kBackwards ? steps - 1 - done - i : done + i; };
    auto owns = [&](int i) { return u32(step_of(i)) < u32(own_steps); };
    decltype(fetch(0)) items[kBatch] = {};  // left unset, they would hold their registers for good
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (owns(i)) items[i] = fetch(step_of(i));
    }
    before(done);
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (done + i < steps) use(step_of(i), items[i], owns(i));
    }
    after(done + kBatch);
  }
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
