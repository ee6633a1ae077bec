// The middle stage on its own: from statistics to a scale and a bias, one thread for each channel.
#pragma once
#include "norm.cuh"

struct FinalizeOperands {
  void* workspace;  // unused
  const float *mean, *var;
  float *scale, *bias, *invstd;
  Norm norm;
  float count;
};

__global__ void finalize(const int channels, const FinalizeOperands io) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  const float mean = io.mean[c], var = io.var[c];
  const Parameters own = io.norm.load(c, true);
  const float invstd = 1.f / sqrtf(var + io.norm.eps), scale = own.weight * invstd;
  io.scale[c] = scale;
  io.bias[c] = fmaf(-mean, scale, own.bias);
  io.invstd[c] = invstd;
  io.norm.update_running(c, own, {mean, var * io.count, io.count});
}

struct FinalizeGradientOperands {
  void* workspace;  // unused
  const float *scale_grad, *bias_grad, *invstd_grad, *mean, *invstd, *weight;
  float *mean_grad, *var_grad, *weight_grad;
};

__global__ void finalize_gradient(const int channels, const FinalizeGradientOperands io) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  const float invstd = io.invstd[c], weight = io.weight ? io.weight[c] : 1.f;
  const float through_scale = fmaf(-io.bias_grad[c], io.mean[c], io.scale_grad[c]);
  io.mean_grad[c] = -io.bias_grad[c] * invstd * weight;
  io.var_grad[c] = -.5f * invstd * invstd * invstd * fmaf(through_scale, weight, io.invstd_grad[c]);
  io.weight_grad[c] = through_scale * invstd;
}
