// Casts and pads images, and fills them up to kChannels. A thread writes eight elements.
#pragma once
#include "vector.cuh"

struct PackSize {
  u32 chunks, chunks_across, lines;  // of the packed images: in all, in a line, and lines in an image
  u32 channels, height, width, top, left;
};

struct PackOperands {
  void* workspace;  // unused
  const void* images;
  u64 image_step, channel_step, line_step, pixel_step;  // in elements
  void* packed;
};

template <class From, class To, int kChannels>
__global__ void pack(const PackSize size, const PackOperands io) {
  const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x, line = chunk / size.chunks_across;
  if (chunk >= size.chunks) return;
  // In the padding these wrap round, and so are too large.
  const u32 y = line % size.lines - size.top;
  const u32 first_x = chunk % size.chunks_across * (8 / kChannels) - size.left;
  const u64 start = line / size.lines * io.image_step + y * io.line_step;
  float values[8] = {};
  UNROLL for (u32 lane = 0; lane < 8; ++lane) {
    const u32 x = first_x + lane / kChannels, channel = lane % kChannels;
    if (y >= size.height || x >= size.width || channel >= size.channels) continue;
    const u64 at = start + x * io.pixel_step + channel * io.channel_step;
    values[lane] = Vector<From, 1>::load_shared_by_neighbours(io.images, at)[0];
  }
  Vector<To, 8>::rounded(values).store(io.packed, chunk, CachePolicy::keep_if(true));
}
