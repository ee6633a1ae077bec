// What becomes of a tile of sums: a norm's scale and shift, the add, the activation or its
// gradient, and the stores. A thread finishes eight channels of several rows.
#pragma once
#include "divider.cuh"
#include "norm.cuh"
#include "vector.cuh"

// With value = sample_scale * norm(sums + addend), the result is:
enum class Step {
  kActivate,    // activation(value + residual), and the mask of its gate
  kGate,        // sums + addend + residual, all gradients, where the mask lets them pass
  kDerivative,  // the gradient addend + residual, times the activation's slope at norm(sums)
};

// What a kernel has besides its products' operands. The host adds them up.
enum Extras {
  kAddend = 1,
  kResidual = 2,
  kWideResidual = 4,
  kSpreadOut = 8,  // the residual is smaller than the result
  kSampleScale = 16,
  kWideResult = 32,
  kSecondScale = 64,  // backward's narrow result is multiplied by what stands for the norm's bias
  kRemainder = 128,   // the residual is fp32 in halves: see `Halves`
  kHalvedResult = 256,
  kConditional = 512,  // a block returns at once unless one of its columns is flagged
  kColumnSums = 1024,  // each block also sums its results and their squares, before they are rounded
};

// An fp32 value as its bf16 rounding, and the signed 16 bits by which its own differ from that.
struct Halves {
  using Half = Vector<BFloat16, 8>;

  static DEVICE float joined(float rounded, const Half& remainders, int lane) {
    return __uint_as_float(__float_as_uint(rounded) + short(remainders.words[lane / 2] >> lane % 2 * 16));
  }

  // A tie that was rounded down loses the last bit.
  static DEVICE Half remainders(const float (&values)[8], const Half& rounded) {
    Half result{};
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      const int left = lesser<int>(__float_as_uint(values[lane]) - __float_as_uint(rounded[lane]), 0x7fff);
      result.words[lane / 2] |= u32(u16(left)) << lane % 2 * 16;
    }
    return result;
  }
};

// The vectors may be null, and so may any 16-bit result. Tensors are dense, and 16-bit unless called wide.
struct Ends {
  const void *addend, *residual, *remainder;
  const float* sample_scale;
  u8* mask;
  void *narrow, *wide;  // or the two halves
  void* scaled;         // backward's result times the norm's scale and the sample's
  Divider by_height, by_width, by_spread;
  u32 height, width;
  u32 spread;        // the residual has only every so many pixels, in both directions
  u32 down, across;  // which leaves these
  float slope;

  // The residual's row for one of the result's. Between its pixels it repeats them, or has none: -1.
  DEVICE int residual_row(u32 row, bool repeats) const {
    const u32 line = by_width(row), image = by_height(line);
    const u32 x = row - line * width, y = line - image * height;
    const u32 own_x = by_spread(x), own_y = by_spread(y);
    const bool exists = repeats || (own_x * spread == x && own_y * spread == y);
    return exists ? int((image * down + own_y) * across + own_x) : -1;
  }
};

struct Scaling {
  Norm norms[2];    // of the first product, and of the others; each frozen or given
  const u16* bias;  // added ahead of the first norm
  float* scale;     // receives each norm's, one after the other
};

struct Affine {
  float scale, shift;

  static DEVICE Affine of(const Norm& norm, u32 channel, float bias) {
    const Parameters own = norm.load(channel, true);
    const float scale = norm.var ? own.weight / sqrtf(own.var + norm.eps) : own.weight;
    return {scale, fmaf(bias - own.mean, scale, own.bias)};
  }
};

// A block's columns, in shared memory. `shift` goes with the first product, `offset` with the rest.
template <int kColumns>
struct alignas(16) Coefficients {
  float scale[kColumns], shift[kColumns], offset[kColumns], ratio[kColumns];

  // Products with different scales share one accumulator: the first is multiplied by the ratio of
  // the scales before the others are added. A second scale too small to count is raised off zero.
  template <class Element>
  DEVICE void find(const Scaling& io, bool has_two, u32 left, u32 columns, bool publishes) {
    const u32 at = threadIdx.x, channel = left + at;
    if (at >= kColumns) return;
    Affine first{}, second{};
    if (channel < columns) {
      const u32 bias = io.bias ? io.bias[channel] : 0;
      first = Affine::of(io.norms[0], channel, Element::get(&bias, 0));
      if (has_two) second = Affine::of(io.norms[1], channel, 0.f);
      if (io.scale && publishes) io.scale[channel] = first.scale;
      if (io.scale && publishes && has_two) io.scale[columns + channel] = second.scale;
    }
    const float least = fabsf(first.scale) * 0x1p-60f;
    const float last = fabsf(second.scale) < least ? least : second.scale;
    scale[at] = has_two ? last : first.scale;
    ratio[at] = last == 0.f ? first.scale * 0.f : first.scale / last;
    shift[at] = first.shift;
    offset[at] = second.shift;
  }
};

// `kIsWeighed` says that the sums are of several products, and hold the sample's scale already.
template <class OwnElement, Step kStep, class Activation, int kExtras, bool kIsWeighed>
struct Finisher {
  using Element = OwnElement;
  using Narrow = Vector<Element, 8>;
  using Quad = Vector<Float32, 4>;
  static constexpr bool kIsGated = requires { Activation::passes(0.f); };
  static constexpr bool kReadsMask = kIsGated && kStep == Step::kGate;
  static constexpr bool kIsWide = kExtras & kWideResidual, kHasAddend = kExtras & kAddend;
  static constexpr bool kHasResidual = kExtras & (kResidual | kWideResidual);
  static constexpr bool kIsConditional = kExtras & kConditional, kHasColumnSums = kExtras & kColumnSums;

  // What a thread reads of one row.
  struct Inputs {
    Narrow addend, residual;
    Halves::Half remainder;
    Quad wide_residual[2];
    u32 mask;
    float sample_scale;
  };

  const Ends& ends;
  const u32 rows, columns, column;

  DEVICE bool exists(u32 row) const { return row < rows && column < columns; }

  DEVICE u64 vector_at(u32 row) const { return u64(row) * (columns / 8) + column / 8; }

  DEVICE int residual_row(u32 row) const {
    if (!kHasResidual) return -1;
    return kExtras & kSpreadOut ? ends.residual_row(row, kStep == Step::kActivate) : row & 0x7fffffff;
  }

  DEVICE float scale_of(u32 row) const {
    return kExtras & kSampleScale ? ends.sample_scale[ends.by_height(ends.by_width(row))] : 1.f;
  }

  DEVICE Inputs load(u32 row) const {
    const CachePolicy once = CachePolicy::keep_if(false);
    Inputs in{};
    if (kHasAddend) in.addend = Narrow::load(ends.addend, vector_at(row), once);
    if (const int from = residual_row(row); from >= 0) {
      if (!kIsWide) in.residual = Narrow::load(ends.residual, vector_at(from), once);
      if (kExtras & kRemainder) in.remainder = Halves::Half::load(ends.remainder, vector_at(from), once);
      if (kIsWide) UNROLL for (int half = 0; half < 2; ++half) {
        in.wide_residual[half] =
            Quad::load_shared_by_neighbours(ends.residual, 2 * vector_at(from) + half);
      }
    }
    if (kReadsMask) in.mask = ends.mask[vector_at(row)];
    in.sample_scale = scale_of(row);
    return in;
  }

  // A whole warp calls this, rows or not. `own` is the thread's first column among the block's.
  template <int kColumns>
  DEVICE void finish(u32 row, float (&values)[8], const Inputs& in,
                     const Coefficients<kColumns>& shared, u32 own) const {
    if (!(kExtras & kWideResult) && !exists(row)) return;
    float scale[8], shift[8], offset[8];
    read(scale, shared.scale + own), read(shift, shared.shift + own), read(offset, shared.offset + own);
    const float weight = kExtras & kSampleScale ? in.sample_scale : 1.f;
    u32 bits = 0;
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      float& value = values[lane];
      // Adding -0 changes nothing, so the compiler drops it.
      const float addend = kHasAddend ? in.addend[lane] : -0.f;
      const float residual = kIsWide               ? in.wide_residual[lane / 4][lane % 4]
                             : kExtras & kRemainder ? Halves::joined(in.residual[lane], in.remainder, lane)
                             : kExtras & kResidual  ? in.residual[lane]
                                                    : -0.f;
      if constexpr (kStep == Step::kActivate) {
        value = kIsWeighed
                    ? fmaf(value, scale[lane], fmaf(weight, shift[lane], offset[lane]))
                    : fmaf(fmaf(value + addend, scale[lane], shift[lane]), weight, residual);
        if constexpr (kIsGated) bits += Activation::passes(value) ? 1 << lane : 0;
        value = Activation::apply(value, ends.slope);
      } else if constexpr (kStep == Step::kGate) {
        value += addend + residual;
        if constexpr (kIsGated) value = Activation::gate(value, in.mask >> lane & 1, ends.slope);
      } else {
        const float seen = fmaf(value, scale[lane], shift[lane]);
        value = Activation::gradient(addend + residual, seen, ends.slope);
      }
    }
    const u64 at = vector_at(row);
    const CachePolicy keep = CachePolicy::keep_if(true);
    if (kExtras & kWideResult) store_wide(row, values, keep);
    if (!exists(row)) return;
    if (kStep == Step::kActivate && kIsGated && ends.mask) ends.mask[at] = u8(bits);
    if (ends.narrow) {
      float results[8];
      UNROLL for (int lane = 0; lane < 8; ++lane) results[lane] = values[lane] * (kExtras & kSecondScale ? shift[lane] : 1.f);
      const Narrow rounded = Narrow::rounded(results);
      rounded.store(ends.narrow, at, keep);
      if constexpr (kExtras & kHalvedResult) Halves::remainders(results, rounded).store(ends.wide, at, keep);
    }
    if (kStep == Step::kGate && ends.scaled) {
      UNROLL for (int lane = 0; lane < 8; ++lane) values[lane] *= scale[lane] * weight;
      Narrow::rounded(values).store(ends.scaled, at, keep);
    }
  }

  // A thread's values fill a sector, which it could store only by halves. So two neighbours trade
  // a half each, and store first the one's sector and then the other's.
  DEVICE void store_wide(u32 row, const float (&values)[8], CachePolicy policy) const {
    const u32 is_second = column / 8 % 2;
    float first[4], second[4];
    UNROLL for (int lane = 0; lane < 4; ++lane) {
      const float low = values[lane], high = values[lane + 4];
      const float traded = __shfl_xor_sync(~0u, is_second ? low : high, 1);
      first[lane] = is_second ? traded : low;
      second[lane] = is_second ? high : traded;
    }
    const u64 at = 2 * vector_at(row) - is_second;
    if (row < rows && (column & ~8) < columns) Quad::rounded(first).store(ends.wide, at, policy);
    if (row < rows && (column | 8) < columns) Quad::rounded(second).store(ends.wide, at + 2, policy);
  }

  static DEVICE void read(float (&values)[8], const float* from) {
    const Quad low = reinterpret_cast<const Quad*>(from)[0], high = reinterpret_cast<const Quad*>(from)[1];
    UNROLL for (int lane = 0; lane < 4; ++lane) values[lane] = low[lane], values[lane + 4] = high[lane];
  }
};
