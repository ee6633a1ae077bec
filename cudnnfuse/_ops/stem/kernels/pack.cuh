// Casts and pads images, and fills them up to four channels. A thread writes two pixels.
#pragma once
#include "vector.cuh"

struct PackSize {
  u32 pairs, pairs_across, lines;  // of the packed images: in all, in a line, and lines in an image
  u32 channels, height, width, top, left;
};

struct PackOperands {
  void* workspace;  // unused
  const void* images;
  u64 image_step, channel_step, line_step, pixel_step;  // in elements
  void* packed;
};

template <class From, class To>
__global__ void pack(const PackSize size, const PackOperands io) {
  const u32 pair = blockIdx.x * blockDim.x + threadIdx.x, line = pair / size.pairs_across;
  if (pair >= size.pairs) return;
  // In the padding these wrap round, and so are too large.
  const u32 y = line % size.lines - size.top, first_x = pair % size.pairs_across * 2 - size.left;
  const u64 start = line / size.lines * io.image_step + y * io.line_step;
  float values[8] = {};
  UNROLL for (u32 lane = 0; lane < 8; ++lane) {
    const u32 x = first_x + lane / 4, channel = lane % 4;
    if (y >= size.height || x >= size.width || channel >= size.channels) continue;
    const u64 at = start + x * io.pixel_step + channel * io.channel_step;
    values[lane] = Vector<From, 1>::load_shared_by_neighbours(io.images, at)[0];
  }
  Vector<To, 8>::rounded(values).store(io.packed, pair, CachePolicy::keep_if(true));
}
