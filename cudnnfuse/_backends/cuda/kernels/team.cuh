// Adds up a slice's channels: over a block's threads, then over the blocks of its team.
// No atomics and a fixed order, so the same input gives the same bits.
#pragma once
#include "sums.cuh"
#include "tile.cuh"

// Merges `entries` values for each of `outputs` results, sharing the block's threads among them.
// load(output, entry) gives a Pair, count(entry) the values behind it, and the thread that ends
// up with a result calls store(output, total).
template <class Total, int kBatch, class Load, class Count, class Store>
DEVICE void reduce(int outputs, int entries, Load load, Count count, Store store) {
  int shift = 0;  // 2^shift neighbouring threads share an output
  while (shift < 5 && (2 << shift) * outputs <= int(blockDim.x) && (1 << shift) < entries) ++shift;
  const int sharers = 1 << shift, sharer = threadIdx.x & (sharers - 1);
  const int first_of_warp = (threadIdx.x & ~31) >> shift;

  ROLLED for (int base = 0; base + first_of_warp < outputs; base += blockDim.x >> shift) {
    const int output = base + (threadIdx.x >> shift);
    const bool real = output < outputs;
    // Means are merged as offsets from one of them, which leaves a single rounding at the end.
    const float pivot = Total::kCentred && real ? load(output, 0).first : 0.f;
    Total total{};
    sweep<kBatch>(
        (entries + sharers - 1) >> shift, real ? (entries - sharer + sharers - 1) >> shift : 0,
        [&](int i) { return load(output, (i << shift) + sharer); },
        [&](int i, Pair entry, bool owned) {
          if (owned) total.merge({entry.first - pivot, entry.second, count((i << shift) + sharer)});
        });
    auto& [first, second, values] = total;
    ROLLED for (int distance = sharers >> 1; distance; distance >>= 1) {
      auto from_neighbour = [&](float mine) { return __shfl_xor_sync(~0u, mine, distance); };
      total.merge({from_neighbour(first), from_neighbour(second),
                   Total::kCentred ? from_neighbour(values) : 0.f});
    }
    if (real && sharer == 0) store(output, Pair{first + pivot, second});
  }
}

template <class Tile, int kLanes, int kNorms>
class Team {
 public:
  DEVICE Team(const Geometry& g, const Tile& tile, int slice, Pair* workspace) : g(g), tile(tile) {
    // A block on its own has no need to go through global memory.
    totals = g.team_size == 1 ? reinterpret_cast<Pair*>(shared_memory() + g.totals_offset)
                              : workspace + u64(slice) * kNorms * g.team_size * g.slice_channels;
  }

  // Merges every thread's `own` pairs, and leaves the block's totals where the team will look.
  template <class Total>
  DEVICE void publish(int norm, const Pair (&own)[Tile::kChannels]) const {
    Pair* scratch = reinterpret_cast<Pair*>(shared_memory() + g.scratch_offset);
    auto cell = [&](int element, int row) -> Pair& {  // laid out, and padded, against bank conflicts
      int lane = u32(element) % Tile::kChannels, column = u32(element) / Tile::kChannels;
      return scratch[(lane * g.width + column) * (g.height | 1) + row];
    };
    if (tile.row < g.height) {
      UNROLL for (int lane = 0; lane < Tile::kChannels; ++lane) {
        cell(tile.column * Tile::kChannels + lane, tile.row) = own[lane];
      }
    }
    __syncthreads();

    Pair* published = totals + (norm * g.team_size + tile.member) * g.slice_channels;
    const int columns_per_channel = g.plane * g.fold;
    reduce<Total, 4>(
        tile.channels * columns_per_channel, g.height, cell,
        [&](int row) { return float(tile.steps_of_row(g, g.summed, row)) * kValuesPerStep; },
        [&](int element, Pair total) {
          *(columns_per_channel == 1 ? published + element : &cell(element, 0)) = total;
        });
    __syncthreads();
    if (columns_per_channel == 1) return;

    reduce<Total, 4>(
        tile.channels, columns_per_channel,
        [&](int channel, int i) {  // a row is either folded or made of planes, never both
          return cell(g.fold > 1 ? i * g.channels + channel : channel * g.plane + i, 0);
        },
        [&](int) { return rows_of(tile.member); },
        [&](int channel, Pair total) { published[channel] = total; });
    __syncthreads();
  }

  // Waits until the whole team has published. `meanwhile` should keep the memory system busy.
  template <class Meanwhile>
  DEVICE void meet(Meanwhile meanwhile) const {
    u32 ticket = 0;
    if (g.barrier == Barrier::kGrid) ticket = grid_arrive();
    if (g.barrier == Barrier::kCluster) cluster_arrive();
    meanwhile();
    if (g.barrier == Barrier::kGrid) grid_wait(ticket);
    if (g.barrier == Barrier::kCluster) cluster_wait();
  }

  // Calls finish(channel in the slice, total), on one thread for each channel. Every block does
  // this for itself, which is cheaper than a second barrier.
  template <class Total, class Finish>
  DEVICE void collect(int norm, Finish finish) const {
    const Pair* published = totals + norm * g.team_size * g.slice_channels;
    reduce<Total, 9>(
        tile.channels, g.team_size,
        [&](int channel, int member) { return published[member * g.slice_channels + channel]; },
        [&](int member) { return rows_of(member) * float(g.plane * g.fold * kValuesPerStep); },
        finish);
  }

 private:
  static constexpr int kValuesPerStep = kLanes / Tile::kChannels;

  DEVICE float rows_of(int member) const {
    int in_last_step = lesser(greater(g.summed.in_last_step - member * g.height, 0), g.height);
    return float(g.summed.whole_steps) * g.height + in_last_step;
  }

  const Geometry& g;
  const Tile tile;
  Pair* totals;
};

// Calls work(slice) for each slice of this block's team. A team with none left still goes round,
// with an empty tile, because a grid barrier counts every block.
template <class Work>
DEVICE void for_each_slice(const Geometry& g, Work work) {
  ROLLED for (int first = 0; first < g.slices; first += g.teams) {
    work(first + int(blockIdx.x / g.team_size));
  }
}
