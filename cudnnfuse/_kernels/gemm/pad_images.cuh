// Casts a stem's images, and pads their edges and their channels (to kChannels) with zeros. A thread writes eight elements.
#pragma once
#include "vector.cuh"

struct PadSize {
  u32 chunks, chunks_across, lines;  // of the padded images: in all, in a line, and lines in an image
  u32 channels, height, width, top, left;
};

struct PadOperands {
  void* workspace;  // unused
  const void* images;
  u64 image_stride, channel_stride, line_stride, pixel_stride;  // in elements
  void* padded;
};

template <class From, class To, int kChannels>
__global__ void pad_images(const PadSize size, const PadOperands io) {
  const u32 chunk = blockIdx.x * blockDim.x + threadIdx.x, line = chunk / size.chunks_across;
  if (chunk >= size.chunks) return;
  // In the padding these unsigned coordinates wrap round, and so fail the bounds check.
  const u32 y = line % size.lines - size.top;
  const u32 first_x = chunk % size.chunks_across * (8 / kChannels) - size.left;
  const u64 start = line / size.lines * io.image_stride + y * io.line_stride;
  float values[8] = {};
  UNROLL for (u32 lane = 0; lane < 8; ++lane) {
    const u32 x = first_x + lane / kChannels, channel = lane % kChannels;
    if (y >= size.height || x >= size.width || channel >= size.channels) continue;
    const u64 at = start + x * io.pixel_stride + channel * io.channel_stride;
    values[lane] = Vector<From, 1>::load_shared_by_neighbours(io.images, at)[0];
  }
  Vector<To, 8>::rounded(values).store(io.padded, chunk, CachePolicy::keep_if(true));
}
