// Encodes and decodes the messages of a synchronised batch norm, which are torch's:
//
//   forward, all-gathered   means[C], invstds[C], count
//   backward, all-reduced   sums of dy[C], sums of dy * (x - mean)[C]
//
// Each step rounds as the torch operations in collectives.py do, since another rank may run those.
#pragma once
#include "hardware.cuh"

enum class Step : int { kEncodeMoments, kDecodeMoments, kEncodeSums, kDecodeSums };

// The pointers that a step does not use are null.
struct MessageOperands {
  void* workspace;     // unused
  float* messages;     // one for each of `ranks`
  float* joint_count;  // of a channel's values on all ranks
  float* moments;      // (ranks, 3, channels): counts, means and biased variances
  const float *weight_grad, *bias_grad, *invstd;
  float* means;         // (2, channels): the weight's and the bias's gradients / joint_count
  u32 channels, ranks;  // only kDecodeMoments has more than one rank
  float eps, noise;     // a variance up to `noise` is the rounding error of its round trip
};

DEVICE void encode_moments(const MessageOperands& io, u32 channel) {
  const u32 n = io.channels;
  io.messages[channel] = io.moments[n + channel];
  io.messages[n + channel] = rsqrtf(io.moments[2 * n + channel] + io.eps);
  if (channel == 0) io.messages[2 * n] = io.moments[0];
}

DEVICE void decode_moments(const MessageOperands& io, u32 rank, u32 channel) {
  constexpr float kLargest = 0x1.fffffep127f;
  const u64 n = io.channels, length = 2 * n + 1;
  const float* message = io.messages + rank * length;
  const float invstd = message[n + channel], var = 1.f / (invstd * invstd) - io.eps;
  float* moments = io.moments + rank * 3 * n + channel;
  moments[0] = message[2 * n];
  moments[n] = message[channel];
  // Torch's empty rank sends zeros, and inf * 0 would be NaN. Unlike fminf, this keeps a NaN.
  moments[2 * n] = var <= io.noise ? 0.f : var > kLargest ? kLargest : var;
  if (rank == 0 && channel == 0) {
    double total = 0;  // A large job has more values than fp32 can count exactly.
    for (u32 each = 0; each < io.ranks; ++each) total += io.messages[each * length + 2 * n];
    *io.joint_count = float(total);
  }
}

DEVICE void encode_sums(const MessageOperands& io, u32 channel) {
  io.messages[channel] = io.bias_grad[channel];
  io.messages[io.channels + channel] = io.weight_grad[channel] / io.invstd[channel];
}

DEVICE void decode_sums(const MessageOperands& io, u32 channel) {
  const float count = *io.joint_count;
  io.means[channel] = io.messages[io.channels + channel] * io.invstd[channel] / count;
  io.means[io.channels + channel] = io.messages[channel] / count;
}

__global__ void transcode(const Step step, const MessageOperands io) {
  const u32 first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  for (u32 i = first; i < io.ranks * io.channels; i += stride) {
    switch (step) {
      case Step::kEncodeMoments: encode_moments(io, i); break;
      case Step::kDecodeMoments: decode_moments(io, i / io.channels, i % io.channels); break;
      case Step::kEncodeSums: encode_sums(io, i); break;
      case Step::kDecodeSums: decode_sums(io, i); break;
    }
  }
}
