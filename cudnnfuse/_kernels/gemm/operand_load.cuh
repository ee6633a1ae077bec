// A norm, an activation and any scale for each feature map, applied to a GEMM's operand once it has
// reached shared memory. A warp keeps to one chunk of columns, so all its threads read the same
// coefficients, and the warps that lie beyond a narrow matrix do nothing.
// operand_load.py writes the `Load`.
#pragma once
#include "matrix.cuh"

struct LoadOperands {
  const float* table;  // (4, columns): the norm's mean, inverse deviation, weight and bias
  const void* scale;   // (samples, columns), in the matrix's dtype
  Divider by_pixels;   // from a row to its sample
};

struct NoLoad {
  static constexpr bool kExists = false;
};

// Rewrites kPanels panels that lie one below the other. Chunks outside the matrix stay as they are.
template <class Element, class Load, int kPanels>
DEVICE void apply_load(const LoadOperands& io, const Matrix& matrix, u32 top, u32 left, Panel* panels) {
  using Values = Vector<Element, 8>;
  constexpr int kCount = kPanels * kSide / 32;
  const u32 warp = threadIdx.x / 32, down = threadIdx.x % 32;
  const u32 column = left + 8 * warp, columns = matrix.columns;
  if (column >= columns) return;
  auto row_of = [&](int i) { return top + 32 * i + down; };
  auto chunk_of = [&](int i) -> Values& {
    return reinterpret_cast<Values&>(panels[i / 2].chunk(i % 2 * 32 + down, warp));
  };
  Values raw[kCount];
  UNROLL for (int i = 0; i < kCount; ++i) raw[i] = chunk_of(i);
  Values scales[kCount];
  UNROLL for (int i = 0; i < kCount * Load::kHasScale; ++i) {
    const u32 sample = io.by_pixels(lesser(row_of(i), matrix.rows - 1));
    scales[i] = Values::load_shared_by_neighbours(io.scale, (sample * columns + column) / 8);
  }
  float mean[8], scale[8], bias[8];
  UNROLL for (int first = 0; first < 8; first += 4) {
    auto row = [&](u32 index) {
      const u32 at = (index * columns + column + first) / 4;
      return Vector<Float32, 4>::load_shared_by_neighbours(io.table, at);
    };
    const auto means = row(0), invstds = row(1), weights = row(2), biases = row(3);
    UNROLL for (int lane = 0; lane < 4; ++lane) {
      mean[first + lane] = means[lane], bias[first + lane] = biases[lane];
      scale[first + lane] = weights[lane] * invstds[lane];
    }
  }
  UNROLL for (int i = 0; i < kCount; ++i) {
    float values[8];
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      values[lane] = Load::activate(fmaf(raw[i][lane] - mean[lane], scale[lane], bias[lane]));
      if constexpr (Load::kHasScale) values[lane] *= scales[i][lane];
    }
    if (row_of(i) < matrix.rows) chunk_of(i) = Values::rounded(values);
  }
}
