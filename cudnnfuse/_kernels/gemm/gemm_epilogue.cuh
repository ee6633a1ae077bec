// The loads and stores of the GEMM's epilogue. epilogue.py generates the struct that calls them:
//
//   Inputs, load(...)   what a thread reads of one row, which is fetched while the tensor cores work
//   apply(...)          the expressions for that row, and their stores
//
// A thread handles eight neighbouring columns of each of its rows.
#pragma once
#include "divider.cuh"
#include "norm.cuh"
#include "vector.cuh"

// Where a tensor holds the values for a row of the result.
enum class Layout {
  kDense,
  kPitched,    // in a slice of the channels of a wider tensor
  kUpsampled,  // in a smaller image, each of whose pixels covers factor x factor of the result's
  kStrided,    // in a smaller image, which has every factor-th pixel; the others are zeros
  kPerSample,  // in one float for each image
};

struct EpilogueOperands {
  void* tensors[8];
  Divider by_height, by_width, by_factor;
  u32 height, width, factor, small_height, small_width;
  float slope;
  u32 pitch;  // of the pitched tensor, in vectors of eight
  u32 padding;
};

// The element types of the epilogue's tensors, besides those of vector.cuh.
struct Bit {};

// The signed 16 bits by which an fp32 value's bits differ from those of its bf16 rounding.
struct LowPart {
  static constexpr int kBytes = 2;

  // The float only carries the integer's bits.
  static DEVICE float get(const u32* words, int lane) {
    return __uint_as_float(int(short(words[lane / 2] >> lane % 2 * 16)));
  }
};

using Quad = Vector<Float32, 4>;

// Eight columns of one row, in registers.
template <class Element, Layout kLayout = Layout::kDense>
struct Fragment : Vector<Element, 8> {};

template <Layout kLayout>
struct Fragment<Float32, kLayout> {
  Quad quads[2];
  DEVICE float operator[](int lane) const { return quads[lane / 4][lane % 4]; }
};

template <>
struct Fragment<Float32, Layout::kPerSample> {
  float value;
  DEVICE float operator[](int) const { return value; }
};

template <>
struct Fragment<Bit> {
  u32 bits;
  DEVICE bool operator[](int lane) const { return bits >> lane & 1; }
};

// A thread's access to its columns of the epilogue's tensors, which are known by their slots.
struct ThreadColumns {
  const EpilogueOperands& io;
  const u32 rows, columns, column;

  DEVICE bool exists(u32 row) const { return row < rows && column < columns; }

  template <Layout kLayout = Layout::kDense>
  DEVICE u64 vector_at(u32 row) const {
    return u64(row) * (kLayout == Layout::kPitched ? io.pitch : columns / 8) + column / 8;
  }

  // The tensor's row for a row of the result, or -1 if it has none.
  template <Layout kLayout>
  DEVICE int source_row(u32 row) const {
    if (kLayout != Layout::kUpsampled && kLayout != Layout::kStrided) return row & 0x7fffffff;
    const u32 line = io.by_width(row), image = io.by_height(line);
    const u32 x = row - line * io.width, y = line - image * io.height;
    const u32 small_x = io.by_factor(x), small_y = io.by_factor(y);
    const bool has_row = kLayout == Layout::kUpsampled || (small_x * io.factor == x && small_y * io.factor == y);
    return has_row ? int((image * io.small_height + small_y) * io.small_width + small_x) : -1;
  }

  DEVICE float sample_value(int slot, u32 row) const {
    return static_cast<const float*>(io.tensors[slot])[io.by_height(io.by_width(row))];
  }

  // A fragment is left as it is where the tensor has no row.
  template <class Element, Layout kLayout>
  DEVICE void load(Fragment<Element, kLayout>& to, int slot, u32 row) const {
    if (const int from = source_row<kLayout>(row); from >= 0) {
      to = {Vector<Element, 8>::load(io.tensors[slot], vector_at<kLayout>(from), CachePolicy::keep_if(false))};
    }
  }

  template <Layout kLayout>
  DEVICE void load(Fragment<Float32, kLayout>& to, int slot, u32 row) const {
    if (const int from = source_row<kLayout>(row); from >= 0) UNROLL for (int half = 0; half < 2; ++half) {
      to.quads[half] = Quad::load_shared_by_neighbours(io.tensors[slot], 2 * vector_at<kLayout>(from) + half);
    }
  }

  DEVICE void load(Fragment<Float32, Layout::kPerSample>& to, int slot, u32 row) const {
    to.value = sample_value(slot, row);
  }

  DEVICE void load(Fragment<Bit>& to, int slot, u32 row) const {
    to.bits = static_cast<const u8*>(io.tensors[slot])[vector_at(row)];
  }

  template <Layout kLayout, class Element>
  DEVICE void store(Element, int slot, u32 row, const float (&values)[8]) const {
    Vector<Element, 8>::rounded(values).store(io.tensors[slot], vector_at<kLayout>(row), CachePolicy::keep_if(true));
  }

  // The mask may be null, so that training and inference share a kernel.
  template <Layout>
  DEVICE void store(Bit, int slot, u32 row, const bool (&values)[8]) const {
    u32 bits = 0;
    UNROLL for (int lane = 0; lane < 8; ++lane) bits += values[lane] ? 1 << lane : 0;
    if (io.tensors[slot]) static_cast<u8*>(io.tensors[slot])[vector_at(row)] = u8(bits);
  }

  // A tie that was rounded down would need 0x8000, and so loses its last bit.
  template <Layout>
  DEVICE void store(LowPart, int slot, u32 row, const float (&values)[8]) const {
    const auto high = Vector<BFloat16, 8>::rounded(values);
    Vector<LowPart, 8> low{};
    UNROLL for (int lane = 0; lane < 8; ++lane) {
      const int difference = lesser<int>(__float_as_uint(values[lane]) - __float_as_uint(high[lane]), 0x7fff);
      low.words[lane / 2] |= u32(u16(difference)) << lane % 2 * 16;
    }
    low.store(io.tensors[slot], vector_at(row), CachePolicy::keep_if(true));
  }

  // A thread's values fill a 32-byte sector, but one store writes only 16 bytes. So two neighbours
  // swap four values, and each store of the pair fills a sector. The whole warp must call this.
  template <Layout>
  DEVICE void store(Float32, int slot, u32 row, const float (&values)[8]) const {
    const CachePolicy keep = CachePolicy::keep_if(true);
    const u32 is_odd = column / 8 % 2;
    float first[4], second[4];
    UNROLL for (int lane = 0; lane < 4; ++lane) {
      const float low = values[lane], high = values[lane + 4];
      const float swapped = __shfl_xor_sync(~0u, is_odd ? low : high, 1);
      first[lane] = is_odd ? swapped : low;
      second[lane] = is_odd ? high : swapped;
    }
    const u64 at = 2 * vector_at(row) - is_odd;
    if (row < rows && (column & ~8) < columns) Quad::rounded(first).store(io.tensors[slot], at, keep);
    if (row < rows && (column | 8) < columns) Quad::rounded(second).store(io.tensors[slot], at + 2, keep);
  }
};

struct ChannelOperands {
  Norm norms[2];        // of the first GEMM and of the others; their statistics are fixed
  const u16* bias;      // added before the first norm; may be null
  float* coefficients;  // receives each norm's scale and shift, as (norms, 2, columns); may be null
  const float* vector;  // the epilogue's own per-channel operand, if it has one
};

struct Affine {
  float scale, shift;

  static DEVICE Affine of(const Norm& norm, u32 channel, float bias) {
    const Parameters own = norm.load(channel, true);
    const float scale = norm.var ? own.weight / sqrtf(own.var + norm.eps) : own.weight;
    return {scale, fmaf(bias - own.mean, scale, own.bias)};
  }
};

// The per-channel values of a block's columns, in shared memory. With two norms, `vector` is the
// second norm's shift. In all rows but `ratio`, the first halves of the threads' eight columns come
// before the second halves, so that their reads have no bank conflicts.
template <int kColumns, bool kHasTwoNorms, bool kReadsVector>
struct alignas(16) Coefficients {
  float rows[2 + kReadsVector + kHasTwoNorms][kColumns];

  static DEVICE u32 place_of(u32 column) { return column / 4 % 2 * (kColumns / 2) + column / 8 * 4 + column % 4; }

  static DEVICE Fragment<Float32> read(const float* row, u32 column) {
    const Quad* first = reinterpret_cast<const Quad*>(row) + column / 8;
    return {first[0], first[kColumns / 8]};
  }

  DEVICE float* scale() { return rows[0]; }
  DEVICE float* shift() { return rows[1]; }
  DEVICE float* vector() { return rows[1 + kReadsVector]; }
  DEVICE float* ratio() { return rows[1 + kReadsVector + kHasTwoNorms]; }

  // GEMMs with different scales share one accumulator: the first is multiplied by the ratio of the
  // scales before the others are added. A negligible second scale is raised, so that it can divide.
  template <class Element, bool kHasVector>
  DEVICE void compute(const ChannelOperands& io, u32 left, u32 columns, bool publishes) {
    const u32 at = threadIdx.x, channel = left + at;
    if (at >= kColumns) return;
    Affine first{}, second{};
    if (channel < columns) {
      const u32 bias = io.bias ? io.bias[channel] : 0;
      first = Affine::of(io.norms[0], channel, Element::get(&bias, 0));
      if (kHasTwoNorms) second = Affine::of(io.norms[1], channel, 0.f);
      if (kHasVector) second.shift = io.vector[channel];
      if (io.coefficients && publishes) {
        float* own = io.coefficients + channel;
        own[0] = first.scale, own[columns] = first.shift;
        if (kHasTwoNorms) own[2 * columns] = second.scale, own[3 * columns] = second.shift;
      }
    }
    const float least = fabsf(first.scale) * 0x1p-60f;
    const float last = fabsf(second.scale) < least ? least : second.scale;
    scale()[place_of(at)] = kHasTwoNorms ? last : first.scale;
    shift()[place_of(at)] = first.shift;
    if (kReadsVector) vector()[place_of(at)] = second.shift;
    if (kHasTwoNorms) ratio()[at] = last == 0.f ? first.scale * 0.f : first.scale / last;
  }
};

// A thread's eight columns of the coefficients.
struct ChannelFragments {
  Fragment<Float32> scale, shift, vector;

  template <class Shared>
  DEVICE ChannelFragments(Shared& shared, u32 column)
      : scale(shared.read(shared.scale(), column)), shift(shared.read(shared.shift(), column)),
        vector(shared.read(shared.vector(), column)) {}
};
