// What becomes of a tile of sums: a norm's scale and shift, the add, the activation or its
// gradient, and the stores. A thread finishes eight channels of several rows.
#pragma once
#include "activation.cuh"
#include "norm.cuh"
#include "vector.cuh"

// With value = sample_scale * norm(sums + addend), the result is:
enum class Step {
  kActivate,    // activation(value + residual), and the mask of its gate
  kGate,        // sums + addend + residual, all gradients, where the mask lets them pass
  kDerivative,  // the gradient addend + residual, times the activation's slope at norm(sums)
};

struct Tile {
  u32 rows, columns;  // of the whole result
  u32 top, left;
};

// Any pointer may be null. Tensors are dense, and 16-bit unless they are called wide.
struct Ends {
  const void *addend, *residual;
  const float* sample_scale;
  u8* mask;
  void *narrow, *wide;
  void* scaled;  // backward's result times the norm's scale and the sample's
  u32 height, width;
  u32 spread;  // the residual has only every so many pixels, in both directions
  float slope;

  // The residual's row for one of the result's, or -1.
  DEVICE int residual_row(u32 row) const {
    if (spread == 1) return row;
    const u32 x = row % width, y = row / width % height, image = row / width / height;
    const u32 across = (width + spread - 1) / spread, down = (height + spread - 1) / spread;
    return x % spread || y % spread ? -1 : int((image * down + y / spread) * across + x / spread);
  }
};

// A tile's columns, in shared memory. `shift` goes with the first product, `offset` with the rest.
template <int kColumns>
struct Coefficients {
  float scale[kColumns], shift[kColumns], offset[kColumns], ratio[kColumns];
};

template <class Element, Step kStep, class Activation, bool kWideResidual>
struct Finisher {
  using Narrow = Vector<Element, 8>;
  using Quad = Vector<Float32, 4>;
  static constexpr bool kIsGated = requires { Activation::passes(0.f); };

  // What a thread reads of one row.
  struct Inputs {
    Narrow addend, residual;
    Quad wide_residual[2];
    u32 mask;
    float sample_scale;
  };

  const Ends& ends;
  const u32 columns, column;

  DEVICE u64 vector_at(u32 row) const { return (u64(row) * columns + column) / 8; }

  DEVICE void prefetch(u32 row) const {
    if (ends.addend) prefetch_to_l2(Narrow::address(ends.addend, vector_at(row)));
    if (kStep == Step::kGate && kIsGated) prefetch_to_l2(ends.mask + vector_at(row));
    if (const int from = ends.residual ? ends.residual_row(row) : -1; from >= 0) {
      prefetch_to_l2(Narrow::address(ends.residual, vector_at(from) << kWideResidual));
    }
  }

  DEVICE Inputs load(u32 row) const {
    const CachePolicy once = CachePolicy::keep_if(false);
    Inputs in{};
    if (ends.addend) in.addend = Narrow::load(ends.addend, vector_at(row), once);
    if (const int from = ends.residual ? ends.residual_row(row) : -1; from >= 0) {
      if constexpr (kWideResidual) {
        UNROLL for (int half = 0; half < 2; ++half) {
          in.wide_residual[half] =
              Quad::load_shared_by_neighbours(ends.residual, 2 * vector_at(from) + half);
        }
      } else {
        in.residual = Narrow::load(ends.residual, vector_at(from), once);
      }
    }
    if (kStep == Step::kGate && kIsGated) in.mask = ends.mask[vector_at(row)];
    in.sample_scale = ends.sample_scale ? ends.sample_scale[row / (ends.height * ends.width)] : 1.f;
    return in;
  }

  // `is_weighed` says that the sums hold the sample's scale already.
  DEVICE void finish(u32 row, float (&values)[8], const Inputs& in, const float (&scale)[8],
                     const float (&shift)[8], const float* offset, bool is_weighed) const {
    u32 bits = 0;
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      float& value = values[lane];
      const float residual = kWideResidual ? in.wide_residual[lane / 4][lane % 4] : in.residual[lane];
      if constexpr (kStep == Step::kActivate) {
        value = is_weighed
                    ? fmaf(value, scale[lane], fmaf(in.sample_scale, shift[lane], offset[lane]))
                    : fmaf(fmaf(value + in.addend[lane], scale[lane], shift[lane]), in.sample_scale,
                           residual);
        if constexpr (kIsGated) bits |= u32(Activation::passes(value)) << lane;
        value = Activation::apply(value, ends.slope);
      } else if constexpr (kStep == Step::kGate) {
        value += in.addend[lane] + residual;
        if constexpr (kIsGated) value = Activation::gate(value, in.mask >> lane & 1, ends.slope);
      } else {
        value = Activation::gradient(in.addend[lane] + residual,
                                     fmaf(value, scale[lane], shift[lane]), ends.slope);
      }
    }
    const u64 at = vector_at(row);
    const CachePolicy keep = CachePolicy::keep_if(true);
    if (kStep == Step::kActivate && ends.mask) ends.mask[at] = u8(bits);
    if (ends.narrow) Narrow::rounded(values).store(ends.narrow, at, keep);
    if (ends.wide) {
      Quad::rounded({values[0], values[1], values[2], values[3]}).store(ends.wide, 2 * at, keep);
      Quad::rounded({values[4], values[5], values[6], values[7]}).store(ends.wide, 2 * at + 1, keep);
    }
    if (kStep == Step::kGate && ends.scaled) {
      UNROLL for (int lane = 0; lane < 8; ++lane) values[lane] *= scale[lane] * in.sample_scale;
      Narrow::rounded(values).store(ends.scaled, at, keep);
    }
  }
};
