// Adds up a slice's channels: over a block's threads, then over the blocks of its group.
#pragma once
#include "sums.cuh"
#include "tile.cuh"

template <class Tile, int kLanes, int kNorms>
class BlockGroup {
 public:
  DEVICE BlockGroup(const Geometry& g, const Tile& tile, int slice, Pair* workspace)
      : g(g), tile(tile) {
    // A block on its own has no need to go through global memory.
    totals = g.group_size == 1 ? reinterpret_cast<Pair*>(shared_memory() + g.totals_offset)
                              : workspace + u64(slice) * kNorms * pairs_per_norm();
    if constexpr (Tile::kPerSample) {
      if (!is_alone()) totals = workspace + u64(tile.sample) * kNorms * pairs_per_norm();
    }
  }

  // Merges every thread's `own` pairs, and leaves the block's totals where the group will look.
  template <Kind kKind>
  DEVICE void publish(int norm, const Pair (&own)[Tile::kChannels]) const {
    merge<kKind>(own, [&](int channel, Pair total) { total_of(norm, channel, tile.rank) = total; });
  }

  // Calls announce(channel in the slice, the block's total), on one thread for each channel.
  template <Kind kKind, class Announce>
  DEVICE void merge(const Pair (&own)[Tile::kChannels], Announce announce) const {
    Pair* scratch = reinterpret_cast<Pair*>(shared_memory() + g.scratch_offset);
    auto cell = [&](u32 element, int row) -> Pair& {  // ordered and padded against bank conflicts
      const int lane = element % Tile::kChannels, column = element / Tile::kChannels;
      return scratch[(lane * g.width + column) * (g.height | 1) + row];
    };
    if (tile.row < g.height) {
      UNROLL for (int lane = 0; lane < Tile::kChannels; ++lane) {
        cell(tile.column * Tile::kChannels + lane, tile.row) = own[lane];
      }
    }
    __syncthreads();

    const float edge = g.summed.in_last_step - tile.rank * g.height;
    const Entries rows{g.height, kValuesPerStep, float(g.summed.whole_steps), edge};
    if constexpr (Tile::kInterleaved) {
      const int spread = g.plane * g.fold;  // a row is either made of planes or folded, never both
      reduce<kKind, 8>(tile.channels * spread, rows, g.row_sharers, cell,
                       [&](int element, Pair total) { cell(element, 0) = total; });
      __syncthreads();
      const int next_channel = g.plane, next_entry = g.fold > 1 ? g.channels : 1;
      reduce<kKind, 8>(
          tile.channels, {spread, rows.total_weight(), 1.f, 0.f}, g.spread_sharers,
          [&](int channel, int i) { return cell(channel * next_channel + i * next_entry, 0); },
          announce);
    } else {
      reduce<kKind, 8>(tile.channels, rows, g.row_sharers, cell, announce);
    }
    __syncthreads();
  }

  // Waits until the whole group has published. `meanwhile` should keep the memory system busy.
  template <class Meanwhile>
  DEVICE void barrier(Meanwhile meanwhile) const {
    u32 ticket = 0;
    if (g.barrier == Barrier::kGrid) ticket = grid_arrive();
    if (g.barrier == Barrier::kCluster) cluster_arrive();
    meanwhile();
    if (g.barrier == Barrier::kGrid) grid_wait(ticket);
    if (g.barrier == Barrier::kCluster) cluster_wait();
  }

  // Calls finish(channel in the slice, total), on one thread for each channel. Every block does
  // this for itself, which is cheaper than a second barrier.
  template <Kind kKind, class Finish>
  DEVICE void collect(int norm, Finish finish) const {
    collect<kKind>(norm, 0, tile.channels, finish);
  }

  // The same for `count` channels, numbered from the slice's channel `first`. Those of a sample's
  // other slices can be reached, if the barrier covers them.
  template <Kind kKind, class Finish>
  DEVICE void collect(int norm, int first, int count, Finish finish) const {
    const Entries blocks{g.group_size, float(g.height * g.plane * g.fold * kValuesPerStep),
                          float(g.summed.whole_steps), g.blocks_in_last_step};
    reduce<kKind, 9>(
        count, blocks, g.block_sharers,
        [&](int channel, int rank) { return total_of(norm, first + channel, rank); }, finish);
  }

 private:
  static constexpr int kValuesPerStep = kLanes / Tile::kChannels;

  DEVICE bool is_alone() const { return g.group_size == 1 && !g.straddles; }

  // In the workspace, a sample's slices share one array of totals.
  DEVICE bool spans_sample() const { return Tile::kPerSample && !is_alone(); }

  DEVICE int pairs_per_norm() const {
    return (((spans_sample() ? g.channels : g.slice_channels) + 3) & ~3) * g.group_size;
  }

  // Four channels, then the next rank: a block writes whole sectors, and a warp reads whole
  // lines.
  DEVICE Pair& total_of(int norm, int channel, int rank) const {
    if (spans_sample()) channel += tile.first_channel;
    return (totals +
            (norm * pairs_per_norm() + (channel & ~3) * g.group_size + (channel & 3)))[4 * rank];
  }

  const Geometry& g;
  const Tile tile;
  Pair* totals;
};

// Calls work(slice) for each slice of this block's group. A group with none left still goes round,
// with an empty tile, because a grid barrier counts every block.
template <class Work>
DEVICE void for_each_slice(const Geometry& g, Work work) {
  ROLLED for (int first = 0; first < g.slices; first += g.groups) {
    work(first + int(g.by_group_size(blockIdx.x)));
  }
}
