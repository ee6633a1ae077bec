// A sum of up to three matrix products, finished before it leaves the chip. With none, the same
// steps run on a convolution's stored output.
//
// A block takes one tile of 128 rows. Two blocks share a multiprocessor, so one stores while the
// other multiplies. Neighbouring blocks take the same rows, and find them in L2.
#pragma once
#include "finish.cuh"
#include "matrix.cuh"

struct ProductSize {
  u32 rows, columns;
};

struct ProductOperands {
  void* workspace;  // unused
  Matrix lefts[3], rights[3];
  Norm norms[2];      // of the first product, and of the others; each frozen or given
  const float* bias;  // added ahead of the first norm
  float* scale;       // receives the first norm's
  Ends ends;
};

struct Affine {
  float scale, shift;

  static DEVICE Affine of(const Norm& norm, u32 channel, float bias) {
    const Parameters own = norm.load(channel, true);
    const float scale = norm.var ? own.weight / sqrtf(own.var + norm.eps) : own.weight;
    return {scale, fmaf(bias - own.mean, scale, own.bias)};
  }
};

// Products with different scales share one accumulator: the first is multiplied by the ratio of
// the scales before the others are added. A second scale too small to count is raised off zero.
template <int kProducts, int kColumns>
DEVICE void find_coefficients(Coefficients<kColumns>& shared, const ProductOperands& io, Tile tile) {
  const u32 at = threadIdx.x, channel = tile.left + at;
  if (at >= kColumns) return;
  Affine first{}, second{};
  if (channel < tile.columns) {
    first = Affine::of(io.norms[0], channel, io.bias ? io.bias[channel] : 0.f);
    if (io.scale && tile.top == 0) io.scale[channel] = first.scale;
    if (kProducts > 1) second = Affine::of(io.norms[1], channel, 0.f);
  }
  const float least = fabsf(first.scale) * 0x1p-60f;
  const float last = fabsf(second.scale) < least ? least : second.scale;
  shared.scale[at] = kProducts > 1 ? last : first.scale;
  shared.ratio[at] = last == 0.f ? first.scale * 0.f : first.scale / last;
  shared.shift[at] = first.shift;
  shared.offset[at] = second.shift;
}

template <class Element, int kProducts, Depth kRight, int kSquares>
struct Products {
  static constexpr int kColumns = kSquares * kSide, kStages = kSquares == 1 ? 4 : 3;
  static constexpr int kPitch = kColumns + 8;  // four rows of a warp's pairs fill the banks

  union Memory {
    Stage<kSquares> stages[kStages];
    float sums[kTileRows][kPitch];
  };

  // Leaves the tile's sums in `memory.sums`.
  static DEVICE void run(Memory& memory, const float* ratio, const ProductOperands& io, Tile tile) {
    const int half = threadIdx.x / 128, first_steps = ceil_div(io.lefts[0].columns, kSide);
    const int other_steps = kProducts > 1 ? ceil_div(io.lefts[1].columns, kSide) : 0;
    Square sums[kSquares] = {};

    auto fill = [&](Stage<kSquares>& stage, int step) {
      int product = 0;
      if (kProducts > 1 && step >= first_steps) step -= first_steps, ++product;
      if (kProducts > 2 && product && step >= other_steps) step -= other_steps, ++product;
      const u32 depth = step * kSide;
      UNROLL for (int i = 0; i < 2; ++i) {
        io.lefts[product].copy_to(stage.left[i], tile.top + i * kSide, depth);
      }
      UNROLL for (int i = 0; i < kSquares; ++i) {
        const u32 line = tile.left + i * kSide;
        const bool is_across = kRight == Depth::kAcross;
        io.rights[product].copy_to(stage.right[i], is_across ? line : depth, is_across ? depth : line);
      }
    };
    auto rescale = [&] {
      float weights[2] = {1.f, 1.f};
      if (io.ends.sample_scale) UNROLL for (int i = 0; i < 2; ++i) {
        const u32 row = lesser(tile.top + half * kSide + Square::row(2 * i), tile.rows - 1);
        weights[i] = io.ends.sample_scale[row / (io.ends.height * io.ends.width)];
      }
      UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int at = 0; at < 32; ++at) {
        sums[i].values[at] *= ratio[i * kSide + Square::column(at)] * weights[at / 2 % 2];
      }
    };
    auto begin = [&](Stage<kSquares>& stage, int step) {
      if (kProducts > 1 && step == first_steps) rescale();
      multiply<Element, Depth::kAcross, kRight>(sums, stage.left[half], stage.right, true);
    };
    pipeline<kStages>(memory.stages, first_steps + (kProducts - 1) * other_steps, fill, begin,
                      [&](Stage<kSquares>&, int) { await_products(sums); });

    UNROLL for (int i = 0; i < kSquares; ++i) UNROLL for (int at = 0; at < 32; at += 2) {
      float* pair = &memory.sums[half * kSide + Square::row(at)][i * kSide + Square::column(at)];
      *reinterpret_cast<Vector<Float32, 2>*>(pair) =
          Vector<Float32, 2>::rounded({sums[i].values[at], sums[i].values[at + 1]});
    }
  }
};

template <class Element, int kProducts, Depth kRight, int kSquares, Step kStep, class Activation,
          bool kWideResidual>
__global__ void __launch_bounds__(kThreads, 2)
    product(const ProductSize size, const __grid_constant__ ProductOperands io) {
  using Sums = Products<Element, kProducts, kRight, kSquares>;
  using Own = Finisher<Element, kStep, Activation, kWideResidual>;
  constexpr int kColumns = Sums::kColumns, kAcross = kColumns / 8, kDown = kThreads / kAcross;
  constexpr int kBatch = 4;  // rows whose loads are in flight together

  auto& memory = *reinterpret_cast<typename Sums::Memory*>(shared_memory());
  auto& coefficients =
      *reinterpret_cast<Coefficients<kColumns>*>(shared_memory() + (kProducts ? sizeof memory : 0));
  const u32 tiles_across = ceil_div(size.columns, kColumns);
  const Tile tile{size.rows, size.columns, blockIdx.x / tiles_across * kTileRows,
                  blockIdx.x % tiles_across * kColumns};
  const u32 own_row = threadIdx.x / kAcross, own_column = threadIdx.x % kAcross * 8;
  const u32 rows = tile.left + own_column < size.columns ? size.rows - tile.top : 0;
  const Own own{io.ends, size.columns, tile.left + own_column};

  if constexpr (kProducts > 0) {
    // What the last steps read comes from memory while the products run.
    constexpr int kLine = kWideResidual ? 32 : 64, kLines = kColumns / kLine;
    UNROLL for (int at = threadIdx.x; at < kTileRows * kLines; at += kThreads) {
      const u32 row = tile.top + at / kLines, column = tile.left + at % kLines * kLine;
      if (row < size.rows && column < size.columns) Own{io.ends, size.columns, column}.prefetch(row);
    }
  }
  find_coefficients<kProducts>(coefficients, io, tile);
  if constexpr (kProducts > 0) Sums::run(memory, coefficients.ratio, io, tile);
  __syncthreads();

  float scale[8], shift[8];
  UNROLL for (int lane = 0; lane < 8; ++lane) {
    scale[lane] = coefficients.scale[own_column + lane];
    shift[lane] = coefficients.shift[own_column + lane];
  }
  ROLLED for (u32 first = own_row; first < kTileRows; first += kBatch * kDown) {
    typename Own::Inputs inputs[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * kDown < rows) inputs[i] = own.load(tile.top + first + i * kDown);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const u32 row = first + i * kDown;
      if (row >= rows) break;
      float values[8] = {};
      if constexpr (kProducts > 0) {
        const auto* quads = reinterpret_cast<typename Own::Quad*>(&memory.sums[row][own_column]);
        UNROLL for (int lane = 0; lane < 8; ++lane) values[lane] = quads[lane / 4][lane % 4];
      }
      own.finish(tile.top + row, values, inputs[i], scale, shift, &coefficients.offset[own_column],
                 kProducts > 1);
    }
  }
}
