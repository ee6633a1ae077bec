// From the totals of a sample's channels to those of a group norm's groups of channels.
#pragma once
#include "sums.cuh"
#include "tile.cuh"

struct ChannelAndGroup {
  Pair of_channel, of_group;
};

// Thread i gets the totals of the slice's channel i, and of its group. Each channel enters its
// group with an operand: a shift that moves its mean, or a weight that scales its gradient's sums.
// `own` is that of the thread's channel. Where groups straddle slices, operand_of(channel) is used.
// The whole block must call this, after the barrier.
template <Kind kKind, class Tile, class Blocks, class OperandOf>
DEVICE ChannelAndGroup merge_channel_groups(const Geometry& g, const Tile& tile,
                                            const Blocks& blocks, int norm, float own,
                                            OperandOf operand_of) {
  const int width = g.group_channels, first_group = g.by_group_channels(tile.first_channel);
  const int end_group = g.by_group_channels(tile.first_channel + tile.channels + width - 1);
  const int groups = tile.channels ? end_group - first_group : 0;
  const int before = tile.first_channel - first_group * width;  // channels of earlier slices

  Pair* const of_channels = reinterpret_cast<Pair*>(shared_memory() + g.scratch_offset);
  Pair* const of_groups = of_channels + g.reach;
  float* const operands = reinterpret_cast<float*>(of_groups + g.by_group_channels(g.reach));

  if (norm > 0) __syncthreads();  // the first norm's totals may still be read
  ROLLED for (int i = threadIdx.x; i < groups * width; i += blockDim.x)
    operands[i] = g.straddles ? operand_of(first_group * width + i) : own;
  blocks.template collect<kKind>(norm, -before, groups * width,
                                 [&](int i, Pair total) { of_channels[i] = total; });
  __syncthreads();

  reduce<kKind, 4>(
      groups, {width, g.count, 1.f, 0.f}, g.channel_sharers,
      [&](int group, int i) {
        const auto [first, second] = of_channels[group * width + i];
        const float operand = operands[group * width + i];
        return kKind == Kind::kMoments ? Pair{first + operand, second}
                                       : Pair{first * operand, second * operand};
      },
      [&](int group, Pair total) { of_groups[group] = total; });
  __syncthreads();

  if (threadIdx.x >= tile.channels) return {};
  const int i = before + threadIdx.x;
  return {of_channels[i], of_groups[g.by_group_channels(i)]};
}
