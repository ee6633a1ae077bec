// The operands that only some variants have. The others never read them.
#pragma once
#include "tile.cuh"

struct Divisor {
  u64 value;
  Divider of_32_bits;

  template <class Index>
  DEVICE Index quotient(Index number) const {
    if constexpr (sizeof(Index) == 4) return of_32_bits(number);
    return number / value;
  }
};

// Some of an op's channels, as a channels-last tensor of their own.
struct Piece {
  u8* data;
  u64 pitch;  // in bytes
  u32 first_channel, channels;

  template <class Op>
  DEVICE bool has_column(u32 column) const {
    return column * Op::kLanes - first_channel < channels;
  }

  // Zeros outside the piece.
  template <class Op>
  DEVICE typename Op::Vec load(typename Op::Index row, u32 column, CachePolicy policy) const {
    if (!has_column<Op>(column)) return {};
    return Op::Vec::load(data + row * pitch, column - first_channel / Op::kLanes, policy);
  }

  template <class Op>
  DEVICE void store(typename Op::Index row, u32 column, const typename Op::Vec& values) const {
    if (has_column<Op>(column)) values.store(data + row * pitch, column - first_channel / Op::kLanes);
  }
};

struct Extras {
  const float* sample_scale;
  const float* slopes;
  void* total;      // forward: the sum that is normalised; backward: its other readers' gradient
  // Forward: a second place for the output; backward: more gradients. Or the parts of either.
  Piece pieces[4];
  Divisor sample_rows, line_rows;

  template <class Op>
  DEVICE const Piece& part_with(u32 column) const {
    int part = 0;
    UNROLL for (int i = 1; i < Op::kParts; ++i)
      part += column * Op::kLanes >= pieces[i].first_channel;
    return pieces[part];
  }

  template <class Op>
  DEVICE float scale_at(typename Op::Index row) const {
    if constexpr (Op::kScalesSamples) return sample_scale[sample_rows.quotient(row)];
    return 1.f;
  }
};
